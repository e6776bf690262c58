"""Study `floor`: recall one of N bindings from a state of fixed size, with or without an index."""

import dataclasses
import types
from collections.abc import Iterator

from ml_collections import ConfigDict

from ssm_hybrid.mixers import Attention, Delta, Mixer
from ssm_hybrid.model import Backbone
from statelab.launch.analysis.results import Figure, Results
from statelab.launch.errors import require_known
from statelab.launch.settings import Setting
from statelab.launch.studies import sequence
from statelab.launch.studies.floor import claims, figures, instruments
from statelab.launch.study import Cell, Row, Trained
from statelab.tasks.bindings import Bindings

OVERLAPS = {"high": 1.0, "low": 0.0, "mixed": 0.5}
LAYOUTS = {"early": 0.0, "late": 1.0, "mixed": 0.5}
ALIGNED = ("hybrid", "hybrid_b1")
EARLY = 400 / 12_000  # the share of the steps at which a checkpoint counts as undertrained
# The share of the steps at which each stage ends, and its length, loads and queries.
CURRICULUM = [(0.525, 24, (2, 4, 6), 6), (0.685, 104, (4, 8, 16, 32), 16)]


ARM_MEANINGS = {
    "state64": "two delta-rule layers, with 64 numbers of state",
    "state256": "the same with 256",
    "state1024": "the same with 1,024",
    "hybrid": "a delta-rule layer and then attention",
    "hybrid_b1": "the same with β below 1",
    "hybrid_window": "the same, but attention sees only a recent window",
    "window": "two layers of windowed attention",
    "attention": "two layers of full attention",
    "hybrid_wide": "hybrid at twice the width, so that it holds as many bytes as attention",
}
SETTINGS = (
    sequence.SETTINGS
    | sequence.ATTENTION
    | {
        "task.length": Setting("Tokens in a stream", 1, sequence.MOST_TOKENS),
        "task.loads": Setting("Numbers of bindings, N", 1, sequence.MOST_TOKENS),
        "task.overlap": Setting("How like the keys the distractors are: high, low or mixed"),
        "task.layout": Setting("Where the bindings lie: early, late or mixed"),
        "task.block": Setting("How many bindings in a row share a value", 1, sequence.MOST_TOKENS),
        "task.collisions": Setting(
            "Further values bound to each key, which no model can tell apart", 0, 255
        ),
        "model.window": Setting("Tokens that windowed attention sees", 1, sequence.MOST_TOKENS),
        "model.recency": Setting("How strongly a first attention layer starts on recent tokens"),
        "train.queries": Setting("Questions at the end of a training stream", 1, 2**16),
        "train.next_token": Setting("Whether to add a next-token loss"),
        "eval.sequences": Setting(
            "Streams on which a seed is measured, at each load", 1, sequence.MOST_EXAMPLES
        ),
    }
)


class FloorStudy(sequence.SequenceStudy):
    name = "floor"
    title = "The information floor: recall from a state of fixed size"
    question = (
        "A stream binds N keys to values, goes on with look-alike distractors, and then asks for "
        "one value. A state of fixed size must err once N is large, and attention over the whole "
        "stream need not."
    )
    arm_meanings = ARM_MEANINGS
    settings_help = SETTINGS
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
                "task": {"length": 512, "loads": Bindings.loads, **claims.MAIN},
                "model": {"width": 128, "attention_heads": 4, "rotary": True, "window": 32}
                | {"recency": 0.0},
                "train": sequence.hybrid_training(12_000, lr=7e-4)
                | {"queries": 1, "next_token": True},
                "eval": {"sequences": 1024},
            }
        )
        config.model.update(sequence.COMPUTING)
        if preset != "paper":
            config.model.update(width=48, attention_heads=2, rotary=False, recency=5.0)
            config.train.update(sequence.quick_training(preset, batch=16, steps=4300, lr=5e-3))
            config.train.update(queries=32, next_token=False)
        if preset == "cpu":
            config.train.update(optimizer="soap", decay=0.28)
        if preset == "smoke":
            config.drop_repeated_layers = True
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
                    task.vocabulary,
                    config.model.width * (2 if arm == claims.WIDE else 1),
                    mixers,
                    **sequence.computing(config.model),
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


def _task(config: ConfigDict) -> Bindings:
    asked = config.task
    require_known("overlap", asked.overlap, OVERLAPS)
    require_known("layout", asked.layout, LAYOUTS)
    if any(number % 2 for number in (asked.length, *asked.loads)):
        raise ValueError("task.length and task.loads must be even, so that no stream needs a PAD")
    Bindings(asked.length, (max(asked.loads),))  # only collisions may crowd a load out
    return Bindings(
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
    return tuple(sorted({N for N in loads if Bindings.capacity(length, max(collisions, 0)) >= N}))


def _curriculum(task: Bindings) -> list[tuple[float, Bindings]]:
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
