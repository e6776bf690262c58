"""Study `recall`: how far two 64×64 states carry 32 bindings, and what cache would match them."""

import dataclasses
import types
from collections.abc import Iterator, Sequence

from ml_collections import ConfigDict

from ssm_hybrid.mixers import Attention, FastVector, FastWeight, Memory, Mixer
from ssm_hybrid.recaller import Recaller
from statelab.launch.analysis.claims import select, split
from statelab.launch.analysis.plots import canvas, colours
from statelab.launch.analysis.results import Figure, Results
from statelab.launch.recipe import Recipe
from statelab.launch.studies import sequence
from statelab.launch.studies.recall import claims, instruments
from statelab.launch.studies.sequence.drawing import band, bands_by_arm
from statelab.launch.study import Cell, Row, Trained
from statelab.tasks.recall import FILLERS, MOST_HOPS, Recall

FEW, FEW_SHARE = 4, 0.5  # the curriculum's clauses, and its share of the steps


class RecallStudy(sequence.SequenceStudy):
    name = "recall"
    title = "Constant-memory recall"
    data_keys = ("eval.text",)
    claims = claims.CLAIMS
    also_published = types.MappingProxyType({"task.hops": [2]})

    def config(self, preset: str) -> ConfigDict:
        recipe = Recipe(batch=32, steps=20_000, lr=3e-4, warmup=100, weight_decay=0.01)
        config = ConfigDict(
            {
                "task": {"K": 32, "hops": 1, "vocabulary": 50_259},
                "model": {
                    "width": 256,
                    "state_size": 64,
                    "mlp_ratio": 4,
                    "embedding_sd": 0.02,
                    "anchor": 0.58,
                }
                | {"attention_heads": 4, "rotary": True, "attention_convolution": False},
                "train": vars(recipe)
                | {"schedule": "cosine", "curriculum": False, "queries": 8, "auxiliary": True},
                "eval": {"episodes": 128, "queries": 32, "fillers": ("buffer",), "text": ""}
                | {"lengths": claims.HORIZONS, "capped_lengths": claims.HORIZONS, "least_top_M": 32}
                | {"far_lengths": (), "far_episodes": 32},
            }
        )
        if preset != "paper":
            config.task.vocabulary = Recall.vocabulary
            config.model.update(width=64, mlp_ratio=2, embedding_sd=0.2, anchor=0.0)
            config.model.update(attention_heads=2, rotary=False, attention_convolution=True)
            config.train.update(sequence.quick_training(preset, batch=8, steps=1200, lr=1e-2))
            config.train.update(queries=16, auxiliary=False)
            config.eval.update(fillers=FILLERS, capped_lengths=(claims.DECISION,))
            config.eval.far_lengths = (4096, 16_384, 65_536)
        if preset == "smoke":
            config.shallow = True
            config.model.update(width=4, state_size=12)
            config.task.K, config.train.queries = 2, 2
            config.eval.update(episodes=2, queries=2, lengths=(20,), capped_lengths=(20,))
            config.eval.update(least_top_M=1, far_lengths=())
        return config

    def layers(self, model: ConfigDict) -> dict[str, list[Mixer]]:
        index = Attention(
            model.attention_heads, rotary=model.rotary, convolution=model.attention_convolution
        )
        return {
            "deltanet": [FastWeight(model.state_size, model.anchor)] * 2,
            "vector": [FastVector(model.state_size)] * 2,
            "transformer": [index] * 2,
            "memory": [Memory(1, model.state_size, model.state_size)] * 2,
        }

    def cells(self, config: ConfigDict) -> list[Cell]:
        _check(config)
        model, train = config.model, config.train
        task = Recall(
            config.task.K, train.queries, auxiliary=train.auxiliary, most_hops=config.task.hops
        )
        few = dataclasses.replace(task, K=min(FEW, task.K), queries=min(FEW, task.queries))
        style = {"norm": "rms", "tied": True, "embedding_sd": model.embedding_sd}
        return [
            Cell(
                arm,
                Recaller(config.task.vocabulary, model.width, mixers, model.mlp_ratio, **style),
                task,
                sequence.recipe_of(train),
                conditions={"hops": config.task.hops},
                curriculum=[(FEW_SHARE, few)] if train.curriculum else (),
                optional=arm == "memory",
                measured_on=[task.filled(_longest(config, mixers), "buffer", task.text)],
            )
            for arm, mixers in self.arms(config).items()
        ]

    def with_data(self, cells: Sequence[Cell], config: ConfigDict) -> Sequence[Cell]:
        instruments.filler_text(config.eval.text)
        return cells

    def measure(self, trained: Trained) -> Iterator[Row]:
        return instruments.measure(trained)

    def figures(self, results: Results) -> Iterator[Figure]:
        rows, colour = results.rows, colours(results.rows["arm"])
        if parts := list(split(select(rows, metric="accuracy"), ["filler"])):
            drawing, panels = canvas(len(parts), width=2 + 3.2 * len(parts))
            for axes, (where, part) in zip(panels, parts, strict=True):
                bands_by_arm(axes, part, "accuracy", "length", colour)
                axes.set(title=f"filler: {where['filler']}", ylim=(0, 1.03))
            drawing.legend(*panels[0].get_legend_handles_labels(), loc="outside right upper")
            yield Figure("horizon", "Accuracy against the length of the context.", drawing)
        if len(capped := select(rows, metric="capped_accuracy", length=claims.DECISION)):
            drawing, (axes,) = canvas()
            for where, part in split(capped, ["filler"]):
                band(axes, part, "cap_tokens", label=where["filler"])
            kib = (capped["cap_bytes"] / capped["cap_tokens"]).max() / 1024
            above = axes.secondary_xaxis("top", functions=(lambda n: n * kib, lambda b: b / kib))
            above.xaxis.set_major_formatter("{x:g}")
            above.set_xlabel("KiB")
            axes.set(xlabel="tokens in the cache", ylabel="accuracy")
            drawing.legend(loc="outside right upper")
            yield Figure("walk", f"The capped transformer at length {claims.DECISION}.", drawing)
        if len(select(rows, metric="hop_accuracy")):
            drawing, (axes,) = canvas()
            bands_by_arm(axes, rows, "hop_accuracy", "h", colour)
            drawing.legend(loc="outside right upper")
            yield Figure("hops", "Accuracy against the number of hops, with no filler.", drawing)


def _longest(config: ConfigDict, mixers: Sequence[Mixer]) -> int:
    asked = config.eval
    more = asked.capped_lengths if isinstance(mixers[0], Attention) else asked.far_lengths
    return max((*asked.lengths, *more))


def _check(config: ConfigDict) -> None:
    """Refuse now what would otherwise fail after training."""
    asked = config.eval
    optional = [f"eval.{name}" for name in ("far_lengths", "capped_lengths") if asked[name]]
    sequence.require_counts(
        config, ["eval.episodes", "eval.far_episodes", "eval.queries", "eval.lengths", *optional]
    )
    if not 1 <= config.task.hops < MOST_HOPS:
        raise ValueError(
            f"task.hops must lie between 1 and {MOST_HOPS - 1}, not {config.task.hops}"
        )
    if config.task.vocabulary < Recall.vocabulary:
        raise ValueError(f"task.vocabulary must be at least {Recall.vocabulary}")
    shortest = min(*asked.lengths, *asked.far_lengths, *asked.capped_lengths, 2**31)
    for filler in asked.fillers or ["none at all"]:
        Recall(config.task.K).filled(shortest, filler, text=None)


STUDY = RecallStudy()
