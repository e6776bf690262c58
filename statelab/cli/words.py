"""Splits the command line's words. A value stays text until its setting's type is known."""

import re
from collections.abc import Iterable, Iterator

from statelab.launch.errors import InputError


def assignments(words: Iterable[str]) -> dict[str, str]:
    found: dict[str, str] = {}
    for key, value in map(_pair, words):
        if found.setdefault(key, value) != value:
            raise InputError(f"{key} is given twice, as {found[key]} and {value}; keep one")
    return found


def axes(words: Iterable[str]) -> dict[str, list[str]]:
    found = {}
    for key, values in map(_pair, words):
        if key in found:
            raise InputError(f"{key} is given twice; list all its values in one --sweep")
        found[key] = list(items(values))
    return found


def items(text: str) -> Iterator[str]:
    """A comma parts them, unless it is inside brackets or follows a backslash."""
    item, depth = "", 0
    for piece in re.findall(r"\\[,()\[\]\\]|.", text, re.DOTALL):
        depth = max(0, depth + (piece in "([") - (piece in ")]"))
        if piece == "," and not depth:
            yield item
            item = ""
        else:
            item += piece[-1]
    yield item


def _pair(word: str) -> tuple[str, str]:
    key, equals, value = word.partition("=")
    if not equals:
        raise InputError(f"expected key=value, got {word!r}")
    return key, value
