"""Copies of the user's modules, in a folder named by their content."""

import hashlib
import re
from collections.abc import Mapping

from statelab.data.files import read_json, write_file, write_json
from statelab.launch.errors import InputError
from statelab.launch.usercode.project import Source, module_name
from statelab.launch.workdir.store import Workdir, digest

INDEX = "index.json"


def keep(workdir: Workdir, study_file: str | None, sources: Mapping[str, Source]) -> str | None:
    """Returns the folder's name. Keeping the same code again repairs a damaged copy."""
    if not sources:
        return None
    modules = {name: {"file": s.file, "sha256": _hash(s.code)} for name, s in sources.items()}
    index = {"study_file": study_file, "modules": modules}
    folder = workdir.path / "code" / digest(index)
    for name, source in sources.items():
        write_file(folder / f"{name}.py", source.code)
    write_json(folder / INDEX, index)
    return folder.name


def kept(workdir: Workdir, name: str | None) -> tuple[str | None, dict[str, Source]]:
    """The study's file and each module. Format 1 has no name, and a copy of that file alone."""
    if name is None:
        file, copy = workdir.manifest().study_file, workdir.path / "cells" / "study.py"
        if not (file and copy.exists()):
            return file, {}
        return file, {module_name(file): Source(file, copy.read_bytes())}
    folder, sources = workdir.path / "code" / name, {}
    if not (folder / INDEX).exists():
        raise InputError(f"{folder} is missing; run the study in this workdir again to restore it")
    index = read_json(folder / INDEX)
    for module, about in index["modules"].items():
        copy = folder / f"{re.sub(r'[/\\]', '_', module)}.py"
        code = copy.read_bytes() if copy.exists() else None
        if code is None or _hash(code) != about["sha256"]:
            raise InputError(
                f"{copy} is damaged; run the study in this workdir again to restore it"
            )
        sources[module] = Source(about["file"], code)
    return index["study_file"], sources


def _hash(code: bytes) -> str:
    return hashlib.sha256(code).hexdigest()
