"""The files that travel to a cluster: the packages as they stand, and the user's own."""

import dataclasses
import gzip
import hashlib
import io
import json
import re
import tarfile
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path, PurePath

from statelab.data.files import files_under
from statelab.launch.clusters.data import DOWNLOADS
from statelab.launch.errors import InputError
from statelab.launch.planning.request import Request
from statelab.launch.training.grouping import readable
from statelab.launch.usercode.owners import PACKAGES
from statelab.launch.usercode.project import Project
from statelab.launch.workdir.versions import commit_of, package_files, statelab_version

ARCHIVE = "code.tar.gz"


@dataclasses.dataclass(frozen=True)
class Shipment:
    """A run and its files. Unpacked, the files are a directory in which `-m statelab` works."""

    request: Request
    files: dict[str, bytes]
    data: dict[str, Path]  # files that may be too large to hold in `files`
    included: Sequence[Path] = ()
    notes: Sequence[str] = ()  # for a dry run

    @classmethod
    def gather(
        cls, request: Request, project: Project | None = None, include: Iterable[str] = ()
    ) -> "Shipment":
        """`project` is the plan's, which has imported the user's files."""
        own = [Path(file) for file in own_files(request).values()]
        about, version = "statelab-0.dist-info", statelab_version()
        files = dict(package_files())
        files[f"{about}/METADATA"] = (
            f"Metadata-Version: 2.1\nName: statelab\nVersion: {version}\n".encode()
        )
        files[f"{about}/COMMIT"] = (commit_of(own[0].parent if own else Path()) or "").encode()
        neighbours = (
            [(place, source.code) for place, source in project.neighbours()] if project else []
        )
        for name, code in [*((path.name, path.read_bytes()) for path in own), *neighbours]:
            if files.setdefault(f"user/{name}", code) != code:
                raise _clash(name)
        shipment = cls(request, files, {}, list(map(Path, include)))
        for path in shipment.included:
            shipment = shipment.with_data(
                {path.resolve().name if path.is_dir() else path.name: path}
            )
        return shipment

    def with_data(self, places: Mapping[str, Path]) -> "Shipment":
        """Add files or folders at these places among the user's."""
        data = dict(self.data)
        for place, path in places.items():
            for name, file in files_under(f"user/{place}", path):
                if name in self.files:
                    same = self.files[name] == file.read_bytes()
                else:
                    same = data.setdefault(name, file.absolute()).samefile(file)
                if not same:
                    raise _clash(name.removeprefix("user/"))
        return dataclasses.replace(self, data=data)

    def with_files(self, texts: Mapping[str, str]) -> "Shipment":
        encoded = {name: text.encode() for name, text in texts.items()}
        return dataclasses.replace(self, files=self.files | encoded)

    def inlined(self) -> "Shipment":
        """With the data among the files."""
        read = {name: path.read_bytes() for name, path in self.data.items()}
        return dataclasses.replace(self, files=self.files | read, data={})

    @property
    def data_bytes(self) -> int:
        return sum(path.stat().st_size for path in self.data.values())

    @property
    def uploads(self) -> dict[str, Path]:
        """The data, by its addresses in the bucket."""
        addresses = json.loads(self.files.get(DOWNLOADS, "{}"))
        return {address: self.data[name] for name, address in addresses.items()}

    @property
    def in_cloud(self) -> bool:
        """Whether it goes to bare hosts, which share no files or packages with this machine."""
        return "requirements.txt" in self.files

    @property
    def requirements(self) -> list[str]:
        return self.files["requirements.txt"].decode().splitlines()

    def remote_request(self, root: Path | None = None) -> Request:
        """The request where the files are unpacked in `root`, or else from among the user's."""
        moved: dict = {
            field: str(PurePath(root / "user" if root else "", Path(path).name))
            for field, path in own_files(self.request).items()
        }
        return dataclasses.replace(self.request, **moved)

    def arguments(self, root: Path | None = None) -> list[str]:
        """The words after `statelab run`."""
        return self.remote_request(root).arguments()

    def unpack(self, root: Path, only: str = "") -> None:
        (root / "user").mkdir(parents=True)
        for name, content in (self.files | self.data).items():
            if name.startswith(only):
                (path := root / name).parent.mkdir(parents=True, exist_ok=True)
                path.symlink_to(content) if isinstance(content, Path) else path.write_bytes(content)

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
        own = dict.fromkeys("/".join(n.split("/")[:2]) for n in self.files if n.startswith("user/"))
        lines = [*self.notes, ""]
        lines += [f"{destination} gets {', '.join([*PACKAGES, *own])} ({len(self.files)} files)"]
        if self.data:
            size, folder = readable(self.data_bytes), f"{self.request.workdir}/launch/data"
            lines += [f"{folder} gets {len(self.data)} files ({size}), which each host downloads"]
        for name in shown:
            lines += ["", f"--- {name}", *self.files[name].decode().splitlines()]
        return commented(lines)


def commented(lines: Iterable[str]) -> str:
    """A line break in a user's text stays inside the comment."""
    return "".join(f"# {line}".rstrip() + "\n" for line in "\n".join(lines).splitlines())


def _clash(name: str) -> InputError:
    return InputError(f"two different files to ship are called {name}; rename one")


def own_files(request: Request) -> dict[str, str]:
    study = request.study if request.study.endswith(".py") else None
    return {k: path for k, path in {"study": study, "config": request.config}.items() if path}
