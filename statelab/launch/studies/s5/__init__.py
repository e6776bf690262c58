"""Study `s5`: train on 40 permutations, then track their product over far more."""

import dataclasses
import types
from collections.abc import Iterator, Sequence
from typing import Any, cast

import numpy as np
from ml_collections import ConfigDict

from ssm_hybrid.mixers import LSTM, Attention, Delta, Diagonal, Memory, Mixer
from ssm_hybrid.model import Backbone
from statelab.launch.analysis.claims import select
from statelab.launch.analysis.plots import bands_by_arm, canvas
from statelab.launch.analysis.results import Figure, Results
from statelab.launch.settings import Setting
from statelab.launch.studies import sequence
from statelab.launch.studies.s5.claims import CLAIMS
from statelab.launch.studies.sequence.judging import PASS_MARK
from statelab.launch.study import Cell, Row, Trained
from statelab.tasks.s5 import S5

# The share of the steps at which each stage ends, the positions scored, and the share of swaps.
CURRICULA = {
    "swap": [(0.15, 4, 1.0), (0.3, 8, 1.0), (0.4, 16, 1.0)],
    "general": [
        (0.06, 4, 1),
        (0.12, 8, 1),
        (0.24, 8, 0.8),
        (0.36, 8, 0.5),
        (0.48, 8, 0.2),
        (0.66, 8, 0),
    ],
}
# The general stream takes longer, and more heads give it more chances of a clean start.
# SOAP takes β nearer 2 than Muon does, which keeps the state from fading.
GENERAL = {
    "model.heads": 4,
    "model.head_size": 8,
    "train.optimizer": "soap",
    "train.steps": 6000,
    "train.lr": 8e-3,
    "train.decay": 0.3,
    "train.decay_power": 2.0,
    "train.weight_decay": 0.05,
}


ARM_MEANINGS = {
    "delta_b1": "two delta-rule layers with β below 1, so that they cannot reflect",
    "delta_b2": "the same with β up to 2",
    "product2": "two delta-rule steps for each token",
    "product4": "four steps for each token",
    "diagonal": "a diagonal state-space model",
    "attention": "a transformer of two layers",
    "attention8": "a transformer of eight layers",
    "lstm": "an LSTM",
    "memory": "a test-time memory",
}
SETTINGS = (
    sequence.SETTINGS
    | sequence.DELTA
    | {"train.smoothing": sequence.SMOOTHING}
    | {
        "task.stream": Setting("swap for single swaps, or general for any permutation"),
        "task.T": Setting("Tokens in a training stream", 1, sequence.MOST_TOKENS),
        "eval.sequences": Setting("Streams on which a seed is measured", 1, sequence.MOST_EXAMPLES),
        "eval.lengths": Setting("Positions at which accuracy is measured", 1, sequence.MOST_TOKENS),
    }
)


class S5Study(sequence.SequenceStudy):
    name = "s5"
    title = "S5: tracking a product of permutations"
    question = (
        "A model reads a stream of permutations of five things, and must name their product so "
        "far. It trains on 40 of them, and is tested on streams of length T far beyond that. To "
        "pass is to reach 0.9 on two seeds in three."
    )
    arm_meanings = ARM_MEANINGS
    settings_help = SETTINGS
    claims = CLAIMS
    variant = ("task.stream", "general", GENERAL)
    also_published = types.MappingProxyType(
        {"task.stream": ["general"], "train.steps": [100_000], "train.warmup": [3000]}
    )

    def config(self, preset: str) -> ConfigDict:
        config = ConfigDict(
            {
                "task": {"stream": "swap", "T": 40},
                "model": {"width": 128, "heads": 2, "head_size": 32},
                "train": sequence.hybrid_training(steps=20_000, lr=1e-3) | {"smoothing": 0.0},
                "eval": {"sequences": 2000, "lengths": (2, 8, 40, 64, 128, 256, 512)},
            }
        )
        config.model.update(sequence.COMPUTING)
        if preset != "paper":
            config.model.update(width=48, head_size=16)
            config.train.update(sequence.quick_training(preset, batch=32, steps=2000, lr=1e-2))
            config.train.smoothing = 0.1
        if preset == "smoke":
            config.drop_repeated_layers = True
            config.task.T = 4
            config.model.update(width=8, head_size=8)
            config.eval.update(sequences=2, lengths=(4, 8))
        return config

    def layers(self, model: ConfigDict) -> dict[str, list[Mixer]]:
        def delta(**fields: Any) -> Delta:
            return Delta(model.heads, model.head_size, model.head_size, **fields)

        return {
            "delta_b1": [delta(beta_max=1.0)] * 2,
            "delta_b2": [delta()] * 2,
            "product2": [delta(factors=2)] * 2,
            "product4": [delta(factors=4)] * 2,
            "diagonal": [Diagonal(2 * model.width)] * 2,
            "attention": [Attention()] * 2,
            "attention8": [Attention()] * 8,
            "lstm": [LSTM(2 * model.width)] * 2,
            "memory": [Memory(model.heads, model.head_size, model.head_size)] * 2,
        }

    def cells(self, config: ConfigDict) -> list[Cell]:
        task = S5(config.task.T, config.task.stream, config.train.smoothing)
        plan = CURRICULA[task.stream]
        # Later positions need not be run, but each length is compiled, so 16 is not worth its own.
        T = min(task.T, 8) if max(scored for _, scored, _ in plan) <= 8 else task.T
        stages = [
            (end, dataclasses.replace(task, T=T, scored=float(scored), swap_share=float(share)))
            for end, scored, share in plan
        ]
        return [
            Cell(
                arm,
                Backbone(
                    task.vocabulary, config.model.width, mixers, **sequence.computing(config.model)
                ),
                task,
                sequence.recipe_of(config.train),
                conditions={"stream": task.stream},
                curriculum=stages if config.train.curriculum else (),
                optional=arm == "memory",
                measured_on=[S5(max(config.eval.lengths), task.stream)],
            )
            for arm, mixers in self.arms(config).items()
        ]

    def measure(self, trained: Trained) -> Iterator[Row]:
        asked = trained.config.eval
        return by_length(trained, asked.lengths, asked.sequences)

    def figures(self, results: Results) -> Iterator[Figure]:
        drawing, (lines, grid) = canvas(2, width=11)
        bands_by_arm(lines, results.rows, "accuracy", "T", xlabel="tokens read, T")
        lines.axhline(PASS_MARK, color="grey", lw=0.8, ls=":")
        drawing.legend(loc="outside left upper")
        rows = select(results.rows, metric="accuracy")
        means = rows.pivot_table("value", "arm", "T", sort=False)
        grid.imshow(means, vmin=0, vmax=1.6, cmap="Greens", aspect="auto")
        for (row, column), value in np.ndenumerate(means):
            grid.text(column, row, f"{value:.2f}", ha="center", va="center")
        grid.set_xticks(range(means.shape[1]), map(str, means.columns))
        grid.set_yticks(range(len(means)), means.index)
        grid.set(xlabel="tokens read, T")
        caption = "Accuracy at position T: the mean, in a band that spans the seeds."
        yield Figure("tracking", caption, drawing)


def by_length(trained: Trained, lengths: Sequence[int], sequences: int) -> Iterator[Row]:
    """Every arm is causal, so one pass at the greatest length serves them all."""
    task = S5(max(lengths), cast(S5, trained.cell.task).stream)
    accuracy = trained.evaluate(task, sequences)["accuracy"]
    for T in sorted(set(lengths)):
        yield {"metric": "accuracy", "value": accuracy[T - 1], "T": T}


STUDY = S5Study()
