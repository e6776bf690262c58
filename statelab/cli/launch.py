"""The `statelab launch` command."""

import dataclasses
import pkgutil
from pathlib import Path
from typing import Any

import click

from statelab.cli.options import run_options
from statelab.launch.clusters.accelerators import tpu_type
from statelab.launch.errors import InputError
from statelab.launch.planning.request import Request

# Each is a dataclass whose fields are the options it takes. Imported late, to keep --help quick.
_TARGETS = {"tpu-vm": "tpu_vm:TpuVm", "gke": "gke:Gke", "slurm": "slurm:Slurm"}


def _pair(text: str) -> tuple[str, str]:
    key, _, value = text.partition("=")
    return key.removeprefix("--"), value


_PAIRS: dict[str, Any] = {"type": _pair, "multiple": True, "metavar": "KEY=VALUE"}


@click.command()
@run_options
@click.option("--on", type=click.Choice(list(_TARGETS)), required=True, help="Where to run.")
@click.option("--dry-run", is_flag=True, help="Check the run, print its plan, and stop.")
@click.option(
    "--include",
    type=click.Path(exists=True),
    multiple=True,
    help="Another file or folder to ship beside your study or config file.",
)
@click.option(
    "--restarts",
    type=click.IntRange(0),
    help="Crashes to retry; preemptions are not counted. [default: 3; gke: 10]",
)
@click.option("--tpu", type=tpu_type, metavar="TYPE", help="tpu-vm, gke: a slice, such as v6e-16.")
@click.option("--gpus", metavar="[KIND:]COUNT", help="gke, slurm: GPUs on each node.")
@click.option("--nodes", type=click.IntRange(1), help="gke, slurm: how many nodes.")
@click.option("--spot", is_flag=True, default=None, help="tpu-vm, gke: use Spot VMs.")
@click.option("--pip", metavar="REQUIREMENT", multiple=True, help="tpu-vm, gke: also install this.")
@click.option("--service-account", help="tpu-vm, gke: the account that may write to the bucket.")
@click.option("--zone", help="tpu-vm: the zone, such as us-east5-b.")
@click.option("--project", help="tpu-vm: the project, if not gcloud's current one.")
@click.option(
    "--create-flag", multiple=True, help="tpu-vm: a flag for gcloud's `queued-resources create`."
)
@click.option("--context", help="gke: the kubectl context, if not the current one.")
@click.option("--namespace", help="gke: the namespace, if not the current one.")
@click.option("--image", help="gke: an image with bash, tar and pip. [default: python:3.X-slim]")
@click.option("--selector", **_PAIRS, help="gke: a label that the nodes must have.")
@click.option("--partition", help="slurm: the partition.")
@click.option("--cpus", type=click.IntRange(1), help="slurm: CPUs for each task. [default: 4]")
@click.option(
    "--minutes",
    type=click.IntRange(5),
    help="slurm: the time limit, at which the job saves and requeues. [default: 240]",
)
@click.option("--sbatch", **_PAIRS, help="slurm: an #SBATCH setting, such as mem=64G.")
def launch(
    request: Request, on: str, dry_run: bool, include: tuple[str, ...], **options: Any
) -> None:
    """Ship the code as it stands to a cluster, and run STUDY there through preemptions."""
    from statelab.launch.clusters.rehearsal import rehearse
    from statelab.launch.clusters.shipment import Shipment
    from statelab.launch.planning.inheritance import first_plan

    target = _target(
        on, {name: value for name, value in options.items() if value not in (None, ())}
    )
    hardware, plan = target.hardware(), first_plan(request)
    workdir = plan.workdir
    if "://" not in workdir:
        workdir = str(Path(workdir).expanduser().resolve())
    shipment = Shipment.gather(
        dataclasses.replace(plan.request, workdir=workdir), plan.project, include
    )
    shipment = target.pack(shipment, plan)
    target.launch(dataclasses.replace(shipment, notes=rehearse(shipment, hardware)), dry_run)


def _target(on: str, options: dict[str, Any]) -> Any:
    target = pkgutil.resolve_name(f"statelab.launch.clusters.{_TARGETS[on]}")
    defaults = {field.name: field.default for field in dataclasses.fields(target)}
    required = {name for name, default in defaults.items() if default is dataclasses.MISSING}
    problems = {"does not take": options.keys() - defaults, "needs": required - options.keys()}
    for problem, names in problems.items():
        if names:
            flags = " and ".join(f"--{name.replace('_', '-')}" for name in sorted(names))
            raise InputError(f"--on {on} {problem} {flags}")
    return target(**options)
