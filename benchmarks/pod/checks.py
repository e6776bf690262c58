"""Each check yields its cases: a name, what was found, and whether that passes."""

import functools
import json
import os
import re
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd

import statelab
from benchmarks.pod.bucket import Bucket
from benchmarks.pod.hosts import REVERSED, ROUNDED, Host, start_pod
from statelab.launch.studies import find_study

Cases = Iterator[tuple[str, str, bool]]

TOLERANCE = 1e-3  # of a result, or of 1 where that is larger
# Wall times, and residuals that are themselves rounding errors or powers of them.
UNREPEATABLE = r".*(_ms|seconds|_per_second|_gap|leakage_bound)"
LAYOUTS = (3, REVERSED), (3, ""), (2, REVERSED), (2, "")
# A smoke run's time is all compilation.
UNOPTIMISED = """import os
os.environ["XLA_FLAGS"] = "--xla_backend_optimization_level=0"
"""
AS_A_HOST = "import jax; jax.local_device_count = lambda *_: 1"  # which measures on one device
DELAY, BUCKET_SEEDS = 0.04, 32


def agreement(out: Path, only: Sequence[str], quick: bool) -> Cases:
    """Five seeds of each trained study's `smoke` preset, against one process with as many devices.

    Another mesh would round differently, and an untrained model's deep reads amplify that.
    """
    for name in only or trained_studies():
        words = [name, "--preset=smoke", "--seeds=0-4"]
        for count, setup in LAYOUTS[: 1 if quick else None]:
            alone = out / f"{name}-alone-{count}"
            if not alone.exists():
                Host(
                    [*words, f"--workdir={alone}"], UNOPTIMISED + AS_A_HOST, devices=count
                ).finish()
            workdir = out / f"{name}-{count}{'-reversed' * bool(setup)}"
            for host in start_pod(count, [*words, f"--workdir={workdir}"], UNOPTIMISED + setup):
                host.finish()
            gap, same = largest_gap(workdir, alone), verdicts(workdir) == verdicts(alone)
            yield (
                workdir.name,
                f"{_sameness(same)}, differs by {gap:.1e}",
                same and gap <= TOLERANCE,
            )


def kill(out: Path, only: Sequence[str], quick: bool) -> Cases:
    """`ncr` at `cpu` on two processes, one of which is killed once the second arm has saved."""
    workdir = out / "ncr-cpu-killed"
    words, often = (
        ["ncr", f"--workdir={workdir}"],
        "import statelab.launch.training.loop as t; t.SAVE_SECONDS = 5",
    )
    survivor, victim = start_pod(2, words, often)
    while not any(workdir.glob("cells/fwm*/*/checkpoints/*/files.json")):
        assert survivor.poll() is None, survivor.output
        time.sleep(0.5)
    victim.kill()
    survivor.finish(None)
    resumed = re.search("resuming.*", "".join(host.finish() for host in start_pod(2, words)))
    same = verdicts(workdir) == verdicts(_on_cpu(out, "ncr"))
    yield "ncr", f"{resumed and resumed[0]}; {_sameness(same)}", bool(resumed) and same


def rounding(out: Path, only: Sequence[str], quick: bool) -> Cases:
    """Whole `cpu` presets, with products rounded as each accelerator rounds them."""
    for name in only or ("ncr", "s5"):
        for like in ("tpu", "gpu")[: 1 if quick else None]:
            workdir = out / f"{name}-cpu-as-{like}"
            Host([name, f"--workdir={workdir}"], ROUNDED.format(like), devices=None).finish()
            plain = _on_cpu(out, name)
            passed = verdicts(workdir) == verdicts(plain)
            found = f"{_sameness(passed)}, differs by {largest_gap(workdir, plain):.1e}"
            if name == "ncr":
                deep = "arm == 'ncr' and metric == 'recovered_frac@0.9' and h == 253"
                recovered = _rows(workdir).query(deep)["value"].median()
                found, passed = f"{found}, {recovered:.3f} at h=253", passed and recovered >= 0.9
            yield workdir.name, found, passed


def bucket(out: Path, only: Sequence[str], quick: bool) -> Cases:
    """A group of 32 NCR seeds trains for three saves, and then gets SIGTERM."""
    words = ["ncr", "--arms=ncr", f"--seeds=0-{BUCKET_SEEDS - 1}", f"--group={BUCKET_SEEDS}"]
    for count in (1, 2)[: 1 if quick else None]:
        served = Bucket()
        served.delay = DELAY
        with mock.patch.dict(os.environ, served.environment):
            run = [*words, "train.steps=100000", "--workdir=gs://bucket/run"]
            hosts = [Host(run)] if count == 1 else start_pod(count, run)
        while len(_saves(served)) < 3 * BUCKET_SEEDS:
            assert hosts[0].poll() is None, hosts[0].output
            time.sleep(0.5)
        time.sleep(5)
        signalled = time.monotonic()
        for host in hosts:
            host.terminate()
        for host in hosts:
            host.finish(143)
        ended, saves = time.monotonic() - signalled, _saves(served)
        last = saves[saves["at"] > signalled]
        taken, whole = last["at"].max() - signalled, last["seed"].nunique() == BUCKET_SEEDS
        case = f"{count} × 1 devices"
        yield case, f"saved {taken:.1f} s after SIGTERM, ended at {ended:.1f}", whole and taken < 10
        # A state is as old as the first write of its round, and stands until the next is whole.
        began = saves.groupby("step")["began"].min()
        behind = (saves.groupby("step")["at"].max() - began.shift()).max()
        yield case, f"at most {behind:.0f} s behind", behind < 120
        closest = served.closest_writes()
        yield case, f"writes of one object {closest:.1f} s apart or more", closest >= 1
        served.shutdown()


CHECKS = {check.__name__: check for check in (agreement, kill, rounding, bucket)}


def trained_studies() -> list[str]:
    found = map(find_study, statelab.studies())
    return [s.name for s in found if any(cell.recipe for cell in s.cells(s.config("smoke")))]


def verdicts(workdir: Path) -> list[tuple]:
    judged = json.loads((workdir / "verdict.json").read_text())["verdicts"]
    return [(v["claim"], v["conditions"], v["verdict"]) for v in judged]


def largest_gap(workdir: Path, reference: Path) -> float:
    rows, wanted = (
        _rows(w).query("not metric.str.fullmatch(@UNREPEATABLE)") for w in (workdir, reference)
    )
    keys = wanted.columns.difference(["value", "label"])
    if not rows[keys].equals(wanted[keys]) or not rows["value"].isna().equals(
        wanted["value"].isna()
    ):
        return np.inf
    return ((rows["value"] - wanted["value"]).abs() / wanted["value"].abs().clip(lower=1)).max()


@functools.cache
def _on_cpu(out: Path, study: str) -> Path:
    Host([study, f"--workdir={out / study}-cpu"], devices=None).finish()
    return out / f"{study}-cpu"


def _rows(workdir: Path) -> pd.DataFrame:
    return pd.read_csv(workdir / "results.csv")


def _sameness(same: bool) -> str:
    return "the same verdicts" if same else "other verdicts"


def _saves(served: Bucket) -> pd.DataFrame:
    """When each checkpoint's first file was written, and its last."""
    files = pd.DataFrame(
        [
            (int(found[1]), int(found[2]), found[3] == "files.json", times[0])
            for name, times in served.writes.copy().items()
            if (found := re.search(r"seed-(\d+)/checkpoints/(\d+)/(.*)", name))
        ],
        columns=["seed", "step", "whole", "at"],
    )
    grouped = files.groupby(["seed", "step"], as_index=False)
    saves = grouped.agg(began=("at", "min"), at=("at", "max"), whole=("whole", "max"))
    return saves[saves["whole"].astype(bool)]
