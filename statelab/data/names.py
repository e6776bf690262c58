"""The keys in a text: capitalised names and long numbers in prose, defined names in Python."""

import ast
import itertools
import re
import unicodedata
import warnings
from collections.abc import Iterator

SHORTEST_KEY, LONGEST_RUN = 4, 4
_NUMBER = re.compile(r"(?<!\w)\d{4,64}(?!\w)")
# A word, the end of a sentence or paragraph, or any other mark.
_PIECE = re.compile(r"(?P<word>\w+)|(?P<stop>[.!?…]|\n[^\S\n]*\n)|\S")


def identifiers(source: str) -> set[str]:
    """The names that Python source gives to functions, classes and variables."""
    with warnings.catch_warnings(action="ignore"):  # such as for an old file's escape sequences
        tree = ast.parse(source)
    names = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            names.add(node.name)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            names.add(node.id)
    return {name for name in names if len(name) >= SHORTEST_KEY and not name.startswith("__")}


def numbers(text: str) -> set[str]:
    return set(_NUMBER.findall(text))


def entities(text: str) -> set[str]:
    """Runs of capitalised words, four at a time, except those that open a sentence."""
    runs = _capitalised_runs(unicodedata.normalize("NFC", text))
    starts = ((run, i) for run in runs for i in range(0, len(run), LONGEST_RUN))
    keys = (" ".join(run[i : i + LONGEST_RUN]) for run, i in starts)
    return {key for key in keys if len(key) >= SHORTEST_KEY}


def _capitalised_runs(text: str) -> Iterator[list[str]]:
    opening = True
    for capitalised, group in itertools.groupby(_PIECE.finditer(text), _is_capitalised):
        pieces = list(group)
        if capitalised and not opening:
            yield [piece[0] for piece in pieces]
        # Quotes and brackets neither open a sentence nor continue one.
        last = next((piece.lastgroup for piece in reversed(pieces) if piece.lastgroup), None)
        opening = opening if last is None else last == "stop"


def _is_capitalised(piece: re.Match[str]) -> bool:
    word = piece[0]
    return word[0].isupper() and word.isalpha() and word[1:].islower()
