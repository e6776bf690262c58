"""Plans a run from its shipment alone, as the cluster will, to find what would be missing there."""

import ast
import contextlib
import functools
import importlib.util
import itertools
import os
import site
import sys
import tempfile
import threading
import traceback
from collections.abc import Iterator
from concurrent.futures import Future
from pathlib import Path
from types import FrameType
from typing import Any
from unittest import mock

import platformdirs

from statelab.data.files import is_remote
from statelab.launch.clusters import requirements
from statelab.launch.clusters.accelerators import Hardware
from statelab.launch.clusters.preview import preview
from statelab.launch.clusters.shipment import PACKAGES, Shipment, imported_neighbours, own_files
from statelab.launch.errors import InputError
from statelab.launch.planning.plan import Plan, make_plan
from statelab.launch.workdir.store import Manifest, Workdir, require_plain_path

BUCKET_SECONDS = 15.0

_watched: list[tuple[Path, set[Path]]] = []  # a folder of user's code, and large files linked to


def rehearse(shipment: Shipment, hardware: Hardware) -> list[str]:
    """Refuse what the run would. Returns lines that say how it will use the hardware."""
    with tempfile.TemporaryDirectory(prefix="statelab-") as folder:
        root = Path(folder).resolve()
        shipment.unpack(root, only="user/")
        request = shipment.remote_request(root)
        with _without_users_folders(shipment, root / "user"):
            _require_imports(shipment, root / "user")
            with _as_on_host(shipment, root / "user"):
                try:
                    plan = make_plan(request)
                    lines = preview(plan, request, hardware)
                except (FileNotFoundError, ModuleNotFoundError) as error:
                    raise _missing(getattr(error, "filename", None) or error) from error
    unsure = _known_only_there(plan, root, shipment.in_cloud)
    return lines + _check_workdir(plan.workdir, plan.manifest(request), unsure)


def _known_only_there(plan: Plan, root: Path, in_cloud: bool) -> set[str]:
    """Paths beside the study's file; and without data of the user's, a digest of the host's own."""
    keys = plan.study.data_keys
    hosts_data = in_cloud and not any(job.config[key] for job in plan.jobs for key in keys)
    return {
        key
        for values in (plan.settings, *(job.entry.definition for job in plan.jobs))
        for key, value in values.items()
        if str(root) in str(value) or (hosts_data and key.endswith(".digest"))
    }


def _missing(what: object) -> InputError:
    return InputError(
        f"{what} would be missing on the cluster. Ship it with --include, and open it beside the "
        "study's file or through a setting"
    )


@contextlib.contextmanager
def _without_users_folders(shipment: Shipment, unpacked: Path) -> Iterator[None]:
    def forget(folders: set[Path]) -> None:
        for module, _, _ in imported_neighbours(folders):
            del sys.modules[module]

    folders = {Path(file).resolve().parent for file in own_files(shipment.request).values()}
    forget(folders)
    inherited = os.environ.get("PYTHONPATH", "").split(os.pathsep) * (not shipment.in_cloud)
    kept = [entry for entry in sys.path if entry in inherited or Path(entry) not in folders]
    try:
        with mock.patch.object(sys, "path", kept):
            yield
    finally:
        forget({unpacked})


def _require_imports(shipment: Shipment, user: Path) -> None:
    """Imports inside functions count too, since `measure` cannot be rehearsed."""
    own = list(map(Path, own_files(shipment.request).values()))
    reached, outside = [file.name for file in own], set()
    for file in reached:  # which grows
        for name in _imports((user / file).read_bytes()):
            top, *inner = name.split(".")
            if top in (*sys.stdlib_module_names, *PACKAGES):
                continue
            stems = itertools.accumulate([top, *inner], "{}/{}".format)
            for module in (stem + end for stem in stems for end in (".py", "/__init__.py")):
                if (user / module).exists():
                    reached += [module] * (module not in reached)
                elif beside := [f.parent / module for f in own if (f.parent / module).exists()]:
                    raise _missing(beside[0])
            if not (user / top).is_dir() and f"{top}.py" not in reached:
                outside.add(top)
    if not outside:
        return
    if shipment.in_cloud:
        absent = requirements.absent(sorted(outside), shipment.requirements)
    else:
        absent = [module for module in sorted(outside) if not importlib.util.find_spec(module)]
    if absent:
        remedy = "name its package with --pip" if shipment.in_cloud else "install it"
        raise InputError(f"the module {absent[0]} would be missing on the cluster; {remedy}")


def _imports(source: bytes) -> Iterator[str]:
    """Not those under `try` or `if`, which the code may well do without."""

    def walk(node: ast.AST) -> Iterator[str]:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            yield from (node.module, *(f"{node.module}.{alias.name}" for alias in node.names))
        elif not isinstance(node, ast.Try | ast.If):
            for child in ast.iter_child_nodes(node):
                yield from walk(child)

    return walk(ast.parse(source))


@contextlib.contextmanager
def _as_on_host(shipment: Shipment, user: Path) -> Iterator[None]:
    """A cloud host works in the shipped folder, and has none of this machine's other files."""
    with contextlib.ExitStack() as stack:
        if shipment.in_cloud:
            stack.enter_context(contextlib.chdir(user))
        if shipment.in_cloud and own_files(shipment.request):
            _watch_files()
            _watched.append((user, {path.resolve() for path in shipment.data.values()}))
            stack.callback(_watched.pop)
        yield


@functools.cache  # a hook cannot be removed
def _watch_files() -> None:
    tools = sys.prefix, sys.base_prefix, site.getuserbase(), platformdirs.user_cache_dir()
    everywhere = [*tools, *(f"/{top}" for top in ("dev", "etc", "proc", "sys", "usr"))]

    def refuse_local_files(event: str, arguments: tuple[Any, ...]) -> None:
        if event != "open" or not _watched or isinstance(arguments[0], int):
            return
        (user, linked), path = _watched[-1], Path(os.fsdecode(arguments[0])).absolute()
        ours = path in linked or any(map(path.is_relative_to, [str(user), *everywhere]))
        settings = path.is_relative_to(Path.home()) and "/." in str(path)  # a library's own
        if not ours and not settings and path.is_file() and _asked_for_by(user, sys._getframe()):
            raise _missing(path)

    sys.addaudithook(refuse_local_files)


def _asked_for_by(user: Path, frame: FrameType) -> bool:
    """Whether the user's code led here, other than by an import or a traceback's source lines."""
    for caller, _ in traceback.walk_stack(frame):
        file = caller.f_code.co_filename
        if file.startswith("<frozen importlib") or Path(file).name == "linecache.py":
            return False
        if Path(file).is_relative_to(user):
            return True
    return False


def _check_workdir(path: str, wanted: Manifest, unsure: set[str]) -> list[str]:
    """A launch needs no access to the bucket, so one that cannot be read is only noted."""
    require_plain_path(path)
    outcome: Future = Future()

    def check() -> None:
        try:
            outcome.set_result(Workdir(path).merged(wanted, unsure))
        except Exception as error:
            outcome.set_exception(error)

    unchecked = f"{path} was not checked for another run's files"
    if is_remote(path) and not importlib.util.find_spec("gcsfs"):
        return [f"{unchecked}: that needs the gcs extra."]
    threading.Thread(target=check, daemon=True).start()  # offline, the client retries for minutes
    try:
        outcome.result(BUCKET_SECONDS if is_remote(path) else None)
    except Exception as error:
        if isinstance(error, InputError) or not is_remote(path):
            raise
        return [f"{unchecked}: {str(error) or 'it did not answer'}"]
    return []
