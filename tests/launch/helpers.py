import atexit
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import jax
import numpy as np

import statelab

TOY = str(Path(__file__).with_name("toy_study.py"))


def run_toy(workdir, overrides=None, **options):
    return statelab.run(TOY, overrides, workdir=workdir, **{"arms": "narrow"} | options)


def parameters(workdir, seed, arm="narrow"):
    leaves = jax.tree.leaves(statelab.load(workdir, arm, seed).variables)
    return np.concatenate([leaf.ravel() for leaf in leaves])


def snapshot(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def start(workdir, *words, devices=1, setup=""):
    """`statelab run` on the toy study in a process of its own, which saves after every call."""
    code = f"""
from statelab.launch import cli, train
train.CALL_SECONDS, train.SAVE_SECONDS = 0.02, 0
{setup}
cli.main()
"""
    command = [sys.executable, "-c", code, "run", TOY, "--arms=narrow", f"--workdir={workdir}"]
    process = subprocess.Popen(
        [*command, *words],
        env=os.environ | {"JAX_NUM_CPU_DEVICES": str(devices), "JAX_PLATFORMS": "cpu"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    atexit.register(process.kill)  # a failed test leaves nothing running
    return process


def start_pair(workdir, *words, **options):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        cluster = [f"--coordinator=127.0.0.1:{probe.getsockname()[1]}", "--processes=2"]
    return [start(workdir, *words, *cluster, f"--process-id={i}", **options) for i in (0, 1)]


def finish(process, code=0):
    try:
        output, _ = process.communicate(timeout=120)
    finally:
        process.kill()
    assert process.returncode == code or (code is None and process.returncode), output
    return output


def saved_steps(workdir, seed=0):
    found = Path(workdir).glob(f"cells/narrow*/seed-{seed}/checkpoints/*")
    return sorted(int(path.name) for path in found if path.name.isdigit())


def wait_until(condition, process):
    while not condition():
        assert process.poll() is None, process.communicate()[0]
        time.sleep(0.002)
