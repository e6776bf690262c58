"""Compile the scans and the training steps for an H100, on any machine. Times are modelled.

python -m benchmarks.h100 [SUITE]...
"""

from benchmarks.h100 import compiler  # noqa: F401  It sets XLA's flags before JAX starts.

# isort: split
import click

from benchmarks.h100.suites import SUITES


@click.command(help=__doc__)
@click.argument("names", nargs=-1, type=click.Choice(list(SUITES)))
def main(names: tuple[str, ...]) -> None:
    for name in names or SUITES:
        print(f"\n## {name}\n\n{SUITES[name].__doc__}\n")
        SUITES[name]()


if __name__ == "__main__":
    main()
