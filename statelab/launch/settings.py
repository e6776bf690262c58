"""Turns users' words into typed settings: overrides, sweep axes and seeds."""

import ast
import math
import re
from collections.abc import Mapping
from typing import Any

from ml_collections import ConfigDict

from statelab.launch.errors import InputError, require_known

MAX_SEED = 2**32 - 1  # jax.random.key wraps beyond this
MAX_SEEDS = 10_000
MAX_COUNT = 2**31 - 1

Settings = dict[str, Any]
"""A config with dotted keys, such as {"task.K": 8}."""


def flatten(config: Mapping[str, Any] | ConfigDict, prefix: str = "") -> Settings:
    flat = {}
    for name, value in config.items():
        if isinstance(value, Mapping | ConfigDict):
            flat.update(flatten(value, f"{prefix}{name}."))
        else:
            flat[prefix + name] = _as_json(value)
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


def parse_override(text: str, settings: Settings) -> tuple[str, Any]:
    key, written = _split(text, settings)
    return key, typed(key, _literal(written, settings[key]), settings)


def parse_axis(text: str, settings: Settings) -> tuple[str, list[Any]]:
    key, written = _split(text, settings)
    # A comma inside brackets belongs to its value.
    words = re.split(r",(?![^(\[]*[)\]])", written)
    return key, [typed(key, _literal(word, settings[key]), settings) for word in words]


def parse_seeds(text: str) -> tuple[int, ...]:
    seeds: set[int] = set()
    for part in text.split(","):
        match = re.fullmatch(r"\s*(\d{1,30})(?:-(\d{1,30}))?\s*", part)
        first, last = (int(match[1]), int(match[2] or match[1])) if match else (1, 0)
        if not first <= last <= MAX_SEED:
            raise InputError(
                f"bad seeds {part!r}: give whole numbers from 0 to {MAX_SEED}, as in 0-4 or 7,9"
            )
        if len(seeds) + last - first >= MAX_SEEDS:
            raise InputError(f"seeds {text!r} are too many: the limit is {MAX_SEEDS}")
        seeds.update(range(first, last + 1))
    return tuple(sorted(seeds))


def typed(key: str, value: Any, settings: Settings) -> Any:
    """The value, in the type of the setting that it replaces."""
    require_known("key", key, settings)
    kind, value = type(settings[key]), _as_json(value)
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


def require_ranges(config: ConfigDict, limits: Mapping[str, tuple[float, float]]) -> None:
    """Checks each setting, or each item of a list. Whole limits ask for whole numbers."""
    settings = flatten(config)
    for key, (low, high) in limits.items():
        given, whole = settings[key], isinstance(low, int)
        values = given if isinstance(given, list) else [given]
        kinds = (int,) if whole else (int, float)
        if not values or not all(type(x) in kinds and low <= x <= high for x in values):
            number = "whole number" if whole else "number"
            raise ValueError(f"{key} must be a {number} from {low} to {high}, not {given}")
        if len(set(values)) < len(values):
            raise ValueError(f"{key} repeats a value: {given}")


def _split(text: str, settings: Settings) -> tuple[str, str]:
    key, equals, written = text.partition("=")
    if not equals:
        raise InputError(f"expected key=value, got {text!r}")
    require_known("key", key, settings)
    return key, written


def _literal(word: str, current: Any) -> Any:
    if isinstance(current, str):
        return word
    try:
        return ast.literal_eval(word.strip().capitalize() if isinstance(current, bool) else word)
    except (ValueError, SyntaxError):
        bare = [part.strip() for part in word.strip("()[] ").split(",")]
        return bare if isinstance(current, list) and all(map(str.isidentifier, bare)) else word


def _as_json(value: Any) -> Any:
    if hasattr(value, "tolist"):
        return value.tolist()
    return [_as_json(item) for item in value] if isinstance(value, tuple | list) else value


def _as_tuples(value: Any) -> Any:
    return tuple(map(_as_tuples, value)) if isinstance(value, list) else value
