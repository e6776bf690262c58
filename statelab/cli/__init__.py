"""The `statelab` command. Each command imports what it needs, so that the light ones are quick."""

import collections
import logging
import os
import sys
from typing import Any

import click

from statelab.cli.access import access
from statelab.cli.collisions import collisions
from statelab.cli.export import export
from statelab.cli.fit import fit
from statelab.cli.launch import launch
from statelab.cli.listing import listing
from statelab.cli.options import run_options
from statelab.launch.errors import InputError, Preempted
from statelab.launch.planning.request import Request
from statelab.launch.terminal import note, print_table
from statelab.launch.training.signals import on_stop_signal


class _Commands(click.Group):
    def resolve_command(self, ctx: click.Context, args: list[str]) -> Any:
        """Click would keep only the last of a repeated option."""
        name, command, rest = super().resolve_command(ctx, args)
        if command:
            parser = command.make_parser(click.Context(command, ctx, resilient_parsing=True))
            for option, count in collections.Counter(parser.parse_args(list(rest))[2]).items():
                if count > 1 and not (option.multiple or getattr(option, "is_flag", False)):
                    raise InputError(f"{option.opts[0]} is given twice; keep one")
        return name, command, rest


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="statelab")
def statelab() -> None:
    """Seed-sweep studies of what a sequence model can remember and compose."""


@statelab.command()
@run_options
@click.option("--distributed", is_flag=True, help="Join the TPU pod, GKE or Slurm job around us.")
@click.option(
    "--coordinator",
    envvar="JAX_COORDINATOR_ADDRESS",
    metavar="HOST:PORT",
    help="Or name the first process,",
)
@click.option(
    "--processes",
    envvar="JAX_NUM_PROCESSES",
    type=click.IntRange(1),
    help="the number of processes,",
)
@click.option(
    "--process-id", envvar="JAX_PROCESS_ID", type=click.IntRange(0), help="and this one's index."
)
def run(
    request: Request,
    distributed: bool,
    coordinator: str | None,
    processes: int | None,
    process_id: int | None,
) -> None:
    """Train, measure and judge STUDY, a name or a Python file. Run it again to resume."""
    import jax

    from statelab.launch.running import execute
    from statelab.launch.training.processes import Cluster

    named = coordinator, processes, process_id
    if not distributed and named.count(None) in (1, 2):
        raise InputError("give --coordinator, --processes and --process-id, or add --distributed")
    try:
        with on_stop_signal(_stop_now):
            execute(request, Cluster(*named) if distributed or coordinator else None)
    except jax.errors.JaxRuntimeError as error:  # any other error, the processes share
        if not jax.distributed.is_initialized():
            raise
        logging.getLogger("statelab").error("%s", error)
        note("statelab: this process or a peer has failed; run the same command to resume")
        os._exit(1)  # an orderly exit would wait for the dead peer


@statelab.command()
@click.argument("workdirs", nargs=-1, required=True, metavar="DIR...")
@click.option("--out", metavar="DIR", help="Where the report goes; by default in or beside DIR.")
@click.option("--trust", is_flag=True, help="Run the workdir's code, though you never have before.")
def report(workdirs: tuple[str, ...], out: str | None, trust: bool) -> None:
    """Judge the results of one or more workdirs together, and write the report."""
    from statelab.launch import reporting

    reporting.report(*workdirs, out=out, trust=trust)


@statelab.command()
@click.argument("workdir", metavar="DIR")
def status(workdir: str) -> None:
    """Show how far each seed of a sweep has come."""
    from statelab.launch.workdir.status import READINGS, shown, status

    seeds = status(workdir)
    read = [k for k in READINGS if k == "loss" or any(getattr(s, k) is not None for s in seeds)]
    print_table(
        ["Cell", "Seed", "State", "Step", *(READINGS[k].capitalize() for k in read)],
        [
            (s.cell, s.seed, s.state, f"{s.step}/{s.steps}", *(shown(getattr(s, k)) for k in read))
            for s in seeds
        ],
    )
    for failed in (seed for seed in seeds if seed.failure):
        note(f"Seed {failed.seed} of {failed.cell}: {failed.failure}")


def _python_file(context: click.Context, _: click.Parameter, file: str) -> str:
    if not (context.resilient_parsing or file.endswith(".py")):
        raise InputError(f"{file} is not a .py file; for baselines alone: statelab run compare")
    return file


compare = click.Command(
    "compare",
    callback=run.callback,
    params=[click.Argument(["study"], metavar="FILE.py", callback=_python_file), *run.params[1:]],
    short_help="Set your mixers beside baselines, and print the table.",
    help="""Train the mixers of FILE.py beside baselines of equal size, and print the table.

    The file defines MIXERS = {"name": a mixer, or a list with one for each layer}.
    `statelab list compare` shows the baselines and settings. Run it again to resume.""",
)

for command in (compare, listing, launch, access, collisions, export, fit):
    statelab.add_command(command)


def _stop_now(_: int) -> None:
    """Outside the training loop, all that is finished is already saved."""
    note(f"statelab: {Preempted()}")
    os._exit(143)


def _log_plainly() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("statelab: %(levelname)s: %(message)s"))
    log = logging.getLogger("statelab")
    log.handlers, log.propagate = [handler], False
    # When a read or write fails, Orbax's other tasks each print a traceback around our one line.
    for library in ("absl", "asyncio"):
        logging.getLogger(library).setLevel(logging.CRITICAL)
    sys.unraisablehook = lambda event: (
        None if "Event loop is closed" in str(event.exc_value) else sys.__unraisablehook__(event)
    )


def main() -> None:
    """Exit with 2 for bad input, 143 after a save on SIGTERM, and 1 for any other failure."""
    _log_plainly()
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        statelab()
    except (InputError, Preempted, OSError) as error:
        note(f"statelab: {error}")
        sys.exit(2 if isinstance(error, InputError) else 143 if isinstance(error, Preempted) else 1)
