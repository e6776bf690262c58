"""Run on Slurm through submitit, in this Python environment and from a snapshot of the code."""

import dataclasses
import os
import re
import shlex
import shutil
import sys
import tempfile
from pathlib import Path

import click
import platformdirs
import submitit
from submitit.core.utils import FailedJobError

from statelab.launch.clusters.accelerators import Hardware, gpu_hardware, gpu_kind_and_count
from statelab.launch.clusters.shipment import Shipment
from statelab.launch.errors import InputError
from statelab.launch.planning.plan import Plan

# Slurm requeues a job that it preempts outright or whose node fails. This covers the rest: a
# time limit, a preemption with a grace period, and a crash. A cancelled job is not RUNNING.
_REQUEUE = """\
status=$?
failures={folder}/$SLURM_JOB_ID.failures
case $status in
  0 | 2) exit $status ;;
  143) ;;
  *) echo $status >>"$failures"; (($(wc -l <"$failures") <= {restarts})) || exit $status ;;
esac
if ((SLURM_RESTART_COUNT < 100)) && [ "$(squeue -h -j "$SLURM_JOB_ID" -o %T)" = RUNNING ]; then
  scontrol requeue "$SLURM_JOB_ID"
fi
exit $status
"""
_RESERVED = "array|nodes|ntasks.*|gpus.*|gres|cpus-per-task|time|output|(no-)?requeue"


class _ShellExecutor(submitit.SlurmExecutor):
    """Submits a shell command: submitit's pickled functions ignore SIGTERM and hide the command."""

    @classmethod
    def affinity(cls) -> int:
        return 1  # a dry run needs no Slurm

    def script(self, command: str) -> str:
        return self._make_submission_file_text(command, uid="")

    def submit_script(self, command: str) -> submitit.Job:
        # Forget the job that we may be inside, but not the site's or the user's settings.
        site = {k: v for k, v in os.environ.items() if k.startswith(("SLURM_CONF", "SBATCH_"))}
        with submitit.helpers.clean_env():
            os.environ.update(site)
            return self._submit_command(command)


@dataclasses.dataclass(frozen=True)
class Slurm:
    gpus: str | None = None
    nodes: int = 1
    cpus: int = 4
    minutes: int = 240
    partition: str | None = None
    sbatch: tuple[tuple[str, str], ...] = ()
    restarts: int = 3

    def hardware(self) -> Hardware:
        return (
            gpu_hardware(self.gpus, self.nodes)
            if self.gpus
            else Hardware("CPUs", "cpu", self.nodes)
        )

    def pack(self, shipment: Shipment, plan: Plan) -> Shipment:
        """The nodes share this machine's disk, so data that a setting names stays where it is."""
        return shipment.inlined()

    def launch(self, shipment: Shipment, dry_run: bool) -> None:
        workdir = str(shipment.request.workdir)
        name = shipment.name(shipment.fingerprint())
        folder = _job_folder(workdir)
        code = folder / name
        tasks = gpu_kind_and_count(self.gpus)[1] if self.gpus else 1
        words = [sys.executable, "-P", "-u", "-m", "statelab", "run", *shipment.arguments(code)]
        command = shlex.join(words + ["--distributed"] * (tasks * self.nodes > 1))
        setup = [f"export PYTHONPATH={shlex.quote(str(code))}${{PYTHONPATH:+:$PYTHONPATH}}"]
        if self.gpus:  # fail rather than train on the CPU
            setup.append("export JAX_PLATFORMS=${JAX_PLATFORMS:-cuda,cpu}")
        executor = _ShellExecutor(folder)
        executor.update_parameters(
            job_name=name,
            time=self.minutes,
            nodes=self.nodes,
            ntasks_per_node=tasks,  # JAX takes the GPU that has its task's number
            gres=self.gpus and f"gpu:{self.gpus}",
            cpus_per_task=self.cpus,
            wckey=None,
            stderr_to_stdout=True,
            additional_parameters={"requeue": True, "signal": "TERM@120", **self._extra_flags()},
            setup=setup,
            # A task that has saved and gone must not take down those still saving.
            srun_args=[f"--cpus-per-task={self.cpus}", "--kill-on-bad-exit=0"],
            teardown=[_REQUEUE.format(folder=shlex.quote(str(folder)), restarts=self.restarts)],
        )
        if dry_run:
            click.echo(executor.script(command) + "\n" + shipment.describe(code), nl=False)
            return
        if not shutil.which("sbatch"):
            raise InputError("sbatch is not on PATH; launch from one of the cluster's login nodes")
        _snapshot(shipment, code)
        try:
            job = executor.submit_script(command)
        except FailedJobError as error:
            raise click.ClickException("sbatch refused the job") from error
        click.echo(f"Submitted job {job.job_id}")
        click.echo(f"Progress: {shlex.join(['statelab', 'status', workdir])}")
        click.echo(f"Log:      {folder}/{job.job_id}_0_log.out")
        click.echo(f"Cancel:   scancel {job.job_id}")

    def _extra_flags(self) -> dict[str, str | bool]:
        extra = ({"partition": self.partition} if self.partition else {}) | dict(self.sbatch)
        for key, value in extra.items():
            if re.fullmatch(_RESERVED, key):
                raise InputError(f"--sbatch {key} is set by launch; see its own options in --help")
            if not re.fullmatch("[a-z-]+", key) or not value.isprintable():
                raise InputError(f"{key!r}={value!r} does not fit on an #SBATCH line")
        return {key: value or True for key, value in extra.items()}


def _job_folder(workdir: str) -> Path:
    """Where logs and code go: in the workdir, unless Slurm or PYTHONPATH would misread its path."""
    if re.search(r"[%\\:]", workdir) or not workdir.isprintable():
        return platformdirs.user_state_path("statelab") / "launch"
    return Path(workdir, "launch")


def _snapshot(shipment: Shipment, code: Path) -> None:
    """Write the files once and whole: an earlier job may be running from the same snapshot."""
    if code.exists():
        return
    code.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=code.parent) as staging:
        shipment.unpack(Path(staging, code.name))
        Path(staging, code.name).rename(code)
