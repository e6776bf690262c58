"""The one backbone: an embedding, a residual block for each mixer, and a head."""

from collections.abc import Collection, Sequence
from typing import Literal

import flax.linen as nn
from jax import Array

from ssm_hybrid.layers import dense, gelu, linear
from ssm_hybrid.mixers.base import Mixer, State

States = tuple[State, ...]


class Backbone(nn.Module):
    """A causal language model. Every layer gets its own parameters, even from a repeated mixer."""

    vocabulary: int
    width: int
    mixers: Sequence[Mixer]
    mlp_ratio: int = 2
    norm: Literal["layer", "rms"] = "layer"  # "rms" also drops the MLP's biases
    tied: bool = False  # whether the head is the embedding
    embedding_sd: float = 1.0

    def __post_init__(self) -> None:
        object.__setattr__(self, "mixers", tuple(self.mixers))  # hashable, for jit's cache
        sizes = {"vocabulary": self.vocabulary, "width": self.width, "mlp_ratio": self.mlp_ratio}
        for name, size in (sizes | {"number of mixers": len(self.mixers)}).items():
            if size < 1:
                raise ValueError(f"the model's {name} must be at least 1, not {size}")
        if self.norm not in ("layer", "rms"):
            raise ValueError(f"norm must be 'layer' or 'rms', not {self.norm!r}")
        for mixer in self.mixers:
            mixer.check_width(self.width)
        super().__post_init__()

    @nn.nowrap
    def empty(self, batch: int, length: int) -> States:
        """Each layer's state before any token, with room for `length` of them."""
        return tuple(mixer.empty(batch, self.width, length) for mixer in self.mixers)

    def setup(self) -> None:
        start = nn.initializers.normal(self.embedding_sd)
        self.embedding = nn.Embed(self.vocabulary, self.width, embedding_init=start)
        self.head = dense(self.width, self.vocabulary)

    def __call__(
        self,
        tokens: Array,
        states: States | None = None,
        *,
        keep: int | None = None,
        silenced: Collection[int] = (),
    ) -> tuple[Array, States]:
        """The logits after each of `tokens` [B, T], or after the last `keep`, and the new states.

        The mixers of the `silenced` layers add nothing to the residual stream. With
        `mutable="intermediates"`, `apply` also returns each layer's `mixed` and `block` outputs.
        """
        hidden, states = self.hidden(tokens, states, keep, silenced)
        return self.logits(hidden), states

    def logits(self, hidden: Array) -> Array:
        return self.embedding.attend(hidden) if self.tied else self.head(hidden)

    @nn.compact
    def hidden(
        self, tokens: Array, states: States | None, keep: int | None, silenced: Collection[int]
    ) -> tuple[Array, States]:
        if keep is not None and not 1 <= keep <= tokens.shape[1]:
            raise ValueError(f"keep must lie between 1 and {tokens.shape[1]}, not {keep}")
        if not set(silenced) <= set(range(len(self.mixers))):
            raise ValueError(f"silenced takes layers 0 to {len(self.mixers) - 1}, not {silenced}")
        x, after = self.embedding(tokens), []
        before = states or [None] * len(self.mixers)
        for layer, (spec, state) in enumerate(zip(self.mixers, before, strict=True)):
            mixer = spec.copy(name=f"mixer{layer}")
            extra = {"tokens": tokens} if mixer.needs_tokens else {}
            inputs = self._normalise(x, f"mixer_norm{layer}")
            if keep and layer == len(self.mixers) - 1:
                x, (mixed, state) = x[:, -keep:], mixer.last(inputs, state, keep, **extra)
            else:
                mixed, state = mixer(inputs, state, **extra)
            x = x if layer in silenced else x + mixed
            x += self._mlp(self._normalise(x, f"mlp_norm{layer}"), layer)
            self.sow("intermediates", "mixed", mixed)
            self.sow("intermediates", "block", x)
            after.append(state)
        return self._normalise(x, "norm"), tuple(after)

    def _normalise(self, x: Array, name: str) -> Array:
        return (nn.LayerNorm if self.norm == "layer" else nn.RMSNorm)(epsilon=1e-5, name=name)(x)

    def _mlp(self, x: Array, layer: int) -> Array:
        bias = self.norm == "layer"
        hidden = linear(x, self.mlp_ratio * self.width, f"mlp_in{layer}", bias)
        return linear(gelu(hidden), self.width, f"mlp_out{layer}", bias)
