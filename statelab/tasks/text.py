"""Byte-level language modelling, on windows that each host reads for its own devices."""

import dataclasses
import functools
import hashlib
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import numpy as np
from flax import struct
from jax import Array

from statelab.data import tfds
from statelab.data.corpus import documents
from statelab.tasks.base import Model
from statelab.tasks.tokens import cross_entropy

RECORD_BYTES = 4096
# Of every 20 records, one is held out for each of these, unless the dataset has such a split.
PERIOD, HELD_OUT = 20, {"validation": 9, "test": 19}


class Records(NamedTuple):
    size: int
    read: Callable[[int], bytes]


@dataclasses.dataclass(frozen=True)
class Source:
    """A file or folder of text, a TFDS dataset with its text field, or the standard library."""

    path: str = ""
    tfds: str = ""
    field: str = "text"
    digest: str = ""  # so that a workdir notices when the text has changed

    def opened(self) -> "Source":
        """Check the text, and note its digest."""
        if self.path and self.tfds:
            raise ValueError(f"give either the path {self.path} or the dataset {self.tfds}")
        _splits.cache_clear()
        digest = hashlib.sha256()
        for count, read in _splits(self.path, self.tfds, self.field).values():
            # A dataset may be far too large to read, so its ends stand for it.
            for index in (0, count - 1) if self.tfds else range(count):
                digest.update(b"%d %b" % (count, read(index)))
        return dataclasses.replace(self, digest=digest.hexdigest())

    def windows(self, split: str, size: int, draws: np.ndarray) -> np.ndarray:
        """For draws [..., 3] of 32 bits, windows that start in a random record and run on."""
        count, read = _splits(self.path, self.tfds, self.field)[split]

        def window(high: int, low: int, offset: int) -> bytes:
            first = (high << 32 | low) % count
            records = (read(index % count) for index in itertools.count(first))
            text = next(records)
            start = offset % len(text)
            text = text[start : start + size]
            while len(text) < size:
                text += next(records)[: size - len(text)]
            return text

        joined = b"".join(itertools.starmap(window, np.asarray(draws).reshape(-1, 3).tolist()))
        return np.frombuffer(joined, np.uint8).reshape(*draws.shape[:-1], size)


@functools.cache
def _splits(path: str, dataset: str, field: str) -> dict[str, Records]:
    def of(examples: Sequence) -> Records:
        # Some datasets are one long record, which is worth keeping.
        return Records(len(examples), functools.lru_cache(8)(lambda i: examples[i][field] + b"\n"))

    if dataset:
        splits = {
            name: of(found) for name, found in tfds.open_text(dataset, field).items() if len(found)
        }
        if "train" not in splits:
            raise ValueError(f"{dataset} has no train split; it has {list(splits)}")
    else:
        text = "\n".join(documents(path).values()).encode()
        # Short texts get shorter records, so that each split has some.
        size = min(RECORD_BYTES, max(64, len(text) // (5 * PERIOD)))
        splits = {
            "train": Records(-(-len(text) // size), lambda i: text[i * size : (i + 1) * size])
        }
    whole, carved = splits["train"], {k: at for k, at in HELD_OUT.items() if k not in splits}
    if carved and whole.size < PERIOD:
        raise ValueError(f"{dataset or path} has too little text to hold any out")
    places = {name: [at] for name, at in carved.items()}
    places["train"] = [at for at in range(PERIOD) if at not in carved.values()]
    splits |= {name: _every(whole, offsets) for name, offsets in places.items()}
    return {name: splits[name] for name in ("train", *HELD_OUT)}


def _every(records: Records, offsets: list[int]) -> Records:
    """The records at these offsets within each period."""
    periods, rest = divmod(records.size, PERIOD)
    count = periods * len(offsets) + sum(offset < rest for offset in offsets)
    return Records(
        count, lambda i: records.read(i // len(offsets) * PERIOD + offsets[i % len(offsets)])
    )


class Window(NamedTuple):
    tokens: Array  # [context + 1]


@struct.dataclass
class Text:
    """Predict each next byte of a window. Which window is a function of the key alone."""

    source: Source = struct.field(pytree_node=False)
    context: int = struct.field(pytree_node=False, default=256)
    split: str = struct.field(pytree_node=False, default="train")

    vocabulary = 256

    def sample(self, key: Array) -> Window:
        shape = jax.ShapeDtypeStruct((self.context + 1,), np.uint8)
        read = functools.partial(self.source.windows, self.split, self.context + 1)
        draws = jax.random.bits(key, (3,), np.uint32)
        return Window(jax.pure_callback(read, shape, draws, vmap_method="expand_dims").astype(int))

    def held_out(self, split: str) -> "Text":
        return dataclasses.replace(self, split=split)

    def predict(self, model: Model, batch: Window) -> Array:
        return model(batch.tokens[:, :-1])[0]

    def loss(self, logits: Array, batch: Window) -> Array:
        return cross_entropy(logits, batch.tokens[:, 1:]).mean()

    def scores(self, logits: Array, batch: Window) -> dict[str, Array]:
        return {"bits_per_byte": self.loss(logits, batch) / np.log(2)}

    @property
    def chance(self) -> dict[str, float]:
        return {"bits_per_byte": 8.0}
