"""The files that travel to a cluster: the packages as they stand, and the user's own."""

import dataclasses
import gzip
import hashlib
import importlib.metadata
import io
import itertools
import re
import sys
import tarfile
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePath

from packaging.requirements import Requirement

from statelab.launch.errors import InputError
from statelab.launch.request import Request

ARCHIVE = "code.tar.gz"
PYTHON_VERSION = f"{sys.version_info.major}.{sys.version_info.minor}"

_ROOT = Path(__file__).parents[3]  # a checkout or site-packages
_PACKAGES = ("ncr", "ssm_hybrid", "statelab")
# Only what the packages are made of, so that a key or a result left among them stays behind.
_SUFFIXES = {".py", ".typed", ".sh", ".jinja"}
_CLOUD_HOST = {"sys_platform": "linux", "platform_system": "Linux", "platform_machine": "x86_64"}


@dataclasses.dataclass(frozen=True)
class Shipment:
    """A run and its files. Unpacked, the files are a directory in which `-m statelab` works."""

    request: Request
    files: dict[str, bytes]

    @classmethod
    def gather(cls, request: Request, include: Iterable[str] = ()) -> "Shipment":
        """Call this after `make_plan`, which imports the user's files."""
        version = importlib.metadata.version("statelab")
        metadata = f"Metadata-Version: 2.1\nName: statelab\nVersion: {version}\n"
        files = dict(_package_files())
        files[f"statelab-{version}.dist-info/METADATA"] = metadata.encode()
        own = [Path(file) for file in _own_files(request).values()]
        named = [(path.name, path) for path in [*own, *map(Path, include)]]
        for name, path in [*named, *_imported_neighbours(own)]:
            content = path.read_bytes()
            if files.setdefault(f"user/{name}", content) != content:
                raise InputError(f"two different files to ship are called {name}; rename one")
        return cls(request, files)

    def with_requirements(self, extra: str, pip: Iterable[str]) -> "Shipment":
        """Add what start.sh needs to build an environment on a bare cloud host."""
        requirements = "".join(f"{line}\n" for line in [*_pinned(extra, "gcs"), *pip])
        setup = {"requirements.txt": requirements, "python-version.txt": f"{PYTHON_VERSION}\n"}
        return Shipment(self.request, self.files | {k: v.encode() for k, v in setup.items()})

    def arguments(self, root: str | Path = "") -> list[str]:
        """The words after `statelab run` where the files are unpacked in `root`."""
        moved: dict = {
            field: str(PurePath(root, "user", Path(path).name))
            for field, path in _own_files(self.request).items()
        }
        return dataclasses.replace(self.request, **moved).arguments()

    def fingerprint(self, *settings: object) -> str:
        """Equal for two launches when their files, arguments and `settings` are."""
        identity = repr((sorted(self.files.items()), self.arguments(), settings))
        return hashlib.sha256(identity.encode()).hexdigest()[:10]

    def name(self, suffix: str) -> str:
        """A name that Slurm, Cloud TPU and Kubernetes all accept, with room for pod suffixes."""
        study = re.sub("[^a-z0-9]+", "-", Path(self.request.study).stem.lower())[:20]
        return "-".join(filter(None, ["statelab", study.strip("-"), suffix]))

    def archive(self) -> bytes:
        buffer = io.BytesIO()
        with tarfile.open(fileobj=buffer, mode="w") as tar:
            for name, content in sorted(self.files.items()):
                member = tarfile.TarInfo(name)
                member.size = len(content)
                tar.addfile(member, io.BytesIO(content))
        return gzip.compress(buffer.getvalue(), mtime=0)

    def describe(self, destination: str | Path, *shown: str) -> str:
        """Comment lines that say what is shipped, with the text of the files in `shown`."""
        own = [name for name in self.files if name.startswith("user/")]
        lines = [f"{destination} gets {', '.join([*_PACKAGES, *own])} ({len(self.files)} files)"]
        for name in shown:
            lines += ["", f"--- {name}", *self.files[name].decode().splitlines()]
        return "".join(f"# {line}".rstrip() + "\n" for line in "\n".join(lines).splitlines())


def _own_files(request: Request) -> dict[str, str]:
    study = request.study if request.study.endswith(".py") else None
    return {k: path for k, path in {"study": study, "config": request.config}.items() if path}


def _imported_neighbours(files: list[Path]) -> Iterator[tuple[str, Path]]:
    """The modules that have been imported from the folders of `files`."""
    folders = {file.resolve().parent for file in files}
    for module, loaded in list(sys.modules.items()):
        stem = module.replace(".", "/")
        for folder, name in itertools.product(folders, [f"{stem}.py", f"{stem}/__init__.py"]):
            beside = getattr(loaded, "__dict__", {}).get("__file__") == str(folder / name)
            if beside and module.partition(".")[0] not in _PACKAGES:
                yield name, folder / name


def _package_files() -> Iterator[tuple[str, bytes]]:
    for package in _PACKAGES:
        for path in (_ROOT / package).rglob("*"):
            name = path.relative_to(_ROOT).as_posix()
            if path.suffix in _SUFFIXES and "/." not in name and path.is_file():
                yield name, path.read_bytes()


def _pinned(*extras: str) -> Iterator[str]:
    """Our requirements, held at the versions installed here so a restart gets the same ones."""
    for needed in map(Requirement, importlib.metadata.requires("statelab") or []):
        marker, needed.marker = needed.marker, None
        if not marker or any(marker.evaluate(_CLOUD_HOST | {"extra": e}) for e in extras):
            if installed := next(iter(importlib.metadata.distributions(name=needed.name)), None):
                needed.specifier &= f"=={installed.version.partition('+')[0]}"
            yield str(needed)
