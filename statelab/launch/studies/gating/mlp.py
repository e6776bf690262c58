"""Study `gating-mlp`: how stable an MLP memory's μΔ is when its probe batch is drawn again."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax import Array
from ml_collections import ConfigDict

from ssm_hybrid.memory import Delta, MLPMemory, grassmann_distance, spectral_gap, top_subspace
from statelab.launch.analysis.claims import Claim, Vacuous, Verdict, by_seed, met_if, select
from statelab.launch.analysis.plots import arm_style, band, canvas, confidence, log_axis
from statelab.launch.analysis.results import Figure, Results
from statelab.launch.settings import Setting
from statelab.launch.studies.gating import (
    OURS,
    tuning_keys,
    unit_vectors,
    with_interval,
)
from statelab.launch.study import Cell, Row, Study, Trained, rows_of

# The linear memory's Jacobian is the same everywhere, so it shows the instrument's floor.
ACTIVATIONS = {"mlp": jax.nn.gelu, "linear": jax.nn.identity}
STEPS = tuple(2.0**-n for n in range(2, 10))
JUDGED_AT = 64  # probes


@dataclasses.dataclass(frozen=True)
class Lesson:
    """A memory learns `pairs` pairs in `length` writes, and is then offered `writes` more."""

    d: int
    hidden: int
    pairs: int
    length: int
    writes: int

    def memory(self, arm: str, step: Any, probes: Array) -> MLPMemory:
        return MLPMemory(Delta(step), probes, ACTIVATIONS[arm])

    @functools.partial(jax.jit, static_argnums=(0, 1))
    def teach(self, arm: str, step: float, key: Array) -> tuple[Array, Array, Any]:
        """The mean cosine of recall, the stored keys, and the weights before and after each offer.

        Offers have values of length 1; half are for stored keys, and half for new ones.
        """
        for_pairs, for_weights, for_order, for_offers = jax.random.split(key, 4)
        keys, values = unit_vectors(for_pairs, 2, self.pairs, self.d)
        memory, order = self.memory(arm, step, keys), jnp.arange(self.writes)
        shown = jax.random.randint(for_order, (self.length,), 0, self.pairs)
        empty = memory.empty(for_weights, self.hidden, self.d)
        state, _, _ = memory.scan(empty, keys[shown], values[shown])
        reads = memory.read(state, keys)
        cosines = jnp.sum(reads * values, axis=1) / jnp.linalg.norm(reads, axis=1)

        new_keys, new_values = unit_vectors(for_offers, 2, self.writes, self.d)
        offered = jnp.where(order[:, None] % 2, new_keys, keys[order // 2 % self.pairs])
        after, _ = jax.vmap(memory.write, (None, 0, 0))(state, offered, new_values)
        both = jax.tree.map(lambda a, b: jnp.concatenate([a[None], b]), state, after)
        return cosines.mean(), keys, both["weights"]

    @functools.partial(jax.jit, static_argnums=(0, 1))
    def jacobians(self, arm: str, weights: Any, probes: Array) -> Array:
        return jax.vmap(self.memory(arm, 0, probes).linearised)(weights)


@functools.cache
def tune(lesson: Lesson, arm: str) -> float:
    def recall(step: float) -> float:
        return np.nan_to_num(np.mean([lesson.teach(arm, step, k)[0] for k in tuning_keys(3)]))

    return max(STEPS, key=recall)


def draw_probes(key: Array, source: str, count: int, stored: Array) -> Array:
    """Unit probes, from anywhere on the "sphere" or "near" the stored keys."""
    probes = unit_vectors(key, count, stored.shape[1])
    if source == "near":
        probes = 0.3 * probes + stored[np.arange(count) % len(stored)]
    return probes / jnp.linalg.norm(probes, axis=1, keepdims=True)


def agreement(first: np.ndarray, second: np.ndarray) -> float:
    """How often a gate that passes half the writes under one draw decides alike under another."""
    return float(np.mean((first >= np.median(first)) == (second >= np.median(first))))


def stability(turns: np.ndarray) -> dict[str, float]:
    """Of μΔ [draws, writes]."""
    pairs = list(itertools.permutations(range(len(turns)), 2))
    ranks = pd.DataFrame(turns.T).corr("spearman").to_numpy()
    return {
        "turn": float(np.median(turns)),
        "variation": np.median(turns.std(axis=0, ddof=1) / turns.mean(axis=0)),
        "spearman": float(np.mean([ranks[pair] for pair in pairs])),
        "agreement": float(np.mean([agreement(turns[a], turns[b]) for a, b in pairs])),
    }


def _judged(rows: pd.DataFrame, metric: str, source: str = "sphere") -> pd.Series:
    if not by_seed(rows, "mlp", "recall_cosine").mean(skipna=False) >= 0.9:
        raise Vacuous("the MLP has not learned its pairs")
    return by_seed(rows, "mlp", metric, probes=JUDGED_AT, source=source)


def redrawn(source: str, rows: pd.DataFrame) -> Verdict:
    variation, agrees = _judged(rows, "variation", source), _judged(rows, "agreement", source)
    return met_if(
        variation.mean() <= 0.1 and agrees.mean() >= 0.9,
        ("STABLE", "UNSTABLE"),
        f"variation {with_interval(variation)}, agreement {with_interval(agrees)}",
    )


def other_source(rows: pd.DataFrame) -> Verdict:
    agrees = _judged(rows, "source_agreement")
    return met_if(
        agrees.mean() >= 0.9, ("STABLE", "UNSTABLE"), f"agreement {with_interval(agrees)}"
    )


def between_steps(rows: pd.DataFrame) -> Verdict:
    redraw, turn = _judged(rows, "redraw_turn"), _judged(rows, "turn")
    return met_if(
        redraw.mean() <= 0.1 * turn.mean(),
        ("STABLE", "UNSTABLE"),
        f"a redraw alone turns the subspace {redraw.mean():.3f} rad, a write {turn.mean():.3f}",
    )


ARM_MEANINGS = {
    "mlp": "a two-layer MLP memory",
    "linear": "the same with no activation, which shows the instrument's floor",
}
SETTINGS = {
    "task.d": Setting("Dimensions of a key or value", 2, 128),
    "task.hidden": Setting("The MLP's hidden units", 1, 1024),
    "task.pairs": Setting("Pairs that it learns", 1, 1024),
    "task.length": Setting("Writes in which it learns them", 1, 10**6),
    "task.writes": Setting("Further writes, whose turns are measured", 2, 256),
    "eval.rank": Setting("Dimensions of the subspace", 1, lambda c: c.task.d - 1),
    "eval.probes": Setting("Sizes of the batch of probes", 1, 4096),
    "eval.draws": Setting("Batches drawn at each size", 2, 100),
}


class MLPStudy(Study):
    name = "gating-mlp"
    title = "Subspace gating: an MLP memory's probes"
    question = (
        "A test-time memory is a matrix that learns as it reads. The note proposes to write only "
        "when an update turns the memory's leading subspace, by an angle μΔ. An MLP has no one "
        "matrix, so it is linearised on a batch of probes. Does μΔ survive drawing that batch "
        "again?"
    )
    arm_meanings = ARM_MEANINGS
    settings_help = SETTINGS
    claims = (
        *(
            Claim(
                name,
                functools.partial(redrawn, source),
                f"With {JUDGED_AT} probes, μΔ's coefficient of variation across draws is at most "
                "0.1, and gates agree on 90% of writes",
                OURS,
                title=f"The gate decides alike when probes are redrawn {where}",
            )
            for source, name, where in [
                ("sphere", "Redrawn probes", "anywhere"),
                ("near", "Redrawn near the keys", "near the stored keys"),
            ]
        ),
        Claim(
            "Another distribution",
            other_source,
            "Gates agree on 90% of writes when probes are drawn near the stored keys instead",
            OURS,
            title="The gate decides alike on probes from elsewhere",
        ),
        Claim(
            "Redrawn between steps",
            between_steps,
            "A redraw alone turns the subspace at most a tenth as far as the median write",
            OURS,
            title="A redraw turns the subspace far less than a write",
        ),
    )

    def config(self, preset: str) -> ConfigDict:
        config = ConfigDict(
            {
                "task": {"d": 16, "hidden": 64, "pairs": 4, "length": 200, "writes": 32},
                "eval": {"rank": 4, "probes": (4, 16, JUDGED_AT, 256), "draws": 6},
            }
        )
        if preset == "smoke":
            config.task.writes = 4
            config.eval.update(probes=(JUDGED_AT,), draws=2)
        return config

    def cells(self, config: ConfigDict) -> list[Cell]:
        return [Cell(arm, seeds=range(10)) for arm in ACTIVATIONS]

    def measure(self, trained: Trained) -> Iterator[Row]:
        arm, lesson, settings = trained.cell.arm, Lesson(**trained.config.task), trained.config.eval
        step = tune(lesson, arm)
        cosine, stored, weights = lesson.teach(arm, step, trained.key("teach"))
        yield from rows_of({"tuned_step": step, "recall_cosine": cosine})
        if not all(jnp.isfinite(layer).all() for layer in weights):
            return  # it has no subspace; its cosine stays in, and makes the claims vacuous

        def look(key: Array, source: str, count: int) -> tuple[np.ndarray, list[float], float]:
            matrices = lesson.jacobians(arm, weights, draw_probes(key, source, count, stored))
            before, *after = (
                top_subspace(m, settings.rank, 1) for m in np.asarray(matrices, float)
            )
            basis = before.basis[:, :-1]
            turns = [grassmann_distance(basis, other.basis[:, :-1]) for other in after]
            return basis, turns, spectral_gap(before.spectrum, settings.rank) / before.spectrum[0]

        for count in settings.probes:
            turns = {}
            for source in ("near", "sphere"):
                keys = jax.random.split(trained.key(source, count), settings.draws)
                draws = [look(key, source, count) for key in keys]
                bases, turns[source], gaps = map(np.array, zip(*draws, strict=True))
                redraws = [grassmann_distance(a, b) for a, b in itertools.pairwise(bases)]
                metrics = {"redraw_turn": np.mean(redraws), "relative_gap": gaps.mean()}
                yield from rows_of(metrics | stability(turns[source]), probes=count, source=source)
            across = np.mean(list(map(agreement, turns["sphere"], turns["near"])))
            yield from rows_of({"source_agreement": across}, probes=count, source="sphere")

    def figures(self, results: Results) -> Iterator[Figure]:
        labels = {
            "variation": "variation of μΔ across draws",
            "agreement": "gate decisions that agree",
            "redraw_turn": "turn from a redraw alone (rad)",
        }
        drawing, panels = canvas(len(labels), width=11, height=3.3)
        for axes, (metric, label) in zip(panels, labels.items(), strict=True):
            for (arm, source), part in select(results.rows, metric=metric).groupby(
                ["arm", "source"]
            ):
                style = {"label": f"{arm}, {source}", "ls": "-" if source == "sphere" else ":"}
                band(axes, part, "probes", confidence, **arm_style(arm) | style)
            log_axis(axes.xaxis)
            axes.set(xlabel="probes", ylabel=label)
        drawing.legend(*panels[0].get_legend_handles_labels(), loc="outside right upper")
        yield Figure("stability", "Means over seeds, with 95% intervals.", drawing)


STUDY = MLPStudy()
