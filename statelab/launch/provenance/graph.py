"""A digest of each function, class and value that some objects can reach, by name.

It reads the running program, so a notebook's cell counts like a file. Libraries go by name alone.
"""

import collections
import contextlib
import dataclasses
import enum
import hashlib
import importlib.util
import inspect
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from types import FunctionType, ModuleType
from typing import Any

import jax
import numpy as np
from ml_collections import ConfigDict

from statelab.launch.provenance.bytecode import behaviour
from statelab.launch.study import Study
from statelab.launch.usercode.owners import is_library, is_statelab
from statelab.launch.workdir.store import digest

# What Python, dataclasses and Flax add to a class, and what no computation reads.
_BOOKKEEPING = {"_abc_impl", "_state", "_parent_ref", "scope", "parent", "name", "replace"}
_SPECIAL_METHODS = {"__call__", "__init__", "__post_init__", "__getitem__", "__iter__", "__len__"}
_PARTS = "__wrapped__", "__func__", "__self__", "fget", "func", "args", "keywords", "wrapped"
_HOOKS = {*vars(Study), *inspect.get_annotations(Study)} - {"measure", "predict"}


class Graph:
    """Names with a colon are statelab's, and those without are the user's."""

    def __init__(self, roots: Mapping[str, Any], portable: Callable[[str], str] = str) -> None:
        self.portable = portable
        self.files: dict[str, str] = {}  # of the user's functions, with each one's module
        self._found: dict[str, set[str]] = collections.defaultdict(set)
        self._seen: dict[tuple[str, int], Any] = {}
        self._waiting: list[tuple[str, Any]] = []
        self._open: set[int] = set()
        # A module or study holds much that is not used, so only the attributes named are followed.
        self._namespaces: dict[int, Any] = {}
        self.attributes: set[str] = set()
        for name, value in roots.items():
            self._add(name, value)
        while self._waiting:
            while self._waiting:
                name, value = self._waiting.pop()
                self._found[name].add(
                    value.read() if type(value) is _Body else self.describe(value)
                )
            for namespace in list(self._namespaces.values()):
                self._follow(namespace)
        self.digests = {name: digest(sorted(found)) for name, found in self._found.items()}

    def describe(self, value: Any) -> str:
        if isinstance(value, str | os.PathLike):
            return repr(self.portable(str(value)))
        if isinstance(value, int | float | complex | bytes | range | enum.Enum | np.dtype | None):
            return repr(value)
        if id(value) in self._open:
            return "itself"
        self._open.add(id(value))
        try:
            return digest(self._contents(value))
        finally:
            self._open.remove(id(value))

    def _contents(self, value: Any) -> Any:
        if isinstance(value, ModuleType):
            if not _in_library(value.__name__, value):
                self._namespaces[id(value)] = value
            return value.__name__.rpartition(".")[2]
        if isinstance(value, FunctionType):
            return self._function(value)
        if isinstance(value, type):
            return self._class(value)
        if isinstance(value, Study):
            self._namespaces[id(value)] = value
            return "study"
        if isinstance(value, Mapping | ConfigDict):
            return [[self.describe(key), self.describe(item)] for key, item in value.items()]
        if isinstance(value, set | frozenset):
            return sorted(map(self.describe, value))
        if isinstance(value, jax.Array) or hasattr(type(value), "__array__"):
            return self._array(value)
        kind = self.describe(type(value))
        if isinstance(value, tuple | list):
            return [kind, *map(self.describe, value)]
        if dataclasses.is_dataclass(value):
            return [kind, self.describe(fields_of(value))]
        if not _in_library(type(value).__module__):
            return [kind, self.describe(object.__getstate__(value))]
        parts = [self.describe(getattr(value, name, None)) for name in ("__name__", *_PARTS)]
        shown = "" if callable(value) else repr(value)
        return [kind, *parts, "" if "<" in shown or "0x" in shown else shown]

    def _array(self, value: Any) -> Any:
        if isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
            value = jax.random.key_data(value)
        try:
            array = np.asarray(value)
        except (TypeError, RuntimeError):  # deleted, or on a device that NumPy cannot read
            return type(value).__name__
        return self.describe(array.tolist()) if array.dtype == object else array_digest(array)

    def _function(self, function: FunctionType) -> Any:
        scope, code = function.__globals__, function.__code__
        module = scope.get("__name__", "__main__")
        if is_library(module, scope.get("__file__")):
            made = dict(_closure(function)) if "<locals>" in function.__qualname__ else None
            inner = getattr(function, "__wrapped__", None)
            return [function.__qualname__, self.describe(made), self.describe(inner)]
        does, name = behaviour(code), _prefix(module) + code.co_qualname

        def body() -> str:
            self.attributes |= does.attributes
            for used in does.globals & scope.keys():
                self._add(_prefix(module) + used, scope[used])
            for used, value in _closure(function):
                self._add(f"{name}.{used}", value)
            for imported, names, dots in does.imports:
                self.describe(_imported(function, imported, names, dots))
            return does.digest + self.describe([function.__defaults__, function.__kwdefaults__])

        if not is_statelab(module):
            self.files[code.co_filename] = module
        self._add(name, _Body(body), function)
        return [name, does.digest if code.co_name == "<lambda>" else ""]

    def _class(self, kind: type) -> str:
        if issubclass(kind, Study):
            self._namespaces[id(kind)] = kind
            return "study"
        for base in kind.__mro__:
            if not _in_library(base.__module__):
                name, members = _prefix(base.__module__) + base.__qualname__, dict(_members(base))
                self._add(name, [*members, *base.__bases__], base)
                for member, value in members.items():
                    self._add(f"{name}.{member}", value)
        return kind.__qualname__

    def _follow(self, namespace: Any) -> None:
        if isinstance(namespace, ModuleType):
            scopes: list[Any] = [(_prefix(namespace.__name__), vars(namespace))]
        else:
            kind = namespace if isinstance(namespace, type) else type(namespace)
            owners = [base for base in kind.__mro__ if not _in_library(base.__module__)]
            scopes = [(f"{_prefix(b.__module__)}study.", vars(b)) for b in owners]
            scopes += [] if namespace is kind else [("study.", vars(namespace))]
        wanted = self.attributes - (set() if isinstance(namespace, ModuleType) else _HOOKS)
        for prefix, scope in scopes:
            for name in wanted & scope.keys():
                self._add(prefix + name, scope[name])

    def _add(self, name: str, value: Any, identity: Any = None) -> None:
        identity = value if identity is None else identity
        key = f"{name} {identity is value}", id(identity)
        if key not in self._seen:
            self._seen[key] = identity  # held, so that no other object gets its id
            self._waiting.append((name, value))


@dataclasses.dataclass(frozen=True)
class _Body:
    """A function's own code, as against a mention of the function."""

    read: Callable[[], str]


def array_digest(array: np.ndarray) -> str:
    return f"{array.dtype}{array.shape}{hashlib.sha256(array.tobytes()).hexdigest()}"


def fields_of(value: Any) -> dict[str, Any]:
    """Without a library's defaults, since it may gain fields between versions."""
    library = _in_library(type(value).__module__)
    found = {field: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    return {
        field.name: item
        for field, item in found.items()
        if field.name != "parent" and not (library and item is field.default)
    }


def _members(kind: type) -> Iterator[tuple[str, Any]]:
    for name, value in vars(kind).items():
        generated = name == "__init__" and dataclasses.is_dataclass(kind)
        special = name.startswith("__") and name not in _SPECIAL_METHODS
        if not (generated or special or name in _BOOKKEEPING):
            yield name, value


def _closure(function: FunctionType) -> Iterator[tuple[str, Any]]:
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # not yet assigned
            yield name, cell.cell_contents


def _imported(function: Any, module: str, names: Any, dots: int) -> Any:
    """What an import inside a function would give, unless that is a library."""
    top = module.partition(".")[0]
    with contextlib.suppress(ImportError):
        found = None if dots or top in sys.modules else importlib.util.find_spec(top)
        if not (found and is_library(top, found.origin)):
            importer = function.__builtins__["__import__"]
            return importer(module, function.__globals__, None, names, dots)
    return None


def _in_library(name: str, module: ModuleType | None = None) -> bool:
    scope = getattr(module or sys.modules.get(name), "__dict__", {})
    return is_library(name, scope.get("__file__") or next(iter(scope.get("__path__", ())), None))


def _prefix(module: str) -> str:
    """The user's names leave out their module, so that code may move between files."""
    return f"{module}:" if is_statelab(module) else ""
