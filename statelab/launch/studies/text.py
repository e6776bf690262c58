"""Study `text`: what a share of attention layers buys on real text, and what its cache costs."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any, cast

import jax
import pandas as pd
from ml_collections import ConfigDict

from ssm_hybrid.mixers import Attention, Delta, Mixer
from ssm_hybrid.model import Backbone
from ssm_hybrid.stream import state_bytes
from statelab.data.source import BYTES, Source
from statelab.data.tokenizer import vocabulary_of
from statelab.launch.analysis.claims import Claim, Vacuous, Verdict, by_seed, select
from statelab.launch.analysis.plots import arm_style, canvas
from statelab.launch.analysis.results import Figure, Results
from statelab.launch.settings import Setting
from statelab.launch.studies import sequence
from statelab.launch.study import Cell, Row, Trained, rows_of
from statelab.launch.training import evaluation
from statelab.tasks.text import Text

PERIOD = 4  # the hybrid's last layer of each four is attention
ARMS = ("state", "hybrid", "attention")


def metric_of(rows: pd.DataFrame) -> str:
    """Tokens without their tokenizer have no known bytes."""
    known = set(rows["metric"])
    return (
        "bits_per_token"
        if "bits_per_byte" not in known and "bits_per_token" in known
        else "bits_per_byte"
    )


def ranking(rows: pd.DataFrame) -> Verdict:
    bits = {arm: by_seed(rows, arm, metric_of(rows)) for arm in ARMS}
    if any(values.isna().any() for values in bits.values()):
        raise Vacuous("a seed diverged")
    best, second, _ = sorted(bits, key=lambda arm: bits[arm].mean())
    costs = {arm: by_seed(rows, arm, "cache_bytes_per_token").max() for arm in ARMS}
    detail = ", ".join(f"{arm} {bits[arm].mean():.3f} at {costs[arm]:,.0f} bytes" for arm in ARMS)
    apart = len(bits[best]) > 1 and bits[best].max() < bits[second].min()
    return Verdict(best, detail, "met") if apart else Verdict("TIE", detail, "missed")


ARM_MEANINGS = {
    "state": "gated delta-rule layers alone",
    "hybrid": "one attention layer in four",
    "attention": "attention layers alone",
}
SOURCE = {
    "path": "",
    "tfds": "",
    "field": "text",
    "tokens": "",
    "tokenizer": "",
    "vocabulary": BYTES,
}
DATA_FIELDS = ("path", "tfds", "tokens", "tokenizer")


def source_settings(section: str) -> dict[str, Setting]:
    with_tfds = f"{section}.tfds", lambda config: config[section].tfds
    settings = {
        "path": Setting("A file or folder of text; by default, Python's standard library"),
        "tfds": Setting("Or a TFDS dataset's name or folder"),
        "field": Setting("That dataset's feature that holds the text", needs=with_tfds),
        "tokens": Setting("Or a .npy or .bin file of tokens, or a folder of them"),
        "tokenizer": Setting("A Hugging Face tokenizer's name or file; by default, bytes"),
        "vocabulary": Setting("By default 256, or the tokenizer's", 1, 2**24),
        "context": Setting("Tokens in a window", 1, sequence.MOST_TOKENS),
    }
    return {f"{section}.{name}": setting for name, setting in settings.items()}


SETTINGS = (
    sequence.SETTINGS
    | source_settings("task")
    | {
        "model.layers": Setting(
            "A multiple of 4",
            1,
            256,
            needs=("drop_repeated_layers=false", lambda c: not c.get("drop_repeated_layers")),
        ),
        "model.heads": Setting("Heads of each layer", 1, 1024),
        "model.head_size": Setting(
            "Channels of a delta-rule head; 0 matches attention's size", 0, 4096
        ),
        "model.mlp_ratio": Setting("The MLP's hidden units for each channel", 1, 64),
        "eval.windows": Setting(
            "Held-out windows on which a seed is measured", 1, sequence.MOST_EXAMPLES
        ),
    }
)


class TextStudy(sequence.SequenceStudy):
    name = "text"
    title = "Shares of attention on real text"
    question = (
        "Language models of about one size are trained on the same text. What does a "
        "share of attention layers buy in bits per byte, and what does its cache cost?"
    )
    arm_meanings = ARM_MEANINGS
    settings_help = SETTINGS
    data_keys = tuple(f"task.{name}" for name in DATA_FIELDS)
    claims = (
        Claim(
            "Fewest bits per byte",
            ranking,
            "An arm leads if each of its seeds beats each of the runner-up's, on held-out text",
            title="One arm predicts the text best",
        ),
    )

    def config(self, preset: str) -> ConfigDict:
        """No paper fixes this protocol; `paper` is a size for an accelerator."""
        config = ConfigDict(
            {
                "task": SOURCE | {"context": 256},
                "model": {"width": 80, "layers": 4, "heads": 2, "head_size": 0, "mlp_ratio": 2}
                | sequence.COMPUTING,
                "train": sequence.quick_training(preset, batch=8, steps=800, lr=1e-2),
                "eval": {"windows": 1024},
            }
        )
        del config.train["curriculum"]
        if preset == "paper":
            config.task.context = 1024
            config.model.update(width=320, layers=8, heads=4)
            config.train.update(batch=32, steps=2000, lr=3e-3)
        if preset == "smoke":
            config.drop_repeated_layers = True
            config.task.context, config.eval.windows = 8, 2
            config.model.update(width=20, heads=1)
        return config

    def derived(self, preset: str) -> dict[str, Callable[[ConfigDict], Any]]:
        return {"task.vocabulary": lambda config: vocabulary_for(config.task)}

    def layers(self, model: ConfigDict) -> dict[str, list[Mixer]]:
        # Five matrices of four fifths the width match attention's four.
        size = model.head_size or round(0.8 * model.width / model.heads)
        delta = Delta(model.heads, size, size, gated=True)
        index = Attention(model.heads, convolution=True)
        return {
            "state": [delta] * model.layers,
            "hybrid": [*[delta] * (PERIOD - 1), index] * (model.layers // PERIOD),
            "attention": [index] * model.layers,
        }

    def cells(self, config: ConfigDict) -> list[Cell]:
        if config.model.layers % PERIOD:
            raise ValueError(f"model.layers must be a multiple of {PERIOD}, for a share of 1/4")
        task, recipe = task_of(config.task), sequence.recipe_of(config.train)
        style = sequence.computing(config.model) | {"mlp_ratio": config.model.mlp_ratio}
        return [
            Cell(arm, Backbone(task.vocabulary, config.model.width, mixers, **style), task, recipe)
            for arm, mixers in self.arms(config).items()
        ]

    def with_data(self, cells: Sequence[Cell], config: ConfigDict) -> list[Cell]:
        task = opened(cast(Text, cells[0].task))
        return [dataclasses.replace(cell, task=task) for cell in cells]

    def extras(self, config: ConfigDict) -> list[str]:
        return ["tfds"] if config.task.tfds else []

    def measure(self, trained: Trained) -> Iterator[Row]:
        model = cast(Backbone, trained.model)
        one, two = jax.eval_shape(lambda: (model.empty(1, 1), model.empty(1, 2)))
        growth = sum(state_bytes(two).values()) - sum(state_bytes(one).values())
        measured = held_out_bits(trained, trained.config.eval.windows)
        yield from rows_of(measured | {"cache_bytes_per_token": growth})

    def figures(self, results: Results) -> Iterator[Figure]:
        drawing, (axes,) = canvas()
        metric = metric_of(results.rows)
        for arm, rows in results.rows.groupby("arm", sort=False):
            cost, bits = (
                select(rows, metric=m)["value"] for m in ("cache_bytes_per_token", metric)
            )
            axes.plot(cost, bits, **arm_style(arm))[0].set_linestyle("")
        axes.set(xlabel="cache bytes a token", ylabel=f"held-out {metric.replace('_', ' ')}")
        drawing.legend(loc="outside right upper")
        yield Figure("text", "Quality against the cost of the cache; a dot for each seed.", drawing)


def task_of(section: ConfigDict) -> Text:
    return Text(Source(**{name: section[name] for name in SOURCE}), section.context)


def opened(task: Text) -> Text:
    return dataclasses.replace(task, source=task.source.opened())


def vocabulary_for(section: ConfigDict) -> int:
    """Accelerators multiply fastest at multiples of 128."""
    return -(-vocabulary_of(name) // 128) * 128 if (name := section.tokenizer) else BYTES


def held_out_bits(trained: Trained, windows: int) -> dict[str, float]:
    task = cast(Text, trained.cell.task).held_out("test")
    batches = list(sequence.on_fixed_examples(trained).observe(_scores_and_targets, task, windows))
    measured = evaluation.mean_of(scores for scores, _ in batches)
    if task.source.tokenizer:
        targets = evaluation.joined(targets for _, targets in batches)
        size = sum(len(task.source.decode(row).encode()) for row in targets)
        measured["bits_per_byte"] = measured["bits_per_token"] * targets.size / size
    return measured


def _scores_and_targets(model: evaluation.Bound, task: Text, batch: Any) -> tuple:
    return evaluation.scores(model, task, batch), batch.tokens[:, 1:]


STUDY = TextStudy()
