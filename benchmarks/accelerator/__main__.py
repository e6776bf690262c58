"""Check the primitives against float64, then time them and the papers' training steps.

What does not fit in the time is reported as not measured. Exits with 1 unless every check passed.
"""

import json
import time
from collections.abc import Iterable, Sequence
from pathlib import Path

import click

from benchmarks import table
from benchmarks.accelerator import checks, machine, primitives, steps, targets
from benchmarks.accelerator.worker import Row, Trial, run

PARTS = ("checks", "primitives", "steps")
PRIMITIVES_SHARE = 0.4  # of the time that the checks leave, when the steps are still to come


@click.command(help=__doc__)
@click.option("--minutes", default=7.5, type=click.FloatRange(0, 1440), show_default=True)
@click.option("--only", type=click.Choice(PARTS), multiple=True, help="May be repeated.")
@click.option("--json", "file", type=Path, help="A file to rewrite after each result.")
def main(minutes: float, only: Sequence[str], file: Path | None) -> None:
    began, parts = time.monotonic(), only or PARTS
    deadline = began + 60 * minutes
    results: dict[str, list[Row]] = {}

    def save() -> None:
        try:
            if file:
                file.write_text(json.dumps(results, indent=1))
        except OSError as error:
            raise click.FileError(str(file), error.strerror) from error

    def report(name: str, columns: Sequence[str], rows: Iterable[Row]) -> None:
        print(f"\n## {name}\n")
        table.header(*columns, "not measured")
        for row in rows:
            table.row(*(row.get(column, "") for column in (*columns, "not measured")))
            results.setdefault(name, []).append(row)
            save()

    save()
    # Only workers start a backend: this process would otherwise hold the GPU's memory.
    (here,) = run([Trial({}, machine.describe)], deadline)
    if "not measured" in here:
        raise click.ClickException(f"JAX did not start: {here['not measured']}")
    missing = primitives.missing_peers(here)
    results["machine"] = [here | {"missing peers": missing}]
    print(", ".join(f"{name}: {value}" for name, value in here.items()))
    for peer, reason in missing.items():
        print(f"{peer} is missing ({reason})")

    if "checks" in parts:
        report("checks", checks.COLUMNS, run(checks.trials(), deadline))
    if "primitives" in parts:
        share, now = PRIMITIVES_SHARE if "steps" in parts else 1, time.monotonic()
        rows = run(primitives.trials(here), now + share * (deadline - now))
        report("primitives", primitives.COLUMNS, rows)
    if "steps" in parts:
        report("steps", steps.COLUMNS, run(steps.trials(), deadline))
    if set(parts) != {"checks"}:
        rows = targets.figures(results.get("primitives", []), results.get("steps", []), missing)
        report("targets", targets.COLUMNS, rows)
    print(f"\nTook {time.monotonic() - began:.0f} s.")

    passed = [row.get("passed") for row in results.get("checks", [])]
    if not all(passed):
        off, unfinished = passed.count(False), passed.count(None)
        raise click.ClickException(f"float64 checks: {off} off, {unfinished} not finished")


if __name__ == "__main__":
    main()
