"""How many of a text's keys could be mistaken for another (arXiv:2607.14144, Appendix G.6).

>>> colliding_words({"read_file", "read_files", "write"})
2
>>> colliding_numbers({"1666", "1667", "2024", "16660"})
2
"""

import collections
import dataclasses
import itertools
import random
from collections.abc import Collection, Sequence

import numpy as np
from scipy import sparse

PAPER_SAMPLE = 1000
BLOCK = 256  # keys that are compared with all the others at once


@dataclasses.dataclass(frozen=True)
class Separability:
    windows: int  # those with two keys or more
    keys: int  # distinct within each window
    colliding: int
    # The paper compares 1,000 words of a larger window, and counts the rest as separable.
    colliding_as_sampled: int

    @property
    def share(self) -> float:
        return 1 - self.colliding / self.keys

    @property
    def share_as_sampled(self) -> float:
        return 1 - self.colliding_as_sampled / self.keys


def separability(
    documents: Sequence[set[str]], window: int = 1, *, numeric: bool = False
) -> Separability | None:
    """Pool the keys of each `window` consecutive documents. None if no window has two keys."""
    count, rng, tallies = colliding_numbers if numeric else colliding_words, random.Random(0), []
    for first in range(0, len(documents), window):
        keys = set().union(*documents[first : first + window])
        if len(keys) >= 2:
            exact = sampled = count(keys)
            if not numeric and len(keys) > PAPER_SAMPLE:
                sampled = count(rng.sample(sorted(keys), PAPER_SAMPLE))
            tallies.append((1, len(keys), exact, sampled))
    return Separability(*map(sum, zip(*tallies, strict=True))) if tallies else None


def colliding_numbers(keys: Collection[str]) -> int:
    """How many have another of their length that differs in one digit."""
    alike = collections.defaultdict(list)
    for key in keys:
        for place in range(len(key)):
            alike[f"{key[:place]}_{key[place + 1 :]}"].append(key)
    return len({key for group in alike.values() if len(group) > 1 for key in group})


def colliding_words(keys: Collection[str]) -> int:
    """How many have another whose lowercase trigrams overlap theirs by Jaccard ≥ 0.5."""
    grams = [{key[i : i + 3] for i in range(len(key) - 2)} for key in map(str.lower, keys)]
    frequency = collections.Counter(itertools.chain.from_iterable(grams))
    rank = {gram: place for place, gram in enumerate(sorted(frequency, key=frequency.__getitem__))}
    # Prefix filtering: sets that overlap so much share trigrams among the rarer half of each.
    rarer = [sorted(map(rank.__getitem__, own))[: len(own) // 2 + 1] for own in grams]
    sizes, kept = (np.array(list(map(len, sets)), int) for sets in (grams, rarer))
    columns = np.fromiter(itertools.chain.from_iterable(rarer), int)
    held = sparse.csr_array(
        (np.ones(len(columns), np.int32), columns, np.r_[0, kept.cumsum()]), (len(grams), len(rank))
    )
    holders, rest, colliding = held.T.tocsr(), sizes - kept, set()
    for first in range(0, len(grams), BLOCK):
        shared = (held[first : first + BLOCK] @ holders).tocoo()
        i, j = shared.row + first, shared.col
        at_most = shared.data + np.maximum(rest[i], rest[j])
        likely = (3 * at_most >= sizes[i] + sizes[j]) & (i != j)
        for a, b in zip(i[likely].tolist(), j[likely].tolist(), strict=True):
            if a not in colliding and 3 * len(grams[a] & grams[b]) >= len(grams[a]) + len(grams[b]):
                colliding.add(a)
    return len(colliding)
