"""Files of tokens, on disk or in a bucket, read a range at a time."""

import bisect
import io
import itertools
from typing import NamedTuple

import fsspec
import numpy as np

from statelab.data.files import in_parallel, only_data

HEADER_BYTES = 1024
LLM_C_HEADERS = {20240520: "<u2", 20240801: "<u4"}  # by their first number


class _File(NamedTuple):
    path: str
    offset: int
    dtype: np.dtype
    size: int


class TokenFiles:
    """A .npy or .bin file, or all those in a folder in the order of their names, as one sequence.

    A .bin file has llm.c's header, or none: then uint16 if the vocabulary allows, and else uint32.
    """

    def __init__(self, source: str, vocabulary: int) -> None:
        self.store, root = fsspec.url_to_fs(source.rstrip("/"), use_listings_cache=False)
        self.vocabulary = vocabulary
        inside = {path.removeprefix(root).lstrip("/"): path for path in self.store.find(root)}
        found = (inside[name] for name in only_data(inside))
        if not (paths := [path for path in found if path.lower().endswith((".npy", ".bin"))]):
            raise ValueError(f"{source} is no .npy or .bin file of tokens, nor a folder with any")
        self.files = in_parallel(self._described, paths)
        self.starts = [0, *itertools.accumulate(file.size for file in self.files)]

    def __len__(self) -> int:
        return self.starts[-1]

    def read(self, start: int, stop: int) -> np.ndarray:
        file = self.files[index := bisect.bisect_right(self.starts, start) - 1]
        stop, first = min(stop, len(self)), self.starts[index]
        span = np.array([start - first, min(stop - first, file.size)]) * file.dtype.itemsize
        tokens = np.frombuffer(
            self.store.cat_file(file.path, *(span + file.offset).tolist()), file.dtype
        )
        if len(outside := tokens[(tokens < 0) | (tokens >= self.vocabulary)]):
            raise ValueError(
                f"{file.path} holds the token {outside[0]}, outside the vocabulary of "
                f"{self.vocabulary:,}; set task.vocabulary"
            )
        tokens, done = tokens.astype(np.int32), first + file.size
        return tokens if stop <= done else np.concatenate([tokens, self.read(done, stop)])

    def _described(self, path: str) -> _File:
        size = self.store.size(path)
        head = self.store.cat_file(path, 0, min(size, HEADER_BYTES)) if size else b""
        offset, dtype = 0, np.dtype("<u2" if self.vocabulary <= 2**16 else "<u4")
        if path.lower().endswith(".npy"):
            offset, dtype, count = _npy_header(path, head)
        elif (magic := int.from_bytes(head[:4], "little")) in LLM_C_HEADERS:
            offset, dtype = HEADER_BYTES, np.dtype(LLM_C_HEADERS[magic])
            count = int.from_bytes(head[8:12], "little")
        else:
            count, some = size // dtype.itemsize, np.frombuffer(head[: len(head) // 4 * 4], "<u2")
            if dtype.itemsize == 2 and some[::2].any() and not some[1::2].any():
                raise ValueError(f"{path} seems to hold 32 or 64 bits a token; save it as .npy")
        if offset + count * dtype.itemsize != size:
            raise ValueError(f"{path} is cut short, or does not hold {dtype} tokens")
        return _File(path, offset, dtype, count)


def _npy_header(path: str, head: bytes) -> tuple[int, np.dtype, int]:
    header, npy = io.BytesIO(head), np.lib.format
    try:
        read = (
            npy.read_array_header_1_0
            if npy.read_magic(header)[0] == 1
            else npy.read_array_header_2_0
        )
        shape, by_column, dtype = read(header)
    except ValueError as error:
        raise ValueError(f"{path} is not a .npy file: {error}") from error
    if dtype.kind not in "iu" or by_column:
        raise ValueError(f"{path} must hold integers in C order, not {dtype}{list(shape)}")
    return header.tell(), dtype, int(np.prod(shape))
