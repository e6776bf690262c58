"""Study `construction`: the hybrid paper's hand-built model on a very long stream, untrained."""

from collections.abc import Iterator, Sequence

import jax.numpy as jnp
import numpy as np
import pandas as pd
import psutil
from jax import Array
from ml_collections import ConfigDict

from ssm_hybrid import construction
from statelab.launch.analysis.claims import Claim, Verdict, select
from statelab.launch.analysis.plots import canvas, log_axis, shades
from statelab.launch.analysis.results import Figure, Results
from statelab.launch.settings import Setting
from statelab.launch.studies.sequence import HYBRID_PAPER
from statelab.launch.studies.sequence.judging import curve, verdict
from statelab.launch.study import Cell, Row, Study, Trained, rows_of
from statelab.tasks.long_stream import LongStream, Records
from statelab.tasks.permutations import ORDER, PERMUTATIONS, running_products

PAIRS_AT_ONCE = 50_000
BYTES_A_TOKEN = 29  # half of the tokens add a row to the index


def exact(rows: pd.DataFrame) -> Verdict:
    recall, tracking, state, index = (
        curve(rows, "hybrid", metric, "length")
        for metric in ("accuracy", "tracking_accuracy", "state_bytes", "index_bytes")
    )
    worst = min(recall.min(), tracking.min())
    sizes = f"state of {state.max():,.0f} bytes throughout, index of {index.max():,.0f} at the end"
    clauses = {
        f"{worst:.6f} out to {recall.index[-1]:,} tokens": worst == 1,
        sizes: state.nunique() == 1,
    }
    return verdict(clauses, divisible=False)


ARM_MEANINGS = {
    "hybrid": "a 5 × 5 state beside an index that grows",
}
SETTINGS = {
    "task.planted": Setting("Keys that are bound at the start", 1, 1024),
    "task.lengths": Setting("Tokens between the bindings and the questions", 1, 2**31 - 1),
}


class ConstructionStudy(Study):
    name = "construction"
    title = "A hybrid built by hand"
    question = (
        "Nothing is trained: a small state tracks a product of permutations, and an index recalls"
        " what was bound to it. Is every answer still exact after millions of tokens?"
    )
    arm_meanings = ARM_MEANINGS
    settings_help = SETTINGS
    claims = (
        Claim(
            "Exact",
            exact,
            "Every product and every answer is right, from a state of constant size",
            f"{HYBRID_PAPER}, Appendix A",
            published="Argued, not run",
            title="It stays exact, from a state of constant size",
        ),
    )

    def config(self, preset: str) -> ConfigDict:
        lengths = (100, 200) if preset == "smoke" else (10**4, 10**5, 10**6, 10**7)
        return ConfigDict({"task": {"planted": 8, "lengths": lengths}})

    def cells(self, config: ConfigDict) -> list[Cell]:
        return [Cell("hybrid")]

    def with_data(self, cells: Sequence[Cell], config: ConfigDict) -> Sequence[Cell]:
        if (needed := BYTES_A_TOKEN * max(config.task.lengths)) > psutil.virtual_memory().total / 2:
            raise ValueError(f"the index would need {needed / 2**30:.0f} GiB; lower task.lengths")
        return cells

    def measure(self, trained: Trained) -> Iterator[Row]:
        """A length counts the tokens between the planted bindings and the queries."""
        task = LongStream(trained.config.task.planted)
        planted = task.plant(trained.key("plant"))
        normals = jnp.asarray(construction.reflections(PERMUTATIONS))
        state, index = jnp.eye(5), [_written(planted)]
        product, pairs, tracked = jnp.zeros((), int), 0, 0
        for length in sorted(set(trained.config.task.lengths)):
            while count := min(PAIRS_AT_ONCE, (length + 1) // 2 - pairs):
                instructions, distractors = task.noise(trained.key("noise", pairs), planted, count)
                state, followed = construction.track(state, normals[instructions])
                index.append(_written(distractors))
                products = running_products(instructions, product)
                tracked += int((PERMUTATIONS[products] == np.asarray(followed)).all(axis=1).sum())
                product, pairs = products[-1], pairs + count
            answers = construction.read(state, index, planted.keys[::ORDER])
            measured = {
                "accuracy": jnp.mean(answers == planted.values.reshape(-1, ORDER)[:, product]),
                "tracking_accuracy": tracked / pairs,
                "state_bytes": state.nbytes,
                "index_bytes": sum(rows.nbytes for rows in index),
            }
            yield from rows_of(measured, length=length)

    def figures(self, results: Results) -> Iterator[Figure]:
        drawing, (axes,) = canvas()
        for metric, style in shades(["index_bytes", "state_bytes"]).items():
            held = select(results.rows, metric=metric).groupby("length")["value"].max()
            axes.plot(
                held.index.astype(int), held, marker="o", ms=3, label=metric.split("_")[0], **style
            )
        log_axis(axes.xaxis)
        log_axis(axes.yaxis)
        axes.set(xlabel="tokens", ylabel="bytes")
        axes.legend()
        yield Figure("memory", "What each channel holds, against the stream's length.", drawing)


def _written(records: Records) -> Array:
    addresses = jnp.asarray(PERMUTATIONS)[records.addresses]
    return construction.write(records.keys, addresses, records.values)


STUDY = ConstructionStudy()
