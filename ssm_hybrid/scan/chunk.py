"""One chunk as matrix products, forward and backward. `terms.py` has the equations.

A CPU calls `forward` and `backward` a chunk at a time. An accelerator calls their parts: only
`advance` and `retreat` need the chunks in order.
"""

import dataclasses
from typing import Any

import jax

from ssm_hybrid.scan.adjoint import vjp_of_inexact
from ssm_hybrid.scan.algebra import Algebra, row_sums
from ssm_hybrid.scan.heads import for_each_head, split_heads
from ssm_hybrid.scan.terms import Terms, terms_of
from ssm_hybrid.scan.tiles import Tokens

Pair = tuple[jax.Array, jax.Array]


@dataclasses.dataclass(frozen=True)
class ChunkStep:
    """Takes a state [B, H, K, V] through one chunk of tokens: a `tiles.Step`.

    A state of shape [B, H, 0, V] stands for one that starts at zero and is not wanted afterwards.
    Every product with it is then empty, and costs nothing.
    """

    scale: float
    algebra: Algebra
    output_dtype: Any

    def forward(self, state: jax.Array, tokens: Tokens) -> tuple[jax.Array, jax.Array, Any]:
        t = self.terms(state, tokens)
        inverse = self.inverse(t)
        after, errors = self.advance(state, t, inverse)
        outputs = self.read(state, t, errors)
        if outputs.shape[1] == 1:
            # Reading last, when decoding, lets XLA update the state in place.
            q = for_each_head(self.scale * split_heads(tokens).q, state.shape[1])
            outputs = self._by_token(self.algebra.dot(q, after))
        return after, outputs, None if inverse is None else (inverse.mT, errors)

    def backward(
        self, state: jax.Array, tokens: Tokens, memo: Any, d_state: jax.Array, d_outputs: jax.Array
    ) -> tuple[jax.Array, Tokens]:
        t, pullback = vjp_of_inexact(lambda x: self.terms(state, x), tokens)
        inverse_transposed, errors = memo or (None, t.values)
        d_outputs = self.by_head(d_outputs, t)
        d_start, d_values = self.retreat(d_state, t, self.unread(t, d_outputs), inverse_transposed)
        return d_start, pullback(self.gradients(state, t, errors, d_state, d_values, d_outputs))

    def terms(self, state: jax.Array, tokens: Tokens) -> Terms:
        t = terms_of(split_heads(tokens), self.scale, self.algebra)
        if state.size:
            return t
        keys = {"queries": t.queries, "write_keys": t.write_keys, "read_keys": t.read_keys}
        empty = jax.tree.map(lambda x: x[..., :0], keys)
        return t._replace(**empty, total_decay=None, direct_state=None)

    def inverse(self, t: Terms) -> jax.Array | None:
        if t.key_scores is None:
            return None
        return self.algebra.invert(t.key_scores)

    def advance(self, state: jax.Array, t: Terms, inverse: jax.Array | None) -> Pair:
        """The state after the chunk, and e."""
        errors = t.values
        if t.read_keys is not None:
            unexplained = t.values - self.algebra.dot(t.read_keys, state)
            errors = self.algebra.stored(self._solve(inverse, unexplained))
        after = _decayed(state, t.total_decay) + self.algebra.dot_columns(t.write_keys, errors)
        return _plus(after, t.direct_state), errors

    def read(self, state: jax.Array, t: Terms, errors: jax.Array) -> jax.Array:
        """The outputs, [B, C, H, V]."""
        dot = self.algebra.rough.dot
        outputs = dot(t.queries, state) + dot(t.query_scores, errors)
        return self._by_token(_plus(outputs, t.direct_outputs))

    def by_head(self, d_outputs: jax.Array, t: Terms) -> jax.Array:
        return d_outputs.swapaxes(1, 2).astype(t.queries.dtype)

    def unread(self, t: Terms, d_outputs: jax.Array) -> Pair:
        """The transpose of `read`: the outputs' part in the cotangents of the state and of e."""
        dot_columns = self.algebra.dot_columns
        return dot_columns(t.queries, d_outputs), dot_columns(t.query_scores, d_outputs)

    def retreat(
        self, d_state: jax.Array, t: Terms, unread: Pair, inverse_transposed: jax.Array | None
    ) -> Pair:
        """The transpose of `advance`: the cotangents of the state before the chunk, and of u."""
        d_errors = unread[1] + self.algebra.dot(t.write_keys, d_state)
        d_values = self._solve(inverse_transposed, d_errors)
        d_start = _decayed(d_state, t.total_decay) + unread[0]
        if t.read_keys is not None:
            d_start += self.algebra.dot_columns(t.read_keys, -d_values)
        return d_start, self.algebra.stored(d_values)

    def _solve(self, inverse: jax.Array | None, x: jax.Array) -> jax.Array:
        """Never rounded: where keys repeat, the inverse's errors would all add up."""
        return x if inverse is None else self.algebra.exact.dot(inverse, x)

    def gradients(
        self,
        state: jax.Array,
        t: Terms,
        errors: jax.Array,
        d_state: jax.Array,
        d_values: jax.Array,
        d_outputs: jax.Array,
    ) -> Terms:
        dot_rows, d_total_decay = self.algebra.rough.dot_rows, None
        if t.total_decay is not None:
            d_total_decay = row_sums(d_state.astype(t.total_decay.dtype) * state)
            if t.total_decay.shape[-2] == 1:
                d_total_decay = row_sums(d_total_decay.mT)
        # The scores' cotangents are not rounded, since the gates' are sums that mostly cancel.
        every = Terms(
            values=d_values,
            queries=dot_rows(d_outputs, state),
            query_scores=self.algebra.dot_rows(d_outputs, errors),
            write_keys=dot_rows(errors, d_state),
            total_decay=d_total_decay,
            read_keys=dot_rows(-d_values, state),
            key_scores=self.algebra.dot_rows(-d_values, errors),
            direct_outputs=d_outputs,
            direct_state=d_state,
        )
        return jax.tree.map(
            lambda x, d: None if x is None else d.astype(x.dtype), t, every, is_leaf=_is_none
        )

    def _by_token(self, outputs: jax.Array) -> jax.Array:
        return outputs.swapaxes(1, 2).astype(self.output_dtype)


def _decayed(state: jax.Array, decay: jax.Array | None) -> jax.Array:
    return state if decay is None else decay * state


def _plus(x: jax.Array, y: jax.Array | None) -> jax.Array:
    return x if y is None else x + y


def _is_none(x: Any) -> bool:
    return x is None
