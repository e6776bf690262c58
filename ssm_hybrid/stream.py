"""Feeds a backbone a stream of any length: prefill in blocks, decode, sample, save and restore."""

import collections
import functools
import hashlib
import os
import re
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from etils import epath
from flax import serialization
from jax import Array
from jax.typing import ArrayLike

from ssm_hybrid.access.arrays import sizes_of
from ssm_hybrid.model import Backbone, States
from statelab.data.files import write_file

MAX_TOKENS = 2**30  # positions are 32-bit, and a cache's room doubles
SMALL_BLOCK = 16


class Stream:
    """A model's place in `batch` sequences that advance together.

    Tokens go in as blocks of `block`, 16 or 1, so three compilations serve every length. A global
    attention cache doubles when it fills, which compiles again.
    """

    def __init__(self, model: Backbone, variables: Any, batch: int = 1, block: int = 1024) -> None:
        if min(batch, block) < 1:
            raise ValueError(f"batch and block must be at least 1, not {batch} and {block}")
        self.model, self.variables = model, jax.device_put(variables)
        self.batch, self.block, self.position, self.room = batch, block, 0, block
        # Each call donates the arrays, so no two may be the same one.
        self.states = jax.tree.map(jnp.copy, model.empty(batch, self.room))
        self.logits = jnp.zeros((batch, model.vocabulary))  # of the next token

    def feed(self, tokens: ArrayLike, every: bool = False) -> Array:
        """Take in [batch, T]. Returns the logits after the last token, or after `every` one."""
        tokens = np.asarray(tokens)
        if tokens.ndim != 2 or len(tokens) != self.batch or not tokens.size:
            raise ValueError(f"tokens must be [{self.batch}, 1 or more], not {list(tokens.shape)}")
        if (
            tokens.dtype.kind not in "iu"
            or tokens.min() < 0
            or tokens.max() >= self.model.vocabulary
        ):
            raise ValueError(f"tokens must be integers from 0 to {self.model.vocabulary - 1}")
        self.reserve(tokens.shape[1])
        outputs, done = [], 0
        for size in (self.block, min(self.block, SMALL_BLOCK), 1):
            while done + size <= tokens.shape[1]:
                piece = tokens[:, done : done + size].astype(np.int32)
                logits, self.logits, self.states = _feed(
                    self.model, every, self.variables, piece, self.states
                )
                outputs += [logits] if every else []
                done, self.position = done + size, self.position + size
        return jnp.concatenate(outputs, axis=1) if every else self.logits

    def sample(self, key: Array, count: int, temperature: float = 1.0) -> np.ndarray:
        """Draw and take in [batch, count] tokens; the likeliest, if `temperature` is 0.

        A draw depends on the key and the position, not on how the calls are cut.
        """
        if not self.position:
            raise ValueError("feed a token before sampling")
        if count < 1 or not temperature >= 0:
            raise ValueError(
                f"count must be positive and temperature not negative: {count}, {temperature}"
            )
        self.reserve(count)
        drawn = []
        for first in range(0, count, self.block):
            size = min(self.block, count - first)
            tokens, self.logits, self.states = _sample(
                self.model,
                self.block,
                self.variables,
                key,
                self.position,
                size,
                float(temperature),
                self.logits,
                self.states,
            )
            drawn.append(np.asarray(tokens)[:, :size])
            self.position += size
        return np.concatenate(drawn, axis=1)

    def bytes(self) -> dict[str, int]:
        """What the state's arrays hold now, by their names, summed over the layers."""
        return state_bytes(self.states)

    def save(self, path: str | os.PathLike) -> None:
        """Write the state whole or not at all. The parameters are not included."""
        saved = {"owner": self._owner, "position": self.position, "room": self.room}
        saved |= {"logits": self.logits, "states": self.states}
        write_file(epath.Path(path), serialization.to_bytes(saved))

    def restore(self, path: str | os.PathLike) -> None:
        """Go back to a state that was saved with the same model, parameters and batch size."""
        try:
            saved = serialization.msgpack_restore(Path(path).read_bytes())
            owner = saved["owner"]
        except (ValueError, TypeError, KeyError) as error:
            raise ValueError(f"{path} is not a saved stream, or is damaged") from error
        if owner != self._owner:
            raise ValueError(f"{path} was saved with another model, parameters or batch size")
        self.states = jax.device_put(serialization.from_state_dict(self.states, saved["states"]))
        self.position, self.room, self.logits = (
            saved["position"],
            saved["room"],
            jnp.asarray(saved["logits"]),
        )

    @functools.cached_property
    def _owner(self) -> str:
        # Left out, so that these do not tell a model from itself before it had them.
        described = re.sub(
            r" +(remat = \w+|dtype = 'float32')\n", "", repr((self.model, self.batch))
        )
        return hashlib.sha256(
            described.encode() + serialization.to_bytes(self.variables)
        ).hexdigest()

    def reserve(self, count: int) -> None:
        """Make room in any global cache for this many more tokens."""
        if (needed := self.position + count) > MAX_TOKENS:
            raise ValueError(f"a stream holds at most {MAX_TOKENS:,} tokens, not {needed:,}")
        if needed > self.room:
            self.room = 1 << (needed - 1).bit_length()
            wanted = jax.eval_shape(lambda: self.model.empty(self.batch, self.room))
            self.states = jax.tree.map(_widened, self.states, wanted)


def state_bytes(states: Any) -> dict[str, int]:
    """The bytes of the layers' states, or of their shapes from `jax.eval_shape`, by name."""
    sizes: collections.Counter[str] = collections.Counter()
    for state in states:
        sizes.update({name: size.bytes for name, size in sizes_of(state).items()})
    return dict(sizes)


def _widened(held: Array, wanted: jax.ShapeDtypeStruct) -> Array:
    extra = [(0, new - old) for old, new in zip(held.shape, wanted.shape, strict=True)]
    return held if held.shape == wanted.shape else jnp.pad(held, extra)


@functools.partial(jax.jit, static_argnums=(0, 1), donate_argnums=4)
def _feed(model: Backbone, every: bool, variables: Any, tokens: Array, states: States) -> Any:
    logits, after = model.apply(variables, tokens, states, keep=None if every else 1)
    return logits, logits[:, -1], after


@functools.partial(jax.jit, static_argnums=(0, 1), donate_argnums=8)
def _sample(
    model: Backbone,
    most: int,
    variables: Any,
    key: Array,
    position: int,
    count: int,
    temperature: float,
    logits: Array,
    states: States,
) -> Any:
    def step(done: Array, carry: Any) -> Any:
        tokens, logits, states = carry
        noise = jax.random.gumbel(jax.random.fold_in(key, position + done), logits.shape)
        token = jnp.argmax(logits + temperature * noise, axis=1)
        _, logits, after = _feed(model, False, variables, token[:, None], states)
        states = jax.tree.map(lambda new, old: new.astype(old.dtype), after, states)
        return tokens.at[:, done].set(token), logits, states

    return jax.lax.fori_loop(0, count, step, (jnp.zeros((len(logits), most), int), logits, states))
