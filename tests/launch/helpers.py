import time
from pathlib import Path

import jax
import numpy as np

import statelab
from benchmarks.pod import hosts
from statelab import cli
from statelab.cli.options import request_of
from statelab.launch.errors import Preempted
from statelab.launch.training import loop
from statelab.launch.training.saving import Saver

TOY = str(Path(__file__).with_name("toy_study.py"))


def typed(*words):
    """The request of `statelab run` with these words."""
    return request_of(cli.run.make_context("run", list(words)).params)


def run_toy(workdir, overrides=None, **options):
    return statelab.run(TOY, overrides, workdir=workdir, **{"arms": "narrow"} | options)


def parameters(workdir, seed, arm="narrow"):
    leaves = jax.tree.leaves(statelab.load(workdir, arm, seed).variables)
    return np.concatenate([leaf.ravel() for leaf in leaves])


def snapshot(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def _toy(workdir, words, setup):
    """The toy study, in short calls, with a save after each."""
    often = """
from statelab.launch.training import processes
from statelab.launch.training import saving
from statelab.launch.training import loop
loop.CALL_SECONDS, loop.SAVE_SECONDS, processes.HEARTBEAT_SECONDS = 0.02, 0, 10
saving.Saver.busy = lambda saver: saver.writing.result() is ...  # waits, and is never busy
"""
    return [TOY, "--arms=narrow", f"--workdir={workdir}", *words], often + setup


def start(workdir, *words, devices=1, setup=""):
    return hosts.Host(*_toy(workdir, words, setup), devices)


def start_pod(count, workdir, *words, devices=1, setup=""):
    return hosts.start_pod(count, *_toy(workdir, words, setup), devices)


def finish(process, code=0):
    return process.finish(code, seconds=240)


def interrupt_after(monkeypatch, step):
    """Save after every call, and stop once `step` has been saved for every seed."""
    write = Saver.write

    def write_then_stop(saver, states, reached, due):
        write(saver, states, reached, due)
        saver.writing.result()
        if reached >= step:
            raise Preempted

    monkeypatch.setattr(loop, "SAVE_SECONDS", 0)
    monkeypatch.setattr(Saver, "write", write_then_stop)


def saved_steps(workdir, seed=0):
    found = Path(workdir).glob(f"cells/narrow*/seed-{seed}/checkpoints/*")
    return sorted(int(path.name) for path in found if path.name.isdigit())


def wait_until(condition, process):
    while not condition():
        assert process.poll() is None, process.output
        time.sleep(0.002)
