"""Rehearse a pod on this machine's CPU. It exits with 1 if any check fails.

python -m benchmarks.pod                      # every check
python -m benchmarks.pod agreement --only s5  # one check, for one study
"""

import os
import sys
from pathlib import Path

import click

from benchmarks.pod import checks
from statelab.launch.terminal import print_table


@click.command(help=__doc__)
@click.argument("names", nargs=-1, type=click.Choice(list(checks.CHECKS)))
@click.option("--only", multiple=True, metavar="STUDY", help="Leave out the other studies.")
@click.option("--quick", is_flag=True, help="Only the first case of each.")
@click.option("--out", default="runs/pod", help="For the workdirs; it must be new.")
def main(names: tuple[str, ...], only: tuple[str, ...], quick: bool, out: str) -> None:
    if os.path.lexists(out):
        raise click.UsageError(f"{out} exists; remove it, or choose another --out")
    rows = []
    for name in names or checks.CHECKS:
        for case, found, passed in checks.CHECKS[name](Path(out).resolve(), only, quick):
            rows.append([name, case, found, "ok" if passed else "FAILED"])
            click.echo(": ".join(rows[-1]), err=True)
    print_table(["Check", "Case", "Found", ""], rows)
    sys.exit(any(row[-1] != "ok" for row in rows))


if __name__ == "__main__":
    main()
