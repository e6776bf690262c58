"""The compared write rules, and the one search that tunes them all."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy import stats

from ssm_hybrid.memory import Delta, Gated, MatrixMemory, Rule, Titans, Yaad
from ssm_hybrid.memory.rules import State, Write
from statelab.launch.studies.gating import FIRST_TUNING_SEED, tuning_keys
from statelab.launch.studies.gating.controls import Scripted, SizeGated
from statelab.launch.studies.gating.noise.stream import Episode, Stream

Setting = dict[str, Any]
# Each coefficient is searched uniformly in its logarithm.
RANGES = {
    "step": (0.03, 1.5),
    "forget": (1e-4, 0.05),
    "momentum": (0.02, 0.95),
    "delta": (0.01, 3.0),
    "threshold": (0.01, 2.0),
}


class Arm(NamedTuple):
    tuned: tuple[str, ...]
    rule: Callable[[Setting, int], Rule]  # from a setting and the rank


def _delta(setting: Setting) -> Delta:
    return Delta(setting["step"], setting["forget"])


def _robust(setting: Setting, form: str) -> Yaad:
    return Yaad(setting["step"], setting["forget"], setting["delta"], form)


def _gate(robust: bool = False, **options: Any) -> Arm:
    def rule(setting: Setting, rank: int) -> Gated:
        inner = _robust(setting, "norm") if robust else _delta(setting)
        return Gated(inner, rank, setting["threshold"], spare=3, **options)

    return Arm(("step", "forget", "threshold", *["delta"] * robust), rule)


ARMS = {
    "delta": Arm(("step", "forget"), lambda s, _: _delta(s)),
    # Titans' gradient has a factor of 2, which would double the range that it is searched over.
    "titans": Arm(
        ("step", "forget", "momentum"),
        lambda s, _: Titans(s["step"] / 2, s["forget"], s["momentum"]),
    ),
    "yaad": Arm(("step", "forget", "delta"), lambda s, _: _robust(s, "switch")),
    "huber": Arm(("step", "forget", "delta"), lambda s, _: _robust(s, "norm")),
    "gate": _gate(),
    "gate-smooth": _gate(sharpness=4.0),
    "gate-adaptive": _gate(adaptive=True),
    "gate-huber": _gate(robust=True),
    "gate-reverse": _gate(reverse=True),
    "size-reverse": Arm(
        ("step", "forget", "threshold"),
        lambda s, _: SizeGated(_delta(s), s["threshold"], reverse=True),
    ),
    "never": Arm((), lambda s, _: Delta()),
}
# Each makes its gate's own decisions, with that gate's setting, in a random order.
SHUFFLED = {"random": "gate", "random-reverse": "gate-reverse"}


class Outcome(NamedTuple):
    """Leading axes are [amplitudes, episodes]."""

    scores: dict[str, Array]
    seen: Array  # the weights at each look
    writes: Write


@functools.partial(jax.jit, static_argnums=0)
def draw(stream: Stream, amplitudes: tuple[float, ...], keys: Array) -> Episode:
    """An episode for each key, the same at each amplitude: [amplitudes, keys, ...]."""
    return jax.vmap(jax.vmap(stream.sample, (0, None)), (None, 0))(keys, jnp.array(amplitudes))


@functools.partial(jax.jit, static_argnums=0)
def run(stream: Stream, rule: Rule, episodes: Episode, opens: Array | None = None) -> Outcome:
    """Given `opens`, those decisions stand in for a gate."""

    def stretch(state: State, part: tuple) -> tuple[State, Any]:
        keys, values, opens = part
        used = rule if opens is None else Scripted(rule, opens)
        state, _, writes = MatrixMemory(used).scan(state, keys, values)
        return state, (state["weights"], writes)

    def one(episode: Episode, opens: Array | None) -> Outcome:
        tokens = episode.keys, episode.values, opens
        parts = jax.tree.map(lambda x: x.reshape(stream.looks, -1, *x.shape[1:]), tokens)
        _, (seen, writes) = jax.lax.scan(stretch, MatrixMemory(rule).start(episode.first), parts)
        return Outcome(stream.recall(episode, seen), seen, jax.tree.map(jnp.ravel, writes))

    return jax.vmap(jax.vmap(one))(episodes, opens)


@functools.cache
def tune(
    arm: str, stream: Stream, amplitudes: tuple[float, ...], episodes: int, candidates: int
) -> Setting:
    """The best mean recall over all amplitudes, since a memory is not told which it will meet.

    Half the candidates cover the ranges, and half a box a third as wide around the best of those.
    """
    names, make = ARMS[arm]
    if not names:
        return {}
    drawn = draw(stream, amplitudes, tuning_keys(episodes))
    low, high = np.log([RANGES[name] for name in names]).T

    def setting(point: tuple[float, ...]) -> Setting:
        return dict(zip(names, np.exp(low + (high - low) * point).tolist(), strict=True))

    @functools.cache
    def score(point: tuple[float, ...]) -> float:
        rule = make(setting(point), stream.pairs)
        return float(run(stream, rule, drawn).scores["recall"].mean())

    points = stats.qmc.Halton(len(names), seed=FIRST_TUNING_SEED).random(candidates)
    coarse, fine = np.array_split(points, 2)
    best = max(map(tuple, coarse), key=score)
    nearby = np.clip(np.add(best, (fine - 0.5) / 3), 0, 1)
    return setting(max([best, *map(tuple, nearby)], key=score))
