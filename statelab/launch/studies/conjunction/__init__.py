"""Study `conjunction`: track an address through swaps, then recall what was bound to it."""

import types
from collections.abc import Iterator

import numpy as np
from ml_collections import ConfigDict

from ssm_hybrid.mixers import Attention, Delta, Mixer
from ssm_hybrid.model import Backbone
from statelab.launch.analysis.claims import select
from statelab.launch.analysis.plots import bands_by_arm, canvas, seed_bars
from statelab.launch.analysis.results import Figure, Results
from statelab.launch.errors import require_known
from statelab.launch.settings import Setting
from statelab.launch.studies import sequence
from statelab.launch.studies.conjunction import claims, instruments
from statelab.launch.studies.conjunction.curricula import CURRICULA
from statelab.launch.studies.sequence.judging import PASS_MARK
from statelab.launch.study import Cell, Row, Trained
from statelab.tasks.conjunction import Conjunction
from statelab.tasks.permutations import ORDER

DISSECTED = "hybrid"
AXES = {"N": "bindings, N", "T": "swaps, T"}
# Cheaper, and enough for `hybrid`. A pure state then never learns to recall.
TRACKING_FIRST = {
    "model.width": 48,
    "model.head_size": 16,
    "model.beta_gain": 1.0,
    "train.optimizer": "muon",
    "train.steps": 4400,
    "train.weight_decay": 0.1,
    "train.decay": 0.25,
    "train.decay_power": 1.0,
    "eval.loads": claims.LOADS,
    "eval.far": (),
}


ARM_MEANINGS = {
    "hybrid": "two delta-rule layers and then attention",
    "hybrid_b1": "the same with β below 1, so that it cannot reflect",
    "hybrid_window": "the same as hybrid, but attention sees only a recent window",
    "state": "three delta-rule layers",
    "attention8": "a transformer of eight layers",
}
SETTINGS = (
    sequence.SETTINGS
    | sequence.DELTA
    | sequence.ATTENTION
    | {"train.smoothing": sequence.SMOOTHING}
    | {
        "task.T": Setting("Swaps in a training stream", 1, sequence.MOST_TOKENS),
        "task.least_T": Setting(
            "If not 0, the swaps number from this to task.T", 0, sequence.MOST_TOKENS
        ),
        "task.loads": Setting("Numbers of bindings in training", 1, ORDER),
        "task.padded_to": Setting(
            "If not 0, the length to which streams are padded", 0, sequence.MOST_TOKENS
        ),
        "model.beta_gain": Setting("Scales β's logit, so that it can get nearer 2"),
        "model.window": Setting("Tokens that windowed attention sees", 1, sequence.MOST_TOKENS),
        "train.answer_weight": Setting(
            "Of the final answer's loss, against that of the answers on the way"
        ),
        "train.next_token": Setting("Whether to add a next-token loss"),
        "train.first": Setting(
            "What the curriculum teaches first: tracking or recall",
            needs=("train.curriculum=true", lambda c: c.train.curriculum),
        ),
        "eval.sequences": Setting(
            "Streams on which a seed is measured, in each cell", 1, sequence.MOST_EXAMPLES
        ),
        "eval.lengths": Setting("The cells' numbers of swaps", 1, sequence.MOST_TOKENS),
        "eval.loads": Setting("The cells' numbers of bindings", 1, ORDER),
        "eval.lesioned": Setting(
            "Cells (T, N) in which hybrid is measured without each kind of layer",
            1,
            sequence.MOST_TOKENS,
        ),
        "eval.far": Setting(
            "Further cells (T, N) for hybrid alone", 1, sequence.MOST_TOKENS, may_be_empty=True
        ),
        "eval.probe_sequences": Setting("Streams for the linear probes", 1, sequence.MOST_EXAMPLES),
    }
)


class ConjunctionStudy(sequence.SequenceStudy):
    name = "conjunction"
    title = "The conjunction of tracking and recall"
    question = (
        "A stream binds N permutations to values, and then gives T swaps. The answer is the value"
        " bound to the swaps' product, so a model must both track and recall. A cell is a pair "
        "(T, N), and to pass one is to reach 0.9 on two seeds in three."
    )
    arm_meanings = ARM_MEANINGS
    settings_help = SETTINGS
    claims = claims.CLAIMS
    variant = ("train.first", "tracking", TRACKING_FIRST)
    also_published = types.MappingProxyType({"train.steps": [240_000], "train.warmup": [7200]})

    def config(self, preset: str) -> ConfigDict:
        config = ConfigDict(
            {
                "task": {"T": 40, "least_T": 3, "loads": (4, 8, 16, 32, 64), "padded_to": 512},
                "model": {"width": 128, "heads": 2, "head_size": 32, "beta_gain": 1.0}
                | {"attention_heads": 4, "rotary": True, "window": 32},
                "train": sequence.hybrid_training(120_000, lr=7e-4)
                | {"answer_weight": 4.0, "smoothing": 0.0, "next_token": True}
                | {"first": "tracking"},
                "eval": {"sequences": 1024, "lengths": claims.LENGTHS, "loads": claims.LOADS}
                | {"lesioned": (claims.LONG, claims.LOADED), "probe_sequences": 10_240}
                | {"far": ()},
            }
        )
        config.model.update(sequence.COMPUTING)
        if preset != "paper":
            config.task.update(least_T=0, loads=(64,), padded_to=0)
            config.model.update(width=64, attention_heads=2, rotary=False)
            config.train.update(sequence.quick_training(preset, batch=32, steps=7000, lr=6e-3))
            config.train.update(answer_weight=0.1, smoothing=0.2, next_token=False)
        if preset == "cpu":
            # A β nearer 2, and a long tail of small rates, stop the tracking's drift.
            config.model.beta_gain = 4.0
            config.train.update(first="recall", optimizer="soap", weight_decay=0.04)
            config.train.update(decay=0.54, decay_power=3.0)
            config.eval.update(loads=(*claims.LOADS, 120), far=(claims.FAR,))
        if preset == "smoke":
            config.drop_repeated_layers = True
            config.task.update(T=3, loads=(2,))
            config.train.update(weight_decay=0.1, decay=0.25)
            config.model.update(width=8, head_size=8, window=4)
            config.eval.update(sequences=2, lengths=(3,), loads=(2,))
            config.eval.update(lesioned=((3, 2),), far=((3, 2),), probe_sequences=8)
        return config

    def layers(self, model: ConfigDict) -> dict[str, list[Mixer]]:
        delta = Delta(model.heads, model.head_size, model.head_size, beta_gain=model.beta_gain)
        index = Attention(model.attention_heads, rotary=model.rotary)
        return {
            "hybrid": [delta, delta, index],
            "hybrid_b1": [*[delta.clone(beta_max=1.0)] * 2, index],
            "hybrid_window": [delta, delta, index.clone(window=model.window)],
            "state": [delta] * 3,
            # With no convolution before them, these know the order of tokens by rotation alone.
            "attention8": [index.clone(rotary=True)] * 8,
        }

    def cells(self, config: ConfigDict) -> list[Cell]:
        _check(config)
        train = config.train
        loss = {name: train[name] for name in ("next_token", "answer_weight", "smoothing")}
        task = Conjunction(**config.task, **loss)
        longest = Conjunction(max(config.eval.lengths), (max(config.eval.loads),))
        dissections = [Conjunction(T, (N,)) for T, N in (*config.eval.lesioned, *config.eval.far)]
        return [
            Cell(
                arm,
                Backbone(
                    task.vocabulary, config.model.width, mixers, **sequence.computing(config.model)
                ),
                task,
                sequence.recipe_of(train),
                curriculum=CURRICULA[train.first](task) if train.curriculum else (),
                measured_on=[longest, *(dissections if arm == DISSECTED else ())],
            )
            for arm, mixers in self.arms(config).items()
        ]

    def measure(self, trained: Trained) -> Iterator[Row]:
        yield from instruments.grid(trained)
        if trained.cell.arm == DISSECTED:
            yield from instruments.far(trained)
            yield from instruments.lesions(trained)
            yield from instruments.probes(trained)

    def figures(self, results: Results) -> Iterator[Figure]:
        rows = select(results.rows, metric="accuracy")
        drawing, panels = canvas(2, width=10.5)
        for axes, along, fixed in zip(panels, "NT", "TN", strict=True):
            hardest = rows[fixed].max()
            bands_by_arm(axes, rows[rows[fixed] == hardest], "accuracy", along, xlabel=AXES[along])
            axes.axhline(PASS_MARK, color="grey", lw=0.8, ls=":")
            axes.set(title=f"{AXES[fixed]} = {hardest}")
        drawing.legend(*panels[0].get_legend_handles_labels(), loc="outside right upper")
        yield Figure("witness", "Accuracy: the mean, in a band that spans the seeds.", drawing)

        if len(dissected := select(results.rows, arm=DISSECTED)):
            drawing, (lesions, probes) = canvas(2, width=10.5)
            T, N = select(dissected, metric="accuracy_without_state")[["T", "N"]].iloc[0]
            names = {"whole": "accuracy"} | {
                f"no {c}": f"accuracy_without_{c}" for c in claims.CHANNELS
            }
            seed_bars(
                lesions,
                {name: select(dissected, metric=m, T=T, N=N)["value"] for name, m in names.items()},
                DISSECTED,
            )
            lesions.set(ylabel=f"accuracy at T={T}, N={N}")
            probed = dissected.groupby(["metric", "channel"])["value"]
            seed_bars(
                probes,
                {f"{m.removeprefix('probe_')}\nfrom {c}": values for (m, c), values in probed},
                DISSECTED,
            )
            probes.set(ylabel="probe accuracy")
            yield Figure(
                "channels", "The hybrid's lesions and linear probes; a dot for each seed.", drawing
            )


def _check(config: ConfigDict) -> None:
    """Refuse now what would otherwise fail, or mislead, after training."""
    task = config.task
    require_known("train.first", config.train.first, CURRICULA)
    if not task.padded_to and (len(set(task.loads)) > 1 or task.least_T not in (0, task.T)):
        raise ValueError("several task.loads or lengths need PAD tokens; set task.padded_to")
    for key in ("eval.lesioned", "eval.far"):
        cells = config[key]
        if not all(np.shape(c) == (2,) and {*map(type, c)} == {int} for c in cells):
            raise ValueError(f"{key} must list pairs (T, N), not {cells}")


STUDY = ConjunctionStudy()
