"""Refuses to add to seeds that other code made."""

import contextlib
import dataclasses
import itertools
import shlex
from collections.abc import Collection, Iterator
from pathlib import Path

from etils import epath

from statelab.data.files import file_digest, in_parallel
from statelab.launch.errors import InputError
from statelab.launch.planning.plan import Job, Plan
from statelab.launch.provenance import trials
from statelab.launch.provenance.changes import Changes, between
from statelab.launch.provenance.fingerprint import Fingerprint
from statelab.launch.usercode.opened import calling_files, watching
from statelab.launch.usercode.project import Project
from statelab.launch.workdir.store import Entry, Workdir, result_in


@dataclasses.dataclass(frozen=True)
class Comparison:
    """A saved cell beside the job that would now stand for it."""

    plan: Plan
    workdir: Workdir
    saved: Entry
    job: Job
    changes: Changes
    results: dict[int, dict]  # of its finished seeds

    @classmethod
    def of(
        cls,
        plan: Plan,
        workdir: Workdir,
        saved: Entry,
        job: Job,
        fingerprint: Fingerprint | None,
        ignored: Collection[str] = (),
    ) -> "Comparison":
        there = saved, Fingerprint.saved(workdir, saved.fingerprint)
        changes = between(there, (job.entry, fingerprint), ignored)
        found = in_parallel(lambda seed: result_in(workdir.folder(saved, seed)), saved.seeds)
        results = {seed: result for seed, result in zip(saved.seeds, found, strict=True) if result}
        return cls(plan, workdir, saved, job, changes, results)

    def require_same(self, trying: bool = True) -> None:
        """Without `trying`, nothing is computed, and what is unsure passes."""
        measured = bool(self.results) or self.workdir.has_only_its_table()
        if not (measured or self.workdir.has_checkpoints(self.saved)):
            return
        if found := self.changes.schedule + self.training(trying):
            longer = found == self.changes.schedule and self.job.entry.steps > self.saved.steps
            raise self._refusal("trained", found, reusable=longer)
        if measured and (found := self._measuring(trying)):
            raise self._refusal("measured", found, reusable=True)

    def training(self, trying: bool = True) -> list[str]:
        if self.changes.training or not (self.changes.unsure_training and trying and self.results):
            return self.changes.training
        return trials.training(self.job, *self._sample())

    def _measuring(self, trying: bool) -> list[str]:
        read = {
            pair for result in self.results.values() for pair in result.get("files", {}).items()
        }
        files = [(Path(self.plan.project.located(name)), found) for name, found in sorted(read)]
        edited = [file for file, found in files if file.is_file() and file_digest(file) != found]
        found = self.changes.measuring + [f"{file} has changed" for file in edited]
        if found or not (self.changes.unsure_measuring and trying and self.results):
            return found
        return trials.measuring(self.plan.study, self.job, *self._sample())

    def _sample(self) -> tuple[int, epath.Path]:
        """A diverged seed gives NaN under any code."""
        diverged = {"metric": "diverged", "value": 1}
        seed = min(self.results, key=lambda seed: diverged in self.results[seed]["rows"])
        return seed, self.workdir.folder(self.saved, seed)

    def _refusal(self, verb: str, found: list[str], reusable: bool) -> InputError:
        path, what = self.workdir.path, "; ".join(list(dict.fromkeys(found))[:3])
        return InputError(
            f"{self.saved.name} in {path} was {verb} by other code or data ({what}). "
            + self.plan.study.after_edit * (not (reusable and self.job.cell.recipe))
            + remedy(self.plan, self.workdir, reusable)
        )


def remedy(plan: Plan, workdir: Workdir, reusable: bool) -> str:
    names = (workdir.path.parent / f"{workdir.path.name}-{n}" for n in itertools.count(2))
    new = str(next(name for name in names if not name.exists()))
    old = (plan.request.source or str(workdir.path)) if reusable else None
    aim = "To keep its trained seeds" if reusable else "To train afresh"
    if plan.from_object:
        return f"{aim}, pass workdir={new!r}" + f", source={old!r}" * bool(old)
    words = dataclasses.replace(plan.request, workdir=new, source=old).arguments()
    return f"{aim}, run: {shlex.join(['statelab', 'run', *words])}"


@contextlib.contextmanager
def files_read(project: Project, workdir: Workdir, caller: str) -> Iterator[dict[str, str]]:
    """Once the block ends, the digest of each outside file that `caller` has only read."""
    read, written, found = set[Path](), set[Path](), dict[str, str]()

    def watch(path: Path, writes: bool) -> None:
        if caller in calling_files():  # and so not an import, nor another thread
            (written if writes else read).add(path)

    with watching(watch):
        yield found
    for path in sorted(read - written):
        if path.is_file() and not path.is_relative_to(workdir.path):
            found[project.portable(str(path))] = file_digest(path)
