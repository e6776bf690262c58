"""`statelab export`: a study's task, frozen as a TFDS dataset."""

from pathlib import Path

import click

from statelab.cli.words import assignments
from statelab.launch.planning.request import PRESETS, Request
from statelab.launch.terminal import stdout


@click.command()
@click.argument("study")
@click.argument("overrides", nargs=-1, metavar="[KEY=VALUE]...")
@click.option("--out", required=True, type=Path, metavar="DIR", help="A new or empty folder.")
@click.option("--preset", default="cpu", metavar="|".join(PRESETS))
@click.option("--arm", help="Whose task; by default the first arm's.")
@click.option("--seed", default=0, type=click.IntRange(0, 2**32 - 1), help="By default 0.")
@click.option(
    "--train", default=10_000, type=click.IntRange(1), help="Examples; by default 10,000."
)
@click.option("--test", default=1000, type=click.IntRange(0), help="Examples; by default 1,000.")
def export(
    study: str,
    overrides: tuple[str, ...],
    out: Path,
    preset: str,
    arm: str | None,
    seed: int,
    train: int,
    test: int,
) -> None:
    """Freeze the task of STUDY as a dataset that loads with tensorflow-datasets alone."""
    from statelab.cli.exporting import export_task

    request = Request(study, preset, arms=[arm] if arm else None, overrides=assignments(overrides))
    export_task(request, out, seed, {"train": train, "test": test})
    stdout.print(f"Open it with tfds.builder_from_directory({str(out)!r}).", soft_wrap=True)
