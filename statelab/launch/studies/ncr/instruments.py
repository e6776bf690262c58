"""What is measured of each seed: first a sealed calibration, then the deep evaluation."""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any, cast

import jax
import numpy as np

from ncr import spectral
from ncr.arms import NCR, Arm, DeltaNCR, LoopedNCR
from ncr.bottleneck import bottleneck_leak
from statelab.launch.studies.ncr.depths import COLLAPSE_DEPTHS, Grid
from statelab.launch.study import Row, Trained, rows_of
from statelab.launch.training.evaluation import Bound, Instrument, mean_of
from statelab.tasks.base import Task
from statelab.tasks.cycle import Episode, KCycle, cosine

CALIBRATION_EPISODES = 4  # as published
EPISODES_AT_ONCE, NUMBERS_AT_ONCE = 128, 2**26
AGREEMENT_DEPTH = 125
PROBED = ("phase_residual", "scale", "scale_corrected_residual", "effective_rank")


def calibrate(trained: Trained) -> dict[str, Any]:
    """The lock: the depths to be read and, for a matrix power, what its spectrum predicts."""
    task = cast(KCycle, trained.cell.task)
    grid = Grid(task.K)
    far = grid.far if isinstance(trained.model, DeltaNCR) else ()
    depths = sorted({*grid.measured, *far, *trained.config.eval.extra_depths})
    if not isinstance(trained.model, NCR):
        return {"depths": depths}
    # Operators differ so much that the second curve needs as many episodes as the measured one.
    count = max(trained.config.eval.episodes, CALIBRATION_EPISODES)
    probes: list[spectral.Probe] = []
    leaky = []
    for batch, operators in over_episodes(trained, written, task, count, "calibrate"):
        ideals = (np.linalg.pinv(batch.keys.astype(np.float64)) @ batch.values).mT
        pairs = itertools.islice(
            zip(operators, ideals, strict=True), CALIBRATION_EPISODES - len(probes)
        )
        probes += [spectral.Probe.of(*pair, task.K) for pair in pairs]
        leaky.append(spectral.leaky_cosines(operators, ideals, batch.keys, depths))
    lock = {name: np.mean([getattr(probe, name) for probe in probes]) for name in PROBED}
    eigenvalues = np.concatenate([p.eigenvalues / (abs(p.scale) or 1) for p in probes])
    return lock | {
        "depths": depths,
        "class": spectral.predicted_class(lock["phase_residual"], task.K, grid.star),
        "hold_horizon": spectral.hold_horizon(lock["phase_residual"], task.K),
        "mean_cos": np.mean([probe.predicted_cosines(depths) for probe in probes], axis=0),
        "leaky_mean_cos": np.mean(leaky, axis=0),
        "leakage_bound": [max(probe.leakage_bound(h) for probe in probes) for h in depths],
        "eigenvalues": [eigenvalues.real, eigenvalues.imag],
    }


def over_episodes(
    trained: Trained, instrument: Instrument, task: Task, count: int, purpose: str = "evaluate"
) -> Iterator[Any]:
    """In batches whose reads at every depth fit in memory."""
    K, d = trained.config.task.K, trained.config.task.d
    size = min(NUMBERS_AT_ONCE // (len(Grid(K).measured) * K * d), EPISODES_AT_ONCE)
    return trained.observe(instrument, task, count, purpose, size)


def evaluate(trained: Trained) -> Iterator[Row]:
    lock = trained.sealed()  # without a valid lock, nothing deep is read
    task = dataclasses.replace(
        cast(KCycle, trained.cell.task), depths=tuple(lock["depths"]), exhaustive=False
    )
    batches = over_episodes(trained, _read, task, trained.config.eval.episodes)
    found, checked = zip(*(_with_shadow(task, *batch) for batch in batches), strict=True)
    scores, checks = mean_of(found), jax.tree.map(lambda *values: np.max(values), *checked)
    grid = Grid(task.K)
    for index, h in enumerate(task.depths):
        at = {"h": h, "residue": grid.residue(h)}
        yield from ({"metric": name, "value": value[index], **at} for name, value in scores.items())
        if "class" in lock:
            bound = lock["leakage_bound"][index]
            label = spectral.trust_label(bound, scores["shadow_gap"][index])
            yield {"metric": "leakage_bound", "value": bound, "label": label, **at}
            yield {"metric": "locked_mean_cos", "value": lock["mean_cos"][index], **at}
            yield {"metric": "leaky_mean_cos", "value": lock["leaky_mean_cos"][index], **at}

    recovered = dict(zip(task.depths, scores["recovered_frac@0.9"], strict=True))
    summary = checks | {
        "failure_front": grid.failure_front(recovered),
        "revivals": len(grid.revivals(recovered)),
        "reducer_flag": grid.looks_like_a_reducer(recovered),
        "least_spread": np.min([scores["spread"][task.depths.index(h)] for h in COLLAPSE_DEPTHS]),
    }
    if "class" in lock:
        first, last = lock["hold_horizon"]
        summary |= {name: lock[name] for name in PROBED} | {"hold_horizon_one_mode": last}
        yield {"metric": "hold_horizon", "value": first, "label": lock["class"]}
    yield from rows_of(summary)


def _with_shadow(task: KCycle, scores: dict, checks: dict, shadow: tuple) -> tuple[dict, dict]:
    """Compares a matrix power's reads with the same reads in float64."""
    if shadow:
        Z, batch, cosines = shadow
        with np.errstate(invalid="ignore"):  # a diverged seed's gap is NaN, and so untrusted
            exact = spectral.float64_read(Z, batch.queries, task.depths)
        gaps = np.abs(np.einsum("bhqd,bhqd->bhq", exact, batch.targets) - cosines)
        scores["shadow_gap"] = gaps.mean(axis=(0, 2))
    return scores, checks


def written(model: Bound, task: KCycle, batch: Episode) -> tuple[Episode, Any]:
    """The episodes, and the states that the arm writes from them."""
    return batch, model(batch.keys, batch.values, batch.queries, method="write")


def _read(model: Bound, task: KCycle, batch: Episode) -> tuple[dict, dict, tuple]:
    arm, variables, (_, state) = (
        cast(Arm, model.module),
        model.variables,
        written(model, task, batch),
    )

    def read(reader: Arm, depths: tuple[int, ...]) -> Any:
        return reader.apply(variables, state, batch.queries, depths, method="read")

    reads = read(arm, task.depths)
    scores = task.scores(reads, batch) | {"spread": reads.std(axis=2).mean(axis=(0, 2))}
    checks = {"bottleneck_leak": bottleneck_leak(arm, variables, state, *batch[:3])}
    if not isinstance(arm, NCR):
        return scores, checks, ()
    cosines = cosine(reads, batch.targets)
    shallow = tuple(h for h in task.depths if h <= AGREEMENT_DEPTH)
    looped = cosine(read(LoopedNCR(arm.d, arm.encoder), shallow), batch.targets[:, : len(shallow)])
    checks["loop_gap"] = abs(looped - cosines[:, : len(shallow)]).max()
    return scores, checks, (state, batch, cosines)
