"""A user's modules, run afresh from their source and kept out of `sys.modules`.

Python's own import would hand a second study the first one's `nets.py`, and would miss an edit.
"""

import builtins
import contextlib
import importlib.util
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any, NamedTuple

from statelab.launch.errors import InputError
from statelab.launch.usercode import trust
from statelab.launch.usercode.owners import is_library, is_statelab


class Source(NamedTuple):
    file: str  # where it lay when it first ran
    code: bytes


class Untrusted(InputError):
    def __init__(self, file: str) -> None:
        super().__init__(
            f"opening this workdir would run {Path(file).name}, which you have not run before; "
            "read the workdir's copy, then add --trust, or trust=True in Python"
        )


class Project:
    """`kept` modules stand in for files on disk. Unless `trusting`, only known code runs."""

    def __init__(self, kept: Mapping[str, Source] | None = None, trusting: bool = True) -> None:
        self.kept, self.trusting = dict(kept or {}), trusting
        self.sources: dict[str, Source] = {}  # of each module that has run
        self.folders: list[Path] = []
        self._modules: dict[str, ModuleType | None] = {}
        self._added_paths: list[str] = []  # to `sys.path`, by the modules themselves

    def run(self, file: str) -> ModuleType:
        """Run a file as a module that can import its neighbours."""
        path, name = Path(file).resolve(), module_name(file)
        if name not in self.kept and not (path.is_file() and path.suffix == ".py"):
            raise InputError(f"{file} is not a Python file")
        self.folders += [path.parent] * (path.parent not in self.folders)
        if self.trusting and name not in self.kept:
            trust.remember(os.fsencode(path))
        with self.active():
            spec = self._spec(name, str(path))
            module = sys.modules[name] = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(module)  # type: ignore[union-attr]
        sys.modules[name] = module  # for pickle; this name can hide no other module
        return module

    def neighbours(self) -> Iterator[tuple[str, Source]]:
        """The modules that were imported from the project's folders, with their places there."""
        for name, source in self.sources.items():
            stem = name.replace(".", "/")
            for place in f"{stem}.py", f"{stem}/__init__.py":
                if any(Path(source.file) == folder / place for folder in self.folders):
                    yield place, source

    def portable(self, text: str) -> str:
        """A path that stays the same when the project moves."""
        folder = str(self.folders[0]) if self.folders and self.folders[0].name else None
        return text.replace(folder, "<project>") if folder else text

    def located(self, text: str) -> str:
        return text.replace("<project>", str(self.folders[0])) if self.folders else text

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """Meanwhile, `import` finds this project's modules."""
        if self in sys.meta_path or not self.folders:
            yield
            return
        ours = {path.stem for f in self.folders for path in f.glob("*")}
        ours |= {name.partition(".")[0] for name in (*self.kept, *self._modules)}
        hidden = {
            name: sys.modules.pop(name)
            for name in list(sys.modules)
            if (top := name.partition(".")[0]) in ours and not self._installed(top)
        }
        paths = sys.path.copy()
        sys.modules.update({name: module for name, module in self._modules.items() if module})
        sys.path += self._added_paths
        sys.meta_path.insert(0, self)
        importlib.invalidate_caches()
        try:
            yield
        finally:
            sys.meta_path.remove(self)
            self._modules = {name: sys.modules.pop(name, None) for name in self._modules}
            self._added_paths = [entry for entry in sys.path if entry not in paths]
            sys.path[:] = paths
            sys.modules.update(hidden)

    def find_spec(self, name: str, path: Sequence[str] | None, target: Any = None) -> Any:
        top = name.partition(".")[0]
        if top not in self._modules and (name != top or self._installed(top)):
            return None
        if name in self.kept:
            return self._spec(name, self.kept[name].file)
        found = PathFinder.find_spec(name, path or [*map(str, self.folders), *sys.path])
        if found and isinstance(found.loader, SourceFileLoader):
            return self._spec(name, found.loader.path)
        if found and found.origin:  # compiled
            if not self.trusting:
                raise Untrusted(found.origin)
            return found
        if not found and not any(kept.startswith(f"{name}.") for kept in self.kept):
            return None
        self._modules[name], namespace = None, ModuleSpec(name, None, is_package=True)
        namespace.submodule_search_locations = list(
            (found and found.submodule_search_locations) or ()
        )
        return namespace

    def _installed(self, top: str) -> bool:
        """Libraries come first, so that a user's `random.py` cannot break them."""
        if is_statelab(top) or is_library(top, None) or top == "__main__":
            return True
        found = PathFinder.find_spec(top)
        places = (found.submodule_search_locations or [str(found.origin)]) if found else []
        return any(is_library(top, place) for place in places)

    def _spec(self, name: str, file: str) -> ModuleSpec:
        self._modules[name] = None
        spec = importlib.util.spec_from_file_location(name, file, loader=_Loader(self, name, file))
        assert spec
        return spec

    def import_(self, *args: Any, **kwargs: Any) -> ModuleType:
        with self.active():
            return builtins.__import__(*args, **kwargs)


class _Loader(SourceFileLoader):
    def __init__(self, project: Project, name: str, file: str) -> None:
        super().__init__(name, file)
        self.project = project

    def get_code(self, name: str) -> CodeType:
        source = self.project.kept.get(name) or Source(self.path, self.get_data(self.path))
        if not self.project.trusting and not trust.known(source.code):
            raise Untrusted(source.file)
        trust.remember(source.code)
        self.project.sources[name] = source
        return compile(source.code, source.file, "exec", dont_inherit=True)

    def exec_module(self, module: ModuleType) -> None:
        # So that an import inside a function finds the same project, whenever it is called.
        vars(module)["__builtins__"] = vars(builtins) | {"__import__": self.project.import_}
        super().exec_module(module)


def module_name(file: str) -> str:
    return f"statelab_user_{Path(file).resolve().stem.replace('.', '_')}"
