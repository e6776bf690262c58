"""`statelab fit`: rank the growth laws on a user's table, and seal or score a forecast."""

import math
from typing import Any

import click

from statelab.launch.errors import InputError


@click.command()
@click.argument("file")
@click.option("--x", metavar="COLUMN", help="The depths. By default found by name or place.")
@click.option("--y", metavar="COLUMN", help="The values or, in a long table, the metric or tag.")
@click.option("--seed", metavar="COLUMN", help="Repeats of one curve, each resampled whole.")
@click.option("--group", metavar="COLUMN", help="Separate curves, besides those that are found.")
@click.option("--ignore", metavar="COLUMN", multiple=True, help="Never split by it. May repeat.")
@click.option("--decimal", type=click.Choice([".", ","]), help="Where the file leaves it open.")
@click.option("--complement", is_flag=True, help="Fit 1 − value: the error, from an accuracy.")
@click.option(
    "--observable",
    type=click.Choice(["capability", "error"], case_sensitive=False),
    help="By default an error if the column's name says so, or with --complement.",
)
@click.option(
    "--errors",
    type=click.Choice(["additive", "multiplicative"], case_sensitive=False),
    help="The error model. By default each family takes the likelier.",
)
@click.option(
    "--seal-before",
    type=float,
    metavar="DEPTH",
    help="Fit only the shallower rows, seal that forecast, and score the rest against it.",
)
@click.option("--seal", metavar="PATH", help="The seal. By default beside FILE.")
@click.option("--family", metavar="NAME", help="The family to seal. By default the best.")
@click.option("--tolerance", type=float, help="The margin to seal. By default 0.10.")
@click.option(
    "--gamma",
    type=(float, float, float),
    metavar="VALUE LOW HIGH",
    help="Compare α with the conjectured ceiling 1/(1 − γ).",
)
@click.option("--plot", metavar="PATH", help="A .png, .svg or .pdf. By default beside FILE.")
@click.option("--no-plot", is_flag=True, help="Draw nothing.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def fit(**options: Any) -> None:
    """Fit growth laws to FILE, a table of depth and value, or to a workdir's results."""
    for name in ("seal", "family", "tolerance"):
        if options[name] is not None and options["seal_before"] is None:
            raise InputError(f"--{name} needs --seal-before")
    if not math.isfinite(options["seal_before"] or 0):
        raise InputError(f"--seal-before must be finite, not {options['seal_before']}")
    if options["tolerance"] is not None and not 0 < options["tolerance"] < math.inf:
        raise InputError(f"--tolerance must be finite and above 0, not {options['tolerance']}")

    from statelab.cli.fit.steps import run

    run(**options)
