"""A corpus as numbered records of tokens, split three ways, from which windows are cut."""

import dataclasses
import functools
import hashlib
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from statelab.data import tfds
from statelab.data.corpus import documents
from statelab.data.files import in_parallel, is_remote
from statelab.data.token_files import TokenFiles
from statelab.data.tokenizer import open_tokenizer, vocabulary_of
from statelab.launch.errors import InputError

BYTES = 256
RECORD_BYTES, RECORD_TOKENS, SHORTEST_RECORD = 4096, 16_384, 64
# Of every 20 records, one is held out for each of these, unless the dataset has such a split.
PERIOD, HELD_OUT = 20, {"validation": 9, "test": 19}
_REST_OF_WORD = re.compile(rb"\S{0,63}(?=\s)|[\x80-\xbf]*")  # or else of the character


class Records(NamedTuple):
    size: int
    read: Callable[[int], np.ndarray]


@dataclasses.dataclass(frozen=True)
class Source:
    """Files of text, a TFDS dataset with its text field, files of tokens, or the standard library.

    Without a tokenizer, each byte of text is a token.
    """

    path: str = ""
    tfds: str = ""
    field: str = "text"
    digest: str = ""  # so that a workdir notices when the text has changed
    tokenizer: str = ""
    tokens: str = ""
    vocabulary: int = BYTES

    def opened(self) -> "Source":
        """Check the text, and note its digest."""
        if len(given := [name for name in (self.path, self.tfds, self.tokens) if name]) > 1:
            raise ValueError(f"give either {given[0]} or {given[1]}: a run has one source of text")
        _splits.cache_clear()
        digest, read_as = hashlib.sha256(), self
        if self.tokenizer:
            open_tokenizer.cache_clear()
            digest.update(open_tokenizer(self.tokenizer).digest)
            read_as = dataclasses.replace(self, tokenizer="")
        least = vocabulary_of(self.tokenizer) if self.tokenizer else BYTES * self.is_bytes
        if self.vocabulary < least:
            raise ValueError(f"task.vocabulary must be at least {least}, not {self.vocabulary}")
        for count, read in _splits(dataclasses.replace(read_as, digest="")).values():
            # A dataset may be far too large to read, so its ends stand for it.
            for index in (0, count - 1) if self.tfds or self.tokens else range(count):
                digest.update(b"%d %b" % (count, read(index).tobytes()))
        return dataclasses.replace(self, digest=digest.hexdigest())

    @property
    def is_bytes(self) -> bool:
        return not (self.tokenizer or self.tokens)

    def windows(self, split: str, size: int, draws: np.ndarray) -> np.ndarray:
        """For draws [..., 3] of 32 bits, windows that start in a random record and run on."""
        count, read = _splits(dataclasses.replace(self, digest=""))[split]

        def window(draw: list[int]) -> np.ndarray:
            first = (draw[0] << 32 | draw[1]) % count
            tokens = read(first)
            tokens = tokens[draw[2] % max(len(tokens), 1) :][:size]
            for index in range(1, count * size):
                if len(tokens) == size:
                    break
                tokens = np.concatenate(
                    [tokens, read((first + index) % count)[: size - len(tokens)]]
                )
            return tokens

        each = in_parallel if is_remote(self.tokens or self.tfds) else map
        try:
            found = list(each(window, np.asarray(draws).reshape(-1, 3).tolist()))
        except ValueError as error:
            raise InputError(str(error)) from error
        return np.array(found, np.int32).reshape(*draws.shape[:-1], size)

    def encode(self, text: str) -> list[int]:
        if self.is_bytes:
            return list(text.encode())
        return self._tokenizer().encode_batch([text], add_special_tokens=False)[0].ids

    def decode(self, tokens: Sequence[int]) -> str:
        if self.is_bytes:
            return bytes(int(token) for token in tokens if token < BYTES).decode(errors="replace")
        return self._tokenizer().decode(list(map(int, tokens)), skip_special_tokens=False)

    def _tokenizer(self) -> Any:
        if not self.tokenizer:
            raise InputError(f"the tokens of {self.tokens} can be text only with task.tokenizer")
        return open_tokenizer(self.tokenizer).codec


@functools.cache
def _splits(source: Source) -> dict[str, Records]:
    splits = {"train": _token_records(source)} if source.tokens else _text_records(source)
    whole, carved = splits["train"], {k: at for k, at in HELD_OUT.items() if k not in splits}
    if carved and whole.size < PERIOD:
        name = source.tfds or source.path or source.tokens
        raise ValueError(f"{name} has too little text to hold any out")
    places = {name: [at] for name, at in carved.items()}
    places["train"] = [at for at in range(PERIOD) if at not in carved.values()]
    splits |= {name: _every(whole, offsets) for name, offsets in places.items()}
    return {name: splits[name] for name in ("train", *HELD_OUT)}


def _token_records(source: Source) -> Records:
    files = TokenFiles(source.tokens, source.vocabulary)
    size = _record_size(len(files), RECORD_TOKENS)
    return Records(-(-len(files) // size), lambda i: files.read(i * size, (i + 1) * size))


def _text_records(source: Source) -> dict[str, Records]:
    def of(count: int, read: Callable[[int], bytes], kept: int) -> Records:
        def tokens(index: int) -> np.ndarray:
            if source.is_bytes:
                return np.frombuffer(read(index), np.uint8)
            return np.array(source.encode(read(index).decode(errors="replace")), np.int32)

        return Records(count, functools.lru_cache(kept)(tokens))

    if source.tfds:
        # Some datasets are one long record, which is worth keeping.
        splits = {
            name: of(
                len(found), functools.partial(lambda x, i: x[i][source.field] + b"\n", found), 8
            )
            for name, found in tfds.open_text(source.tfds, source.field).items()
            if len(found)
        }
        if "train" not in splits:
            raise ValueError(f"{source.tfds} has no train split; it has {list(splits)}")
        return splits
    text = "\n".join(documents(source.path).values()).encode()
    size = _record_size(len(text), RECORD_BYTES)

    def start(index: int) -> int:
        word = not source.is_bytes and index and _REST_OF_WORD.match(text, index * size)
        return word.end() if word else index * size

    return {"train": of(-(-len(text) // size), lambda i: text[start(i) : start(i + 1)], 2**14)}


def _record_size(length: int, most: int) -> int:
    """Short texts get shorter records, so that each split has some."""
    return min(most, max(SHORTEST_RECORD, length // (5 * PERIOD)))


def _every(records: Records, offsets: list[int]) -> Records:
    """The records at these offsets within each period."""
    periods, rest = divmod(records.size, PERIOD)
    count = periods * len(offsets) + sum(offset < rest for offset in offsets)
    return Records(
        count, lambda i: records.read(i // len(offsets) * PERIOD + offsets[i % len(offsets)])
    )
