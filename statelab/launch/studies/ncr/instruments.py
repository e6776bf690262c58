"""What is measured of each seed: first a sealed calibration, then the deep evaluation."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, cast

import jax
import numpy as np
from jax import Array

from ncr import spectral
from ncr.arms import NCR, Arm, DeltaNCR, LoopedNCR
from ncr.bottleneck import bottleneck_leak
from statelab.launch.studies.ncr.depths import COLLAPSE_DEPTHS, Grid
from statelab.launch.study import Row, Trained, rows_of
from statelab.launch.training.devices import spread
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
    leaky, weights = [], []
    for keys in _in_parts(trained, "calibrate", count):
        operators, ideals, entities = _calibration(trained, keys)
        pairs = itertools.islice(
            zip(operators, ideals, strict=True), CALIBRATION_EPISODES - len(probes)
        )
        probes += [spectral.Probe.of(*pair, task.K) for pair in pairs]
        leaky.append(spectral.leaky_cosines(operators, ideals, entities, depths))
        weights.append(len(keys))
    lock = {name: np.mean([getattr(probe, name) for probe in probes]) for name in PROBED}
    eigenvalues = np.concatenate([p.eigenvalues / (abs(p.scale) or 1) for p in probes])
    return lock | {
        "depths": depths,
        "class": spectral.predicted_class(lock["phase_residual"], task.K, grid.star),
        "hold_horizon": spectral.hold_horizon(lock["phase_residual"], task.K),
        "mean_cos": np.mean([probe.predicted_cosines(depths) for probe in probes], axis=0),
        "leaky_mean_cos": np.average(leaky, axis=0, weights=weights),
        "leakage_bound": [max(probe.leakage_bound(h) for probe in probes) for h in depths],
        "eigenvalues": [eigenvalues.real, eigenvalues.imag],
    }


def _calibration(trained: Trained, keys: Array) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The written operators, the ideal ones, and the entities."""
    batch, Z = jax.device_get(write(trained.model, trained.cell.task, trained.variables, keys))
    return Z, (np.linalg.pinv(batch.keys.astype(np.float64)) @ batch.values).mT, batch.keys


def _in_parts(trained: Trained, purpose: str, episodes: int) -> list[Array]:
    """The episodes' keys, in parts whose reads at every depth fit in memory."""
    K, d = trained.config.task.K, trained.config.task.d
    size = np.clip(NUMBERS_AT_ONCE // (len(Grid(K).measured) * K * d), 1, EPISODES_AT_ONCE)
    keys = jax.random.split(trained.key(purpose), episodes)
    return [keys[at : at + size] for at in range(0, episodes, size)]


def evaluate(trained: Trained) -> Iterator[Row]:
    lock = trained.sealed()  # without a valid lock, nothing deep is read
    task = dataclasses.replace(
        cast(KCycle, trained.cell.task), depths=tuple(lock["depths"]), exhaustive=False
    )
    scores, checks = over_episodes(trained, functools.partial(_read_and_shadow, trained, task))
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


def over_episodes(
    trained: Trained, measure: Callable[[Array], tuple[dict, dict]]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """`measure` maps episodes' keys to scores and checks. Each score's mean, each check's worst."""
    parts = _in_parts(trained, "evaluate", trained.config.eval.episodes)
    scores, checks = zip(*(jax.device_get(measure(spread(part))) for part in parts), strict=True)
    weights = [len(part) for part in parts]
    return (
        jax.tree.map(lambda *values: np.average(values, axis=0, weights=weights), *scores),
        jax.tree.map(lambda *values: np.max(values), *checks),
    )


def _read_and_shadow(trained: Trained, task: KCycle, keys: Array) -> tuple[dict, dict]:
    scores, checks, shadow = jax.device_get(_read(trained.model, task, trained.variables, keys))
    if shadow:
        Z, batch, cosines = shadow
        with np.errstate(invalid="ignore"):  # a diverged seed's gap is NaN, and so untrusted
            exact = spectral.float64_read(Z, batch.queries, task.depths)
        gaps = np.abs(np.einsum("bhqd,bhqd->bhq", exact, batch.targets) - cosines)
        scores["shadow_gap"] = gaps.mean(axis=(0, 2))
    return scores, checks


@functools.partial(jax.jit, static_argnums=0)
def write(arm: Arm, task: KCycle, variables: Any, keys: Array) -> tuple[Episode, Any]:
    """An episode for each key, and the states that the arm writes from them."""
    batch = jax.vmap(task.sample)(keys)
    return batch, arm.apply(variables, batch.keys, batch.values, batch.queries, method="write")


@functools.partial(jax.jit, static_argnums=0)
def _read(arm: Arm, task: KCycle, variables: Any, keys: Array) -> tuple[dict, dict, tuple]:
    batch, state = write(arm, task, variables, keys)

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
