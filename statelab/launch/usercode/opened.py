"""Watches which files code opens, other than the system's and libraries'."""

import contextlib
import functools
import itertools
import os
import re
import site
import sys
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import platformdirs

Watcher = Callable[[Path, bool], None]
"""Gets a file and whether it may be written, before it is opened."""

_SYSTEM = "dev", "etc", "proc", "sys", "usr/lib", "usr/local", "usr/share"
_watchers: list[Watcher] = []


@contextlib.contextmanager
def watching(watcher: Watcher) -> Iterator[None]:
    _listen()
    _watchers.append(watcher)
    try:
        yield
    finally:
        _watchers.remove(watcher)


def calling_files() -> Iterator[str]:
    """From the inside out, as far as an import or a traceback's search for source lines."""
    files = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe()))
    return itertools.takewhile(
        lambda file: not re.search("^<frozen importlib|linecache", file), files
    )


@functools.cache  # a hook cannot be removed
def _listen() -> None:
    tools = sys.prefix, sys.base_prefix, site.getuserbase(), platformdirs.user_cache_dir()
    everywhere = [*(f for f in tools if f != "/usr"), *(f"/{folder}" for folder in _SYSTEM)]

    def hook(event: str, arguments: tuple[Any, ...]) -> None:
        if event != "open" or not _watchers or isinstance(arguments[0], int):
            return
        path = Path(os.fsdecode(arguments[0])).absolute()
        settings = path.is_relative_to(Path.home()) and "/." in str(path).replace("/../", "/")
        if not (settings or any(map(path.is_relative_to, everywhere))):
            _watchers[-1](path, bool(arguments[2] & (os.O_WRONLY | os.O_RDWR)))

    sys.addaudithook(hook)
