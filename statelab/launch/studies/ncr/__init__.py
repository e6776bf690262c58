"""Study `ncr`: train at depths 1 to 3, seal a prediction, then read far deeper."""

import functools
import types
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from ml_collections import ConfigDict

from ncr.arms import CMLP, FWM, NCR, TRAINED_DEPTHS, Arm, DeltaNCR, LoopedVec
from ncr.encoder import EncoderConfig
from ssm_hybrid.access import Access, Layer, Size
from statelab.launch import recipe
from statelab.launch.analysis.results import Figure, Results
from statelab.launch.recipe import Recipe
from statelab.launch.settings import Setting
from statelab.launch.studies.ncr import claims, figures, instruments
from statelab.launch.studies.ncr.depths import MAX_DEPTH
from statelab.launch.study import Cell, Row, Study, Trained
from statelab.tasks.cycle import KCycle

ARMS = {"ncr": NCR, "fwm": FWM, "loopedvec": LoopedVec, "cmlp": CMLP}
ARMS[claims.WITH_PRIOR] = DeltaNCR
MAX_DIMENSIONS = 1024
RATE = 2.5e-2  # at the published width


ARM_MEANINGS = {
    "ncr": "writes the links as one matrix, and raises it to the power h by repeated squaring",
    "fwm": "writes a matrix too, but applies it h times, with a LayerNorm after each",
    "loopedvec": "keeps one vector for each query, and passes it through an MLP h times",
    "cmlp": "an MLP that is told h; a weak control, which no claim uses",
    "delta_prior": "as ncr, but its matrix is written by the delta rule",
}
SETTINGS = recipe.SETTINGS | {
    "task.K": Setting("Entities in the cycle", 1, MAX_DIMENSIONS),
    "task.d": Setting("Dimensions of an entity", 1, MAX_DIMENSIONS),
    "task.correlation": Setting("The cosine between any two entities"),
    "model.width": Setting("Channels of the encoder that reads the links", 1, 2**16),
    "model.layers": Setting("Transformer layers of the encoder", 1, 256),
    "model.heads": Setting("Attention heads in each layer of the encoder", 1, 1024),
    "model.input_gain": Setting("Scales the encoder's inputs"),
    "model.row_query_sd": Setting(
        "The starting spread of the queries that read out the matrix's rows"
    ),
    "model.torch_init": Setting("Whether to use PyTorch's initialisers, and not Flax's"),
    "model.silent_layers": Setting("Whether each layer starts by adding nothing"),
    "model.readout_gain": Setting("Scales the first weights of the read-out"),
    "model.mirrored_heads": Setting(
        "Whether the read-out's heads start in opposite pairs",
        needs=("two heads or more", lambda c: c.model.heads > 1),
    ),
    "train.exhaustive": Setting("Whether to score every entity at every training depth"),
    "train.first_hop_share": Setting("The share of the steps spent on h=1 alone", 0.0, 1.0),
    "eval.episodes": Setting("Cycles on which a seed is measured", 1, 10**6),
    "eval.extra_depths": Setting("More depths to read at", 1, MAX_DEPTH, may_be_empty=True),
}


class NCRStudy(Study):
    name = "ncr"
    title = "Native composition reads (NCR): following a link h times in O(log h) steps"
    question = (
        "A model is shown K random entities, each linked to the next in one cycle, and is asked "
        "where h links lead from one of them. It trains on h = 1, 2 and 3, and is then read at "
        "depths up to 128 times K. A read is recovered if its cosine with the answer is above "
        "0.9, and a seed holds at a depth where 90% of its reads are."
    )
    arm_meanings = ARM_MEANINGS
    settings_help = SETTINGS
    claims = claims.CLAIMS
    also_published = types.MappingProxyType({"task.K": [12]})

    def config(self, preset: str) -> ConfigDict:
        config = ConfigDict(
            {
                "task": {"K": 8, "d": 16, "correlation": 0.0},
                "model": vars(EncoderConfig()),
                "train": {
                    **vars(Recipe(optimizer="adam", batch=256, steps=80_000, lr=3e-4)),
                    "exhaustive": False,
                    "first_hop_share": 0.0,
                },
                "eval": {"episodes": 2048, "extra_depths": ()},
            }
        )
        if preset != "paper":
            config.model.update(input_gain=4.0, row_query_sd=1.0, torch_init=False)
            config.model.update(silent_layers=True, readout_gain=4.0)
            config.train.update(optimizer="soap", batch=32, steps=1500, lr=RATE, warmup=200)
            config.train.update(decay=1.0, decay_power=3.0, weight_decay=0.27, b2=0.98)
            config.train.update(exhaustive=True, first_hop_share=0.25)
        if preset == "smoke":
            config.model.update(width=16, layers=1, heads=2)
            config.train.update(batch=8, steps=20, warmup=2)
            config.eval.episodes = 16
        return config

    def derived(self, preset: str) -> dict[str, Callable[[ConfigDict], Any]]:
        """Beyond K=16 the space grows with the cycle, and each head is as wide as the space."""
        space = {"task.d": lambda c: max(16, c.task.K)}
        if preset != "cpu":
            return space
        return space | {
            "model.width": lambda c: 3 * c.task.d if c.task.d > 16 else 64,
            "model.heads": lambda c: 3 if c.task.d > 16 and c.model.width % 3 == 0 else 4,
            "model.layers": lambda c: 1 if c.task.d > 16 else 3,
            "model.mirrored_heads": lambda c: c.task.K > 12,
            "model.input_gain": lambda c: abs(c.task.d) ** 0.5,
            "train.lr": lambda c: RATE * (64 / max(64, c.model.width)),
            # A large cycle's gradient is mostly noise at first, so the rate rises slowly.
            "train.warmup": lambda c: max(200, 25 * c.task.K // 2),
            "train.first_hop_share": lambda c: 0.4 if c.task.K > 16 else 0.25,
            # At K=12, the other registered size, `fwm` needs longer to be a real baseline.
            "train.steps": lambda c: 2500 if c.task.K > 16 else 3000 if c.task.K == 12 else 1500,
            "train.batch": lambda c: 16 if c.task.K > 16 else 32,
        }

    def cells(self, config: ConfigDict) -> list[Cell]:
        K, d, train = config.task.K, config.task.d, config.train.to_dict()
        exhaustive, correlation = train.pop("exhaustive"), config.task.correlation
        task = KCycle(K, d, TRAINED_DEPTHS, exhaustive, correlation=correlation)
        first_hop_share = train.pop("first_hop_share")
        if K < 7:
            raise ValueError(
                f"K={K} is below 7, so the ladder's depths mK-3 meet a trained residue"
            )
        return [
            Cell(
                arm=name,
                model=arm(d, EncoderConfig(**config.model)),
                task=task,
                recipe=Recipe(**train),
                seeds=range(claims.SEEDS if name in claims.OF_RECORD else 3),
                conditions={"K": K},
                curriculum=[(first_hop_share, task.replace(loss_depth=1.0))],  # type: ignore[attr-defined]
                optional=name == claims.WITH_PRIOR,
            )
            for name, arm in ARMS.items()
        ]

    def with_data(self, cells: Sequence[Cell], config: ConfigDict) -> Sequence[Cell]:
        for cell in cells:
            if not all(hasattr(cell.model, method) for method in ("write", "read")):
                raise ValueError(f"to be measured, arm {cell.arm!r} must subclass ncr.arms.Arm")
        return cells

    def predict(self, trained: Trained) -> dict:
        return instruments.calibrate(trained)

    def measure(self, trained: Trained) -> Iterable[Row]:
        return instruments.evaluate(trained)

    def figures(self, results: Results) -> Iterable[Figure]:
        return figures.draw(results)

    def access(self, cell: Cell) -> Access | None:
        """The read sees only what `write` returns; a token is one pair."""
        if not isinstance(arm := cell.model, Arm):
            return super().access(cell)
        pair = jax.ShapeDtypeStruct((1, 1, arm.d), jnp.float32)
        write = functools.partial(arm.init_with_output, method="write")
        # No query is asked yet. An arm that then writes nothing needs the pairs themselves later.
        unasked = jax.ShapeDtypeStruct((1, 0, arm.d), jnp.float32)
        key = jax.eval_shape(jax.random.key, 0)
        state, _ = jax.eval_shape(write, key, pair, pair, unasked)
        kept = Layer({"operator": Size(state.size, state.dtype.itemsize)})
        pairs = Layer(token_bytes=2 * pair.size * pair.dtype.itemsize)
        return Access(type(arm).__name__, [kept if state.size else pairs])


STUDY = NCRStudy()
