"""Checked reading of the fields of a transformers config."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

MAX_LAYERS = 10_000
MAX_SIZE = 2**40


@dataclasses.dataclass(frozen=True)
class Fields:
    values: Mapping[str, Any]
    itemsize: int  # the bytes of a scalar, in the precision that the model is served in

    def get(self, name: str) -> Any:
        return self.values.get(name)

    def size(self, *names: str, least: int = 1, most: int = MAX_SIZE) -> int:
        """The first of these synonyms that is set, as a whole number."""
        name = next((name for name in names if self.get(name) is not None), names[0])
        if (value := self.get(name)) is None:
            raise ValueError(f"the config lacks {name}")
        if type(value) not in (int, float) or not least <= value <= most or value % 1:
            raise ValueError(f"{name} must be a whole number from {least} to {most}, not {value!r}")
        return int(value)

    def size_or(self, name: str, derived: int) -> int:
        return derived if self.get(name) in (None, "auto") else self.size(name)

    def scaled_width(self, name: str) -> int:
        """The hidden size, times the factor in `name`."""
        factor = self.get(name)
        if type(factor) not in (int, float) or not 0 < factor < MAX_SIZE:
            raise ValueError(f"{name} must be a positive number, not {factor!r}")
        return math.floor(factor * self.width)

    def flag(self, name: str) -> bool:
        if type(value := self.get(name)) is not bool:
            raise ValueError(f"{name} must be true or false, not {value!r}")
        return value

    def entries(self, name: str, kind: type) -> list:
        items = self.get(name)
        if not isinstance(items, list | tuple) or any(type(item) is not kind for item in items):
            raise ValueError(f"{name} must be a list of {kind.__name__}, not {items!r}")
        return list(items)

    def per_layer[K, V](self, name: str, meanings: Mapping[K, V]) -> list[V]:
        """What each entry means, of a list or a string that has one for each layer."""
        items = self.get(name)
        if not isinstance(items, list | tuple | str) or any(x not in [*meanings] for x in items):
            raise ValueError(f"{name} must be a list of {' or '.join(map(repr, meanings))}")
        if len(items) != self.depth:
            raise ValueError(f"{name} has {len(items)} entries for {self.depth} layers")
        return [meanings[item] for item in self.values[name]]

    def section(self, name: str) -> "Fields":
        if not isinstance(inner := self.get(name), Mapping):
            raise ValueError(f"{name} must be an object, not {inner!r}")
        return Fields(inner, self.itemsize)

    def replaced(self, changes: Mapping[str, Any]) -> "Fields":
        return Fields({**self.values, **changes}, self.itemsize)

    @property
    def width(self) -> int:
        return self.size("hidden_size", "n_embd", "n_embed", "embedding_dim")

    @property
    def heads(self) -> int:
        return self.size("num_attention_heads", "n_head")

    @property
    def depth(self) -> int:
        return self.size("num_hidden_layers", "n_layer", "num_blocks", most=MAX_LAYERS)
