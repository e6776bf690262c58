"""`statelab access`: the access structure of workdirs' arms, configs and hub models."""

import json
import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import click

from ssm_hybrid.access.reading import ITEMSIZES
from ssm_hybrid.access.structure import BINDING_BITS, LENGTH
from statelab.launch.errors import InputError
from statelab.launch.terminal import print_table, stdout


@click.command()
@click.argument("sources", nargs=-1, required=True, metavar="MODEL...")
@click.option(
    "--dtype",
    type=click.Choice(list(ITEMSIZES)),
    default="bfloat16",
    show_default=True,
    help="The precision that a config's model is served in. A workdir's is measured.",
)
@click.option(
    "--length",
    type=click.IntRange(1, 10**12),
    default=LENGTH,
    show_default=True,
    help="The context, in tokens, for read bandwidth.",
)
@click.option(
    "--bits",
    type=click.IntRange(1),
    default=BINDING_BITS,
    show_default=True,
    help="The bits of one binding, for the Shannon floor.",
)
@click.option("--json", "as_json", is_flag=True, help="Print JSON, not tables.")
def access(sources: Sequence[str], dtype: str, length: int, bits: int, as_json: bool) -> None:
    """State what each MODEL can consult at query time.

    A MODEL is a workdir, a Hugging Face config.json or its folder, or a name on the hub. Several
    also give a census of their shares of global attention.
    """
    from ssm_hybrid.access.census import census
    from ssm_hybrid.access.table import tabulate
    from statelab.cli.models import read_models

    models, refused = read_models(sources, dtype)
    counted = census(list(models.values())) if len(sources) > 1 else None
    if models and as_json:
        rows = [{"model": name} | model.summary(length, bits) for name, model in models.items()]
        settings = {"dtype": dtype, "length": length, "bits": bits}
        content = settings | {"models": rows, "census": counted, "refused": refused}
        click.echo(json.dumps(content, indent=1))
    elif models:
        table = tabulate(models, length, bits)
        print_table(table.header, table.rows)
        stdout.print(table.caption, soft_wrap=True)
        if counted:
            _print_census(counted)
        elif len(sources) > 1:
            stdout.print("No model has 0 < ρ < 1, so there is no census.")
    if refused:
        raise InputError("\nstatelab: ".join(f"{name}: {why}" for name, why in refused.items()))


def _print_census(census: dict[str, Any]) -> None:
    def estimates(found: dict[str, Any], form: str) -> list[str]:
        ends = [found["interval"], found["interval_by_architecture"]]
        return [
            "undefined" if found["value"] is None else form.format(found["value"]),
            *(" to ".join(map(form.format, pair or ())) for pair in ends),
        ]

    rho, band = census["rho"], census["in_band"]
    stdout.print(
        f"\nCensus of the {census['hybrids']} of {census['models']} models with 0 < ρ < 1: "
        f"median {rho['median']:.3f}, mean {rho['mean']:.3f}, sd {rho['sd']:.3f}\n",
        soft_wrap=True,
    )
    tallest = max(20, *rho["counts"].values())
    bars = [
        (f"{float(Fraction(value)):.3f} = {value}", n, "█" * math.ceil(20 * n / tallest))
        for value, n in rho["counts"].items()
    ]
    print_table(["ρ", "Models", ""], bars)
    stdout.print()
    print_table(
        ["In [1/12, 1/4]", "Null's share", "Measured", "95% by model", "95% by architecture"],
        [
            ("Share", "", *estimates(band, "{:.0%}")),
            *(
                (f"Over {null}", f"{found['expected']:.1%}", *estimates(found, "{:.2f}×"))
                for null, found in census["enrichment"].items()
            ),
        ],
    )
