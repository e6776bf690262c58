"""A backbone that reads a context once, and answers several queries about it independently."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from ssm_hybrid.layers import dense, token_codes, unit
from ssm_hybrid.model import Backbone, States

CODE_SIZE = 64


class Recaller(Backbone):
    """Its readout, which only an auxiliary loss uses, gets parameters only if that loss does."""

    def setup(self) -> None:
        super().setup()
        self.first = dense(self.width, self.width)
        self.second = dense(self.width, CODE_SIZE)

    def answer(
        self, queries: Array, states: States, answers: Array | None = None
    ) -> tuple[Array, Array | None]:
        """For queries [B, Q, T], the logits after each, [B, Q, vocabulary].

        Every query starts from `states`, with no history in the convolutions. Given the `answers`,
        it returns also the cosine between each one's code and what the readout makes of the memory.
        """
        batch, count, _ = queries.shape
        tokens = jax.lax.collapse(queries, 0, 2)
        states = tuple(
            {name: _for_each_query(name, x, count) for name, x in state.items()} for state in states
        )
        hidden, _ = self.hidden(tokens, states, keep=1, silenced=())
        logits = self.logits(hidden).reshape(batch, count, -1)
        if answers is None:
            return logits, None
        recalled = self._recalled(tokens, states) if hasattr(self.mixers[-1], "read") else hidden
        decoded = self.second(self.first(recalled.reshape(batch, count, -1)))
        return logits, jnp.sum(unit(decoded) * token_codes(answers, CODE_SIZE, 1), axis=-1)

    def _recalled(self, tokens: Array, states: States) -> Array:
        """The last layer's raw read, with a query made straight from the embeddings.

        A mixer offers this by sowing its "query", and having `read(state, query)`.
        """
        mixer: Any = self.mixers[-1].copy(parent=None)
        _, seen = mixer.apply(
            {"params": self.variables["params"][f"mixer{len(self.mixers) - 1}"]},
            self.embedding(tokens),
            **({"tokens": tokens} if mixer.needs_tokens else {}),
            mutable="intermediates",
        )
        return mixer.read(states[-1], seen["intermediates"]["query"][0][:, -1])


def _for_each_query(name: str, x: Array, count: int) -> Array:
    x = jnp.zeros_like(x) if name == "tail" else x
    return jnp.repeat(x, count, axis=0) if x.ndim else x
