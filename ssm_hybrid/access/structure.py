"""A model's memory, layer by layer, and the quantities that the paper asks a model card for."""

import collections
import dataclasses
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

LENGTH = 32_768  # the context at which read bandwidth is given
BINDING_BITS = 8  # as in the paper's experiments


class Size(NamedTuple):
    scalars: int
    itemsize: int

    @property
    def bytes(self) -> int:
        return self.scalars * self.itemsize


@dataclasses.dataclass(frozen=True)
class Layer:
    """What one layer keeps of one sequence."""

    state: Mapping[str, Size] = dataclasses.field(default_factory=dict)
    token_bytes: float = 0  # what each token adds to a cache that is never cut
    window_bytes: int = 0  # of a sliding window, once it is full
    window_token_bytes: int = 0  # what each token adds to the window until then

    @property
    def compresses(self) -> bool:
        """Attention whose inputs pass a short convolution keeps a `tail`, and is still no state."""
        attends = self.token_bytes or self.window_bytes
        return any(name != "tail" or not attends for name in self.state)

    def skipped_bytes(self, length: int) -> int:
        """What is kept after `length` tokens, and not read by the next."""
        return 0


@dataclasses.dataclass(frozen=True, kw_only=True)
class SparseLayer(Layer):
    """Reads every token's indexer key, and the rest of only `top_k` tokens."""

    top_k: int
    indexer_bytes: int  # the part of `token_bytes` that is the indexer's

    def skipped_bytes(self, length: int) -> int:
        return round(max(length - self.top_k, 0) * (self.token_bytes - self.indexer_bytes))


@dataclasses.dataclass(frozen=True)
class Access:
    architecture: str
    layers: Sequence[Layer]

    @classmethod
    def from_dict(cls, saved: Mapping[str, Any]) -> "Access":
        """The inverse of `dataclasses.asdict`, also through JSON."""
        layers = [
            (SparseLayer if "top_k" in layer else Layer)(
                **layer | {"state": {name: Size(*size) for name, size in layer["state"].items()}}
            )
            for layer in saved["layers"]
        ]
        return cls(saved["architecture"], layers)

    @property
    def state_scalars(self) -> dict[str, int]:
        """By the name of the array, over all layers."""
        scalars: collections.Counter[str] = collections.Counter()
        for layer in self.layers:
            scalars.update({name: size.scalars for name, size in layer.state.items()})
        return dict(scalars)

    @property
    def state_bytes(self) -> int:
        return sum(size.bytes for layer in self.layers for size in layer.state.values())

    @property
    def window_bytes(self) -> int:
        return sum(layer.window_bytes for layer in self.layers)

    @property
    def kv_bytes_per_token(self) -> float:
        """μ, of Eq. 6."""
        return sum(layer.token_bytes for layer in self.layers)

    @property
    def global_layers(self) -> int:
        return sum(layer.token_bytes > 0 for layer in self.layers)

    @property
    def rho(self) -> Fraction:
        return Fraction(self.global_layers, len(self.layers))

    @property
    def access_class(self) -> str:
        if self.global_layers:
            both = any(layer.compresses for layer in self.layers)
            return "access-complete" if both else "pure-index"
        return "local-index" if self.window_bytes else "pure-compressive"

    def cache_bytes(self, length: int) -> int:
        """All that is kept after `length` tokens."""
        windows = sum(min(x.window_bytes, x.window_token_bytes * length) for x in self.layers)
        return self.state_bytes + windows + round(self.kv_bytes_per_token * length)

    def read_bytes(self, length: int) -> int:
        """β_q: how much of that the next token reads. A cache that layers share counts once."""
        return self.cache_bytes(length) - sum(x.skipped_bytes(length) for x in self.layers)

    def floor_load(self, bits: int = BINDING_BITS) -> int | None:
        """The most bindings N with N·bits ≤ B (Theorem 1), or None if B grows with the stream."""
        return None if self.global_layers else 8 * (self.state_bytes + self.window_bytes) // bits

    def summary(self, length: int = LENGTH, bits: int = BINDING_BITS) -> dict[str, Any]:
        return {
            "architecture": self.architecture,
            "access_class": self.access_class,
            "layers": len(self.layers),
            "global_layers": self.global_layers,
            "rho": float(self.rho),
            "state_scalars": self.state_scalars,
            "state_bytes": self.state_bytes,
            "window_bytes": self.window_bytes,
            "kv_bytes_per_token": self.kv_bytes_per_token,
            "kv_gib_per_million_tokens": self.kv_bytes_per_token * 1e6 / 2**30,
            "read_bytes_per_token": self.read_bytes(length),
            "floor_load": self.floor_load(bits),
        }
