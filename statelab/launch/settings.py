"""A study's settings: their types, meanings and limits."""

import ast
import dataclasses
import math
import os
from collections.abc import Callable, Mapping
from typing import Any

from ml_collections import ConfigDict

from statelab.launch.errors import InputError, require_known

MAX_ITEMS = 1_000_000

Settings = dict[str, Any]
"""A config with dotted keys, such as {"task.K": 8}."""


Bound = float | Callable[[ConfigDict], float]


@dataclasses.dataclass(frozen=True)
class Setting:
    """What a setting means, and what it may be. `statelab list STUDY` shows it.

    Args:
        meaning: one line, in plain words.
        least, most: limits on a number, or on each number of a list. Whole limits ask for whole
            numbers. Each may be a function of the config.
        may_be_empty: for a list.
        needs: what else must hold for the setting to do anything: in words, and as a function of
            the config. A value given without that is refused.

    >>> Setting("Layers of the model", 1, 64).problem(100, ConfigDict())
    'must be a whole number from 1 to 64, not 100'
    """

    meaning: str
    least: Bound | None = None
    most: Bound | None = None
    may_be_empty: bool = False
    needs: tuple[str, Callable[[ConfigDict], Any]] | None = None

    def limits(self, config: ConfigDict) -> tuple[Any, Any] | None:
        low, high = (x(config) if callable(x) else x for x in (self.least, self.most))
        return None if low is None else (low, high)

    def problem(self, value: Any, config: ConfigDict) -> str | None:
        if (limits := self.limits(config)) is None:
            return None
        (low, high), values = limits, value if isinstance(value, list) else [value]
        kinds, kind = ((int,), "whole number") if isinstance(low, int) else ((int, float), "number")
        each = [x for item in values for x in (item if isinstance(item, list) else [item])]
        sound = all(type(x) in kinds and low <= x <= high for x in each)
        if not sound or not (values or self.may_be_empty):
            return f"must be a {kind} from {low:,} to {high:,}, not {value}"
        return f"repeats a value: {value}" if len(set(map(str, values))) < len(values) else None


def flatten(config: Mapping[str, Any] | ConfigDict, prefix: str = "") -> Settings:
    flat = {}
    for name, value in config.items():
        if isinstance(value, Mapping | ConfigDict):
            flat.update(flatten(value, f"{prefix}{name}."))
        else:
            flat[prefix + name] = plain(value)
    return flat


def unflatten(settings: Settings) -> ConfigDict:
    config = ConfigDict()
    for key, value in settings.items():
        *sections, name = key.split(".")
        section = config
        for part in sections:
            if part not in section:
                section[part] = ConfigDict()
            section = section[part]
        section[name] = _as_tuples(value)
    return config.lock()


def overlaid(preset: Settings, values: Settings) -> Settings:
    """The preset's keys, with these values where there are any."""
    return {key: values.get(key, default) for key, default in preset.items()}


def requested(key: str, value: Any, settings: Settings) -> Any:
    """As `typed`, but text may stand for a value of another type."""
    require_known("key", key, settings)
    if isinstance(value, str) or (
        isinstance(settings[key], str) and isinstance(value, int | float)
    ):
        value = _literal(str(value), settings[key])
    return typed(key, value, settings)


def typed(key: str, value: Any, settings: Settings) -> Any:
    """The value, in the type of the setting that it replaces."""
    require_known("key", key, settings)
    kind, value = type(settings[key]), plain(value)
    if kind is list and not isinstance(value, list):
        value = [value]
    elif kind is float and type(value) is int and abs(value) < 1e308:
        value = float(value)
    elif kind is int and type(value) is float and value.is_integer():
        value = int(value)
    if settings[key] is not None and type(value) is not kind:
        raise InputError(f"{key} must be of type {kind.__name__}, not {value!r}")
    if isinstance(value, float) and not math.isfinite(value):
        raise InputError(f"{key} must be finite, not {value}")
    return value


def require_allowed(config: ConfigDict, described: Mapping[str, Setting]) -> None:
    for key, value in flatten(config).items():
        if key in described and (problem := described[key].problem(value, config)):
            raise InputError(f"{key} {problem}")


def _literal(word: str, current: Any) -> Any:
    if isinstance(current, str):
        return word
    try:
        return ast.literal_eval(word.strip().capitalize() if isinstance(current, bool) else word)
    except (ValueError, SyntaxError):
        bare = [part.strip() for part in word.strip("()[] ").split(",")]
        return bare if isinstance(current, list) and all(map(str.isidentifier, bare)) else word


def plain(value: Any) -> Any:
    """As JSON would hold it."""
    if isinstance(value, range) and value[MAX_ITEMS:]:
        raise InputError(f"a setting may list {MAX_ITEMS:,} values, and {value} has more")
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return list(map(plain, value)) if isinstance(value, tuple | list | range) else value


def _as_tuples(value: Any) -> Any:
    return tuple(map(_as_tuples, value)) if isinstance(value, list) else value
