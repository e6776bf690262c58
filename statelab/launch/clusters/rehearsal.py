"""Plans a run from its shipment alone, as the cluster will, to find what would be missing there."""

import ast
import contextlib
import importlib.util
import itertools
import os
import sys
import tempfile
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from pathlib import Path
from unittest import mock

from statelab.data.files import is_remote
from statelab.launch.claiming import compare
from statelab.launch.clusters import requirements
from statelab.launch.clusters.accelerators import Hardware
from statelab.launch.clusters.preview import preview
from statelab.launch.clusters.shipment import Shipment, own_files
from statelab.launch.errors import InputError
from statelab.launch.planning.inheritance import first_plan, new_keys, standing_values
from statelab.launch.planning.mixers import require_sound_mixers
from statelab.launch.planning.plan import Plan
from statelab.launch.provenance.fingerprint import Fingerprinter
from statelab.launch.usercode import trust
from statelab.launch.usercode.opened import calling_files, watching
from statelab.launch.usercode.owners import PACKAGES
from statelab.launch.workdir.store import Workdir, require_plain_path

BUCKET_SECONDS = 15.0


def rehearse(shipment: Shipment, hardware: Hardware) -> list[str]:
    """Refuse what the run would. Returns lines that say how it will use the hardware."""
    with tempfile.TemporaryDirectory(prefix="statelab-") as folder:
        root = Path(folder).resolve()
        shipment.unpack(root, only="user/")
        request = shipment.remote_request(root)
        with _without_users_folders(shipment):
            _require_imports(shipment, root / "user")
            with _as_on_host(shipment, root / "user"):
                try:
                    plan = first_plan(request)
                    with plan.project.active():
                        require_sound_mixers(job.cell.model for job in plan.jobs)
                        for job in plan.jobs:
                            plan.study.rehearse(job.cell, job.config)
                        lines = preview(plan, request, hardware)
                        unsure = _known_only_there(plan, root, shipment.in_cloud)
                        return lines + _check_workdir(plan, unsure)
                except (FileNotFoundError, ModuleNotFoundError) as error:
                    raise _missing(getattr(error, "filename", None) or error) from error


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
def _without_users_folders(shipment: Shipment) -> Iterator[None]:
    folders = {Path(file).resolve().parent for file in own_files(shipment.request).values()}
    inherited = os.environ.get("PYTHONPATH", "").split(os.pathsep) * (not shipment.in_cloud)
    kept = [entry for entry in sys.path if entry in inherited or Path(entry) not in folders]
    with mock.patch.object(sys, "path", kept):
        yield


def _require_imports(shipment: Shipment, user: Path) -> None:
    """Imports inside functions count too, since `measure` cannot be rehearsed."""
    own = list(map(Path, own_files(shipment.request).values()))
    reached, outside = [file.name for file in own], set()
    for file in reached:  # which grows
        trust.remember(code := (user / file).read_bytes())  # so that the report opens here
        for name in _imports(code):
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
    linked = {path.resolve() for path in shipment.data.values()}

    def refuse_local_files(path: Path, _: bool) -> None:
        asked = any(Path(file).is_relative_to(user) for file in calling_files())
        if asked and path not in linked and not path.is_relative_to(user) and path.is_file():
            raise _missing(path)

    with contextlib.ExitStack() as stack:
        if shipment.in_cloud:
            stack.enter_context(contextlib.chdir(user))
            stack.enter_context(watching(refuse_local_files))
        yield


def _check_workdir(plan: Plan, unsure: set[str]) -> list[str]:
    """A launch needs no access to the bucket, so one that cannot be read is only noted."""
    require_plain_path(path := plan.workdir)
    outcome: Future = Future()

    def check() -> None:
        try:
            outcome.set_result(Workdir(path).begun())
        except Exception as error:
            outcome.set_exception(error)

    unchecked = f"{path} was not checked for another run's files"
    if is_remote(path) and not importlib.util.find_spec("gcsfs"):
        return [f"{unchecked}: that needs the gcs extra."]
    threading.Thread(target=check, daemon=True).start()  # offline, the client retries for minutes
    try:
        saved = outcome.result(BUCKET_SECONDS if is_remote(path) else None)
    except Exception as error:
        if isinstance(error, InputError) or not is_remote(path):
            raise
        return [f"{unchecked}: {str(error) or 'it did not answer'}"]
    if saved and not standing_values(plan, saved):  # or else the cluster's plan will differ
        Workdir(path).merged(plan.manifest(), unsure | new_keys(plan, saved))
        reader = Fingerprinter(plan.study, plan.project)
        found = [None] * len(plan.jobs) if unsure else reader.take(plan.jobs)
        for comparison in compare(plan, Workdir(path), saved, plan.jobs, found, unsure):
            comparison.require_same(trying=False)
    return []
