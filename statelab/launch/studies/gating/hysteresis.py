"""Study `gating-hysteresis` (E3): whether a gated memory's loop outlasts a slower sweep."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax import Array
from ml_collections import ConfigDict

from ssm_hybrid.memory import Delta, Gated, MatrixMemory, Rule
from ssm_hybrid.memory.rules import State
from statelab.launch.analysis.claims import (
    Claim,
    Vacuous,
    Verdict,
    by_seed,
    interval,
    met_if,
    select,
)
from statelab.launch.analysis.plots import arm_colour, arm_style, band, canvas, confidence, log_axis
from statelab.launch.analysis.results import Figure, Results
from statelab.launch.settings import Setting
from statelab.launch.studies.gating import (
    OURS,
    paired,
    tuning_keys,
    unit_vectors,
    with_interval,
)
from statelab.launch.studies.gating.controls import SizeGated
from statelab.launch.study import Cell, Row, Study, Trained, rows_of

PATHS = ("turn", "swap")
FOLLOWS_ABOVE = 0.5  # the share of its range that the state must cover, or it is merely frozen
PERSISTS_ABOVE = 0.8  # the share of its area that a loop must keep when slowed four times
ARMS: dict[str, Callable[[Delta, int, Array], Rule]] = {
    "ungated": lambda delta, rank, threshold: delta,
    "gate": lambda delta, rank, threshold: Gated(delta, rank, threshold),
    "gate-smooth": lambda delta, rank, threshold: Gated(delta, rank, threshold, sharpness=4.0),
    "size-gate": lambda delta, rank, threshold: SizeGated(delta, threshold),
}


@dataclasses.dataclass(frozen=True)
class Sweep:
    """Random unit keys, with values from a map that depends on the swept input s in [0, 1].

    The map keeps `rank − 1` axes fixed. On the path "turn" its last direction turns from one axis
    to the next, and on "swap" the first of those fades while the second grows.
    """

    d: int
    rank: int
    step: float
    noise: tuple[float, ...]  # the lengths of the errors in the values
    looks: int  # in each leg

    @property
    def conditions(self) -> list[dict]:
        return [{"path": p, "noise": n} for p, n in itertools.product(PATHS, self.noise)]

    def world(self, s: Array, swaps: Array) -> Array:
        turn = jnp.array([[jnp.cos(s * np.pi / 2), jnp.sin(s * np.pi / 2)], [0, 0]])
        moving = jnp.where(swaps, jnp.diag(jnp.array([1 - s, s])), turn)
        rest = jnp.zeros((self.d - self.rank - 1,) * 2)
        return jax.scipy.linalg.block_diag(jnp.eye(self.rank - 1), moving, rest)

    def loops(self, arm: str, leg: int, key: Array, thresholds: np.ndarray) -> np.ndarray:
        """[conditions, 2, looks + 1]: the state at each s, going forward and in reverse.

        The state is the share of the second axis in the memory's subspace, by a full SVD.
        """
        swaps = np.array([condition["path"] == "swap" for condition in self.conditions])
        noise = np.array([condition["noise"] for condition in self.conditions], float)
        seen = np.asarray(_follow(self, arm, leg, key, swaps, noise, thresholds), float)
        states = np.sum(np.linalg.svd(seen).Vh[..., : self.rank, self.rank] ** 2, axis=-1)
        n = self.looks
        return np.stack([states[:, n - 1 : 2 * n], states[:, : 2 * n - 2 : -1]], axis=1)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _follow(sweep: Sweep, arm: str, leg: int, key: Array, *conditions: Array) -> Array:
    """Three legs of `leg` tokens: a first one down, so that the loop closes, then up and down."""

    def one(swaps: Array, noise: Array, threshold: Array) -> Array:
        memory = MatrixMemory(ARMS[arm](Delta(sweep.step), sweep.rank, threshold))

        def token(index: Array, state: State) -> State:
            k, error = unit_vectors(jax.random.fold_in(key, index), 2, sweep.d)
            world = sweep.world(jnp.abs((index + 1) / leg % 2 - 1), swaps)
            return memory.write(state, k, memory.apply(world, k) + noise * error)[0]

        def stretch(state: State, look: Array) -> tuple[State, Array]:
            tokens = leg // sweep.looks
            state = jax.lax.fori_loop(look * tokens, (look + 1) * tokens, token, state)
            return state, state["weights"]

        first = memory.start(sweep.world(jnp.ones(()), swaps))
        return jax.lax.scan(stretch, first, jnp.arange(3 * sweep.looks))[1]

    return jax.vmap(one)(*conditions)


def area(loops: np.ndarray) -> np.ndarray:
    """Between the reverse and forward curves, in a unit square. A memory that lags is positive."""
    return np.trapezoid(loops[..., 1, :] - loops[..., 0, :], dx=1 / (loops.shape[-1] - 1))


def travel(loops: np.ndarray) -> np.ndarray:
    return loops[..., 0, -1] - loops[..., 0, 0]


@functools.cache
def tune(sweep: Sweep, arm: str, leg: int, thresholds: tuple[float, ...], seeds: int) -> np.ndarray:
    """For each condition, the claim's best case: the widest loop that follows and persists."""
    count, keys = len(sweep.conditions), tuning_keys(seeds)
    fast, slow = (
        np.array([[sweep.loops(arm, n, k, np.full(count, t)) for t in thresholds] for k in keys])
        for n in (leg // 4, leg)
    )
    follows, width = travel(slow).min(axis=0) > FOLLOWS_ABOVE, area(slow).mean(axis=0)
    persists = width >= PERSISTS_ABOVE * area(fast).mean(axis=0)
    return np.array(thresholds)[np.lexsort([width, persists, follows], axis=0)[-1]]


def persistence(arm: str, rows: pd.DataFrame) -> Verdict:
    leg = max(select(rows, metric="area").get("leg", ()), default=0)
    slow, lag = (by_seed(rows, name, "area", leg=leg) for name in (arm, "ungated"))
    fast = by_seed(rows, arm, "area", leg=leg // 4)
    if not by_seed(rows, arm, "travel", leg=leg).mean() > FOLLOWS_ABOVE:
        raise Vacuous(f"{arm} does not follow the input")
    persists = interval(paired(slow, lag))[1] > 0.02 and slow.mean() >= PERSISTS_ABOVE * fast.mean()
    return met_if(
        persists,
        ("LOOP", "NO-LOOP"),
        f"area {with_interval(slow)}, from {fast.mean():.3f}; ungated {lag.mean():.3f}",
    )


ARM_MEANINGS = {
    "ungated": "the delta rule, which only lags",
    "gate": "writes if μΔ passes a threshold",
    "gate-smooth": "the same with a soft threshold",
    "size-gate": "a control that writes if the update is large",
}
SETTINGS = {
    "task.d": Setting("Dimensions of a key or value", 2, 64),
    "task.rank": Setting("Dimensions of the subspace", 1, lambda c: c.task.d - 1),
    "task.step": Setting("The delta rule's step", 0.0, 2.0),
    "task.noise": Setting("Lengths of the errors in the values", 0.0, 100.0),
    "task.looks": Setting("Times that the state is measured in each direction", 2, 1000),
    "eval.fastest_leg": Setting(
        "Tokens in one direction of the fastest sweep", lambda c: c.task.looks, 2**14
    ),
    "eval.slowings": Setting("Slower sweeps, each four times as long as the last", 1, 7),
    "tune.thresholds": Setting("The gate's candidates", 1e-6, 100.0),
    "tune.seeds": Setting("Seeds on which they are tried", 1, 100),
}


class HysteresisStudy(Study):
    name = "gating-hysteresis"
    title = "Subspace gating: hysteresis"
    question = (
        "A test-time memory is a matrix that learns as it reads. The note proposes to write only "
        "when an update turns the memory's leading subspace, by an angle μΔ. As an input is swept"
        " up and then down, does the gated memory trace a loop that stays open however slow the "
        "sweep?"
    )
    arm_meanings = ARM_MEANINGS
    settings_help = SETTINGS
    claims = tuple(
        Claim(
            name,
            functools.partial(persistence, arm),
            "At the slowest sweep, the area's paired interval is over 0.02 above the ungated "
            f"one, and it keeps {PERSISTS_ABOVE} of the area at four times the speed (a lag, 0.25)",
            OURS,
            per=["path", "noise"],
            title=f"With {arm}, the loop outlasts a slower sweep",
        )
        for name, arm in [
            ("Hysteresis", "gate"),
            ("Smooth gate", "gate-smooth"),
            ("Control, a gate on size", "size-gate"),
        ]
    )

    def config(self, preset: str) -> ConfigDict:
        config = ConfigDict(
            {
                "task": {"d": 8, "rank": 2, "step": 0.5, "noise": (0.0, 0.1), "looks": 64},
                "eval": {"fastest_leg": 128, "slowings": 3},
                "tune": {"thresholds": (0.02, 0.05, 0.1, 0.2, 0.4), "seeds": 3},
            }
        )
        if preset == "smoke":
            config.task.update(noise=(0.0,), looks=8)
            config.eval.update(fastest_leg=128, slowings=1)
            config.tune.update(thresholds=(0.1,), seeds=1)
        return config

    def cells(self, config: ConfigDict) -> list[Cell]:
        task = config.task
        if config.eval.fastest_leg % task.looks:
            raise ValueError(f"eval.fastest_leg must be a multiple of task.looks, {task.looks}")
        return [Cell(arm, seeds=range(10)) for arm in ARMS]

    def measure(self, trained: Trained) -> Iterator[Row]:
        config, arm, sweep = trained.config, trained.cell.arm, Sweep(**trained.config.task)
        legs = [config.eval.fastest_leg * 4**n for n in range(config.eval.slowings + 1)]
        thresholds = np.zeros(len(sweep.conditions))
        if arm != "ungated":
            thresholds = tune(sweep, arm, legs[-1], config.tune.thresholds, config.tune.seeds)
            for condition, threshold in zip(sweep.conditions, thresholds, strict=True):
                yield from rows_of({"tuned_threshold": threshold}, **condition)
        for leg in legs:
            loops = sweep.loops(arm, leg, trained.key("sweep", leg), thresholds)
            for condition, loop in zip(sweep.conditions, loops, strict=True):
                yield from rows_of(
                    {"area": area(loop), "travel": travel(loop)}, leg=leg, **condition
                )
                if leg == legs[-1]:
                    for s, (up, down) in zip(np.linspace(0, 1, len(loop.T)), loop.T, strict=True):
                        yield from rows_of({"forward": up, "reverse": down}, s=s, **condition)

    def figures(self, results: Results) -> Iterator[Figure]:
        parts = results.rows.groupby(["path", "noise"], sort=False)
        (areas, upper), (loops, lower) = (canvas(len(parts), 11, 3.2) for _ in range(2))
        for above, below, ((path, noise), part) in zip(upper, lower, parts, strict=True):
            for arm, rows in part.groupby("arm", sort=False):
                colour = arm_colour(arm)
                band(above, select(rows, metric="area"), "leg", confidence, **arm_style(arm))
                band(
                    below, select(rows, metric="forward"), "s", confidence, color=colour, label=arm
                )
                band(below, select(rows, metric="reverse"), "s", confidence, color=colour, ls="--")
            log_axis(above.xaxis)
            above.set(
                xlabel="tokens in one direction", ylim=(-0.1, 1), title=f"{path}, noise {noise:g}"
            )
            below.set(xlabel="the swept input", title=above.get_title())
        for drawing, axes, label in [(areas, upper[0], "loop area"), (loops, lower[0], "state")]:
            axes.set(ylabel=label)
            drawing.legend(*axes.get_legend_handles_labels(), loc="outside right upper")
        yield Figure("area", "The loop's area as the sweep slows, with 95% intervals.", areas)
        yield Figure("loop", "The slowest sweep: forward is solid, and reverse dashed.", loops)


STUDY = HysteresisStudy()
