"""Real processes on loopback: other device counts, signals and lost peers."""

import os
import random
import re
import signal
import time

import numpy as np
import pytest

import statelab
from benchmarks.pod import checks, hosts
from tests.launch.helpers import TOY, finish, parameters, saved_steps, start, start_pod, wait_until

KILLS = int(os.environ.get("STATELAB_TEST_KILLS", 4))
# One step a call, so that a run lasts long enough to be interrupted.
SLOW = """import time
loop.CALL_SECONDS, advance = 0, loop.CompiledCell.advance
loop.CompiledCell.advance = lambda *args: time.sleep(0.05) or advance(*args)"""
RUN = ("--seeds=0-2", f"train.steps={max(60, 10 * KILLS)}")

pytestmark = pytest.mark.xdist_group("processes")


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    workdir = tmp_path_factory.mktemp("clean")
    finish(start(workdir, *RUN, setup="loop.SAVE_SECONDS = 60"))
    return workdir


def assert_agrees(workdir, clean, atol):
    for seed in range(3):
        np.testing.assert_allclose(parameters(workdir, seed), parameters(clean, seed), 0, atol)


def test_kills_at_random_moments_change_nothing(tmp_path, clean):
    rng, mid_save = random.Random(0), 0

    def saving():
        return any(tmp_path.glob("cells/*/*/checkpoints/*tmp*"))

    for kill in range(KILLS):
        reached = saved_steps(tmp_path)[-1:]
        process = start(tmp_path, *RUN, setup=SLOW)
        wait_until(lambda reached=reached: saved_steps(tmp_path)[-1:] > reached, process)
        time.sleep(rng.uniform(0, 0.3))
        if kill % 2:
            wait_until(saving, process)
        process.kill()
        finish(process, -signal.SIGKILL)
        mid_save += saving()
    print(f"{mid_save} of {KILLS} kills came during a save")
    assert mid_save
    finish(start(tmp_path, *RUN))
    assert_agrees(tmp_path, clean, atol=0)
    assert (tmp_path / "results.csv").read_bytes() == (clean / "results.csv").read_bytes()


def test_sigterm_saves_and_other_device_counts_resume(tmp_path, clean):
    never_saves = f"""{SLOW}
import time
loop.SAVE_SECONDS, call = 1e9, loop.CompiledCell._call
loop.CompiledCell._call = lambda *args: time.sleep(0.2) or call(*args)"""
    process = start(tmp_path, *RUN, devices=8, setup=never_saves)
    wait_until(lambda: any(tmp_path.glob("cells/*/seed-2/progress.json")), process)
    process.send_signal(signal.SIGSTOP)
    assert not saved_steps(tmp_path)
    assert "another run is using" in finish(start(tmp_path, *RUN), 1)
    process.terminate()
    process.send_signal(signal.SIGCONT)
    assert "run the same command to resume" in finish(process, 143)
    assert 0 < (step := saved_steps(tmp_path)[0]) < 60
    assert {(s.state, s.step) for s in statelab.status(tmp_path)} == {("stopped", step)}
    assert f"resuming seed 0 from step {step}" in finish(start(tmp_path, *RUN, devices=3))
    assert_agrees(tmp_path, clean, atol=2e-5)


def test_two_processes_survive_sigterm_and_a_lost_peer(tmp_path, clean):
    first, second = start_pod(2, tmp_path, *RUN, devices=2, setup=SLOW)
    wait_until(lambda: saved_steps(tmp_path), first)
    second.terminate()
    assert all("stopped and saved" in finish(process, 143) for process in (first, second))
    assert len({saved_steps(tmp_path, seed)[-1] for seed in range(3)}) == 1

    for victim in (0, 1):
        reached = saved_steps(tmp_path)[-1:]
        pair = start_pod(2, tmp_path, *RUN, devices=2, setup=SLOW)
        wait_until(lambda reached=reached: saved_steps(tmp_path)[-1:] > reached, pair[0])
        pair[victim].kill()
        finish(pair[victim], -signal.SIGKILL)
        # When the coordinator is the one lost, JAX may end the survivor first, in its own words.
        message = finish(pair[1 - victim], None)
        assert "run the same command to resume" in message or "Terminating process" in message

    for process in start_pod(2, tmp_path, *RUN, devices=2, setup=hosts.REVERSED):
        finish(process)
    assert_agrees(tmp_path, clean, atol=2e-5)


def test_a_batch_split_over_two_processes(tmp_path, clean):
    for process in start_pod(2, tmp_path, *RUN, "--seeds=1"):
        finish(process)
    np.testing.assert_allclose(parameters(tmp_path, 1), parameters(clean, 1), atol=2e-5)


def test_two_arms_of_five_seeds_finish_on_three_processes_with_reversed_ids(tmp_path):
    words = [TOY, "--seeds=0-4"]
    finish(hosts.Host([*words, f"--workdir={tmp_path}/one"]))
    pod = hosts.start_pod(3, [*words, f"--workdir={tmp_path}/pod"], hosts.REVERSED)
    assert ["Report:" in finish(host) for host in pod] == [False, False, True]
    assert len(list(tmp_path.glob("pod/cells/*/seed-*/result.json"))) == 10
    assert checks.largest_gap(tmp_path / "pod", tmp_path / "one") < 2e-5


def test_each_process_resumes_only_its_own_seeds_and_waits_out_a_long_report(tmp_path, clean):
    first, second = start_pod(2, tmp_path, *RUN, "--seeds=0-3", setup=SLOW)
    wait_until(lambda: saved_steps(tmp_path), first)
    first.terminate()
    assert all(finish(process, 143) for process in (first, second))
    watched = """
import functools, os, time, jax
from statelab.launch import running
from statelab.launch.workdir import checkpoints
os.environ["XLA_FLAGS"] = "--xla_cpu_collective_timeout_seconds=2"
join = jax.distributed.initialize
jax.distributed.initialize = functools.partial(join, shutdown_timeout_seconds=10)
restore, report = checkpoints.restore, running.write_report
def telling(folder, *rest):
    os.write(1, f"<{folder.name}>".encode())
    return restore(folder, *rest)
checkpoints.restore = telling
def slow_report(*args):
    print("cache:", jax.config.jax_compilation_cache_dir)
    return time.sleep(13) or report(*args)
running.write_report = slow_report"""
    outputs = list(map(finish, start_pod(2, tmp_path, *RUN, "--seeds=0-3", setup=watched)))
    assert [sorted(re.findall(r"<seed-(\d)>", text)) for text in outputs] == [
        ["0", "1"],
        ["2", "3"],
    ]
    assert "cache: None" in outputs[0]  # one host's cache would hang the others' autotuning
    assert_agrees(tmp_path, clean, atol=2e-5)


@pytest.mark.parametrize(
    ("place", "error", "code"),
    [("checkpoints.arrays.write_tree", "OSError", 1), ("running.open_seed", "InputError", 2)],
)
def test_an_error_on_one_process_ends_all_alike(tmp_path, place, error, code):
    failing = f"""
import jax
from statelab.launch import running
from statelab.launch.workdir import checkpoints
from statelab.launch.errors import InputError
def fail(*args, usual={place}):
    if jax.process_index() == 1:
        raise {error}("no luck here")
    return usual(*args)
{place} = fail"""
    for process in start_pod(2, tmp_path, *RUN, setup=failing):  # three seeds share each batch
        assert "no luck here" in finish(process, code)
