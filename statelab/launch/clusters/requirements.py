"""What a cloud host installs, and so what a user's files may import there."""

import importlib.metadata
from collections.abc import Iterable, Iterator

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

_CLOUD_HOST = {"sys_platform": "linux", "platform_system": "Linux", "platform_machine": "x86_64"}


def pinned(extras: Iterable[str]) -> Iterator[str]:
    """Our requirements, held at the versions installed here so a restart gets the same ones."""
    for needed in _needs("statelab", extras):
        if installed := _installed(needed.name):
            needed.specifier &= f"=={installed.version.partition('+')[0]}"
        yield str(needed)


def absent(modules: Iterable[str], requirements: Iterable[str]) -> list[str]:
    """The top-level modules that the requirements, with theirs in turn, do not bring.

    A URL, or a package that is not installed here, may bring anything.
    """
    try:
        waiting, found = list(map(Requirement, requirements)), set()
    except InvalidRequirement:
        return []
    if not all(_installed(needed.name) for needed in waiting):
        return []
    while waiting:
        needed = waiting.pop()
        if (key := (canonicalize_name(needed.name), frozenset(needed.extras))) not in found:
            found.add(key)
            waiting += _needs(needed.name, needed.extras)
    names, homes = {name for name, _ in found}, importlib.metadata.packages_distributions()
    return [m for m in modules if names.isdisjoint(map(canonicalize_name, homes.get(m, [m])))]


def _needs(name: str, extras: Iterable[str]) -> Iterator[Requirement]:
    installed, environments = _installed(name), [_CLOUD_HOST | {"extra": e} for e in ("", *extras)]
    for needed in map(Requirement, (installed and installed.requires) or []):
        marker, needed.marker = needed.marker, None
        if not marker or any(map(marker.evaluate, environments)):
            yield needed


def _installed(name: str) -> importlib.metadata.Distribution | None:
    return next(iter(importlib.metadata.distributions(name=name)), None)
