"""The command-line arguments that describe a run, shared by `run` and `launch`."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import click

from statelab.cli import words
from statelab.launch.planning.request import PRESETS, Request
from statelab.launch.planning.seeds import parse_seeds

_OPTIONS = (
    click.argument("study"),
    click.argument("overrides", nargs=-1, metavar="[KEY=VALUE]..."),
    click.option(
        "--preset",
        default="cpu",
        metavar="|".join(PRESETS),
        help="smoke: seconds, proves nothing. cpu (default): minutes. paper: as published.",
    ),
    click.option("--workdir", metavar="DIR", help="Where results go; a new folder under runs/."),
    click.option("--seeds", multiple=True, metavar="0-4|7,9", help="Seeds for every arm."),
    click.option("--arms", multiple=True, metavar="A,B", help="Run only these arms."),
    click.option("--with", "extra_arms", multiple=True, metavar="A,B", help="Add optional arms."),
    click.option(
        "--suites", multiple=True, metavar="A,B", help="Of a comparison: tracking, recall, text."
    ),
    click.option(
        "--sweep", multiple=True, metavar="KEY=A,B", help="An axis of a grid; repeatable."
    ),
    click.option("--config", metavar="FILE.py", help="A file that defines configure(config)."),
    click.option("--group", type=int, metavar="N", help="At most N seeds on a device at once."),
    click.option(
        "--from",
        "source",
        metavar="DIR",
        help="Start from this workdir's trained seeds, with other measurements or more steps.",
    ),
)


def request_of(options: dict[str, Any]) -> Request:
    """It takes its own out of a command's parsed options."""
    options = {field.name: options.pop(field.name) for field in dataclasses.fields(Request)}

    def names(option: str) -> list[str]:
        return [name.strip() for text in options[option] for name in words.items(text)]

    parsed: dict[str, Any] = {
        "seeds": [seed for text in options["seeds"] for seed in parse_seeds(text)] or None,
        "arms": names("arms") or None,
        "extra_arms": names("extra_arms"),
        "suites": names("suites") or None,
        "overrides": words.assignments(options["overrides"]),
        "sweep": words.axes(options["sweep"]),
    }
    return Request(**options | parsed)


def run_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add the arguments, and hand them to the command as one keyword, `request`."""

    @functools.wraps(command)
    def with_request(**given: Any) -> None:
        request = request_of(given)
        command(request=request, **given)

    return functools.reduce(lambda wrapped, add: add(wrapped), reversed(_OPTIONS), with_request)
