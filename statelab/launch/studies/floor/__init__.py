"""Study `floor`: recall one of N bindings from a state of fixed size, with or without an index."""

import dataclasses
import types
from collections.abc import Iterator

from ml_collections import ConfigDict

from ssm_hybrid.mixers import Attention, Delta, Mixer
from ssm_hybrid.model import Backbone
from statelab.launch.analysis.results import Figure, Results
from statelab.launch.errors import require_known
from statelab.launch.studies import sequence
from statelab.launch.studies.floor import claims, figures, instruments
from statelab.launch.study import Cell, Row, Trained
from statelab.tasks.apple import Apple

OVERLAPS = {"high": 1.0, "low": 0.0, "mixed": 0.5}
LAYOUTS = {"early": 0.0, "late": 1.0, "mixed": 0.5}
ALIGNED = ("hybrid", "hybrid_b1")
EARLY = 400 / 12_000  # the share of the steps at which a checkpoint counts as undertrained
# The share of the steps at which each stage ends, and its length, loads and queries.
CURRICULUM = [(0.525, 24, (2, 4, 6), 6), (0.685, 104, (4, 8, 16, 32), 16)]


class FloorStudy(sequence.SequenceStudy):
    name = "floor"
    title = "The information floor"
    compared = tuple(claims.MAIN)
    claims = claims.CLAIMS
    also_published = types.MappingProxyType(
        {
            "task.overlap": list(OVERLAPS),
            "task.layout": ["mixed"],
            "task.block": [4, 16],
            "task.collisions": [1, 3, 7],
            "train.steps": [24_000],
            "train.warmup": [720],
        }
    )

    def config(self, preset: str) -> ConfigDict:
        config = ConfigDict(
            {
                "task": {"length": 512, "loads": Apple.loads, **claims.MAIN},
                "model": {"width": 128, "attention_heads": 4, "rotary": True, "window": 32}
                | {"recency": 0.0},
                "train": sequence.hybrid_training(12_000, lr=7e-4)
                | {"queries": 1, "next_token": True},
                "eval": {"sequences": 1024},
            }
        )
        if preset != "paper":
            config.model.update(width=48, attention_heads=2, rotary=False, recency=5.0)
            config.train.update(sequence.quick_training(preset, batch=16, steps=4300, lr=5e-3))
            config.train.update(queries=32, next_token=False)
        if preset == "cpu":
            config.train.update(optimizer="soap", decay=0.28)
        if preset == "smoke":
            config.shallow = True
            config.task.update(length=16, loads=(2, 4))
            config.model.update(width=8, window=4)
            config.train.queries, config.eval.sequences = 1, 2
        return config

    def layers(self, model: ConfigDict) -> dict[str, list[Mixer]]:
        index = Attention(model.attention_heads, rotary=model.rotary)
        window = Attention(model.attention_heads, model.window, rotary=model.rotary)

        def unconvolved(layer: Attention) -> list[Mixer]:
            """Only rotation tells these the order of tokens. A first layer that starts on recent
            ones does a convolution's job, and the second is then the same as the hybrid's."""
            first = layer.clone(rotary=True, recency=model.recency)
            return [first, layer if model.recency else first]

        return {
            "state64": [Delta(1, 8, 4)] * 2,
            "state256": [Delta(1, 16, 8)] * 2,
            "state1024": [Delta(1, 32, 16)] * 2,
            "hybrid": [Delta(1, 8, 8), index],
            "hybrid_b1": [Delta(1, 8, 8, beta_max=1.0), index],
            "hybrid_window": [Delta(1, 8, 8), window],
            "window": unconvolved(window),
            "attention": unconvolved(index),
            claims.WIDE: [Delta(1, 8, 8), index],
        }

    def cells(self, config: ConfigDict) -> list[Cell]:
        task, recipe = _task(config), sequence.recipe_of(config.train)
        return [
            Cell(
                arm,
                Backbone(
                    task.vocabulary, config.model.width * (2 if arm == claims.WIDE else 1), mixers
                ),
                task,
                recipe,
                conditions={name: config.task[name] for name in claims.MAIN},
                curriculum=_curriculum(task) if config.train.curriculum else (),
                snapshots=(0, round(EARLY * recipe.steps)) if arm in ALIGNED else (),
                optional=arm == claims.WIDE,
            )
            for arm, mixers in self.arms(config).items()
        ]

    def measure(self, trained: Trained) -> Iterator[Row]:
        yield from instruments.recall(trained)
        if trained.cell.snapshots:
            yield from instruments.alignment(trained)

    def figures(self, results: Results) -> Iterator[Figure]:
        return figures.draw(results.rows)


def _task(config: ConfigDict) -> Apple:
    asked = config.task
    sequence.require_counts(config, ["task.loads", "task.block", "eval.sequences"])
    require_known("overlap", asked.overlap, OVERLAPS)
    require_known("layout", asked.layout, LAYOUTS)
    if any(number % 2 for number in (asked.length, *asked.loads)):
        raise ValueError("task.length and task.loads must be even, so that no stream needs a PAD")
    Apple(asked.length, (max(asked.loads),))  # only collisions may crowd a load out
    return Apple(
        asked.length,
        _fitting(asked.loads, asked.length, asked.collisions) or asked.loads,
        config.train.queries,
        asked.collisions,
        config.train.next_token,
        high_overlap=OVERLAPS[asked.overlap],
        late=LAYOUTS[asked.layout],
        block=asked.block,
    )


def _fitting(loads: tuple[int, ...], length: int, collisions: int) -> tuple[int, ...]:
    return tuple(sorted({N for N in loads if Apple.capacity(length, max(collisions, 0)) >= N}))


def _curriculum(task: Apple) -> list[tuple[float, Apple]]:
    """Shorter streams first, without collisions, which would hide how to match a key."""
    stages = []
    for end, length, loads, queries in CURRICULUM:
        length, queries = min(length, task.length), min(queries, task.queries)
        loads = _fitting(loads, length, 0) or task.loads
        short = dataclasses.replace(task, length=length, loads=loads, collisions=0, queries=queries)
        stages.append((end, short))
    # Only crowded streams teach the keys that share a cluster apart.
    crowded = [(0.895, stages[-1][1]), (0.958, task)]
    return stages + [(end, dataclasses.replace(t, least=max(t.loads) // 2)) for end, t in crowded]


STUDY = FloorStudy()
