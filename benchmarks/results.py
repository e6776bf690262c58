"""Run what docs/results/runs.toml lists, and rewrite the docs' tables and figures from it.

python -m benchmarks.results [NAME]...

Finished seeds under runs/ are not trained again.
"""

import re
import shlex
import subprocess
import sys
import textwrap
import tomllib
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import click
import pandas as pd

import statelab
from benchmarks.quotes import holding, requoted
from benchmarks.table import line
from statelab import cli
from statelab.cli.options import request_of
from statelab.launch.analysis.report import Report, heading, outcome, titled
from statelab.launch.planning.plan import Plan, make_plan
from statelab.launch.study import preset_settings
from statelab.launch.workdir.store import Workdir

DOCS = Path(__file__).parents[1] / "docs"
_KINDS = {"model": "Model", "task": "Task", "train": "Training and supervision"}


def entries(docs: Path = DOCS) -> dict[str, dict[str, Any]]:
    return tomllib.loads((docs / "results/runs.toml").read_text())


def plan_of(arguments: str) -> Plan:
    return make_plan(request_of(cli.run.make_context("run", shlex.split(arguments)).params))


def regenerate(name: str, docs: Path = DOCS) -> None:
    runs = entries(docs)[name]["runs"]
    for arguments in runs:  # a process each, so that JAX starts with its best devices
        command = [sys.executable, "-m", "statelab", "run", *shlex.split(arguments)]
        subprocess.run(command, check=True)
    workdirs = [plan_of(arguments).workdir for arguments in runs]
    versions = {Workdir(workdir).manifest().versions["jax"] for workdir in workdirs}
    rewrite(name, statelab.report(*workdirs, out=f"runs/reports/{name}"), versions, docs)


def rewrite(name: str, report: Report, versions: Iterable[str], docs: Path = DOCS) -> None:
    entry, page = entries(docs)[name], docs / "results.md"
    for ours, drawn in entry.get("figures", {}).items():
        (docs / f"figures/{ours}.png").write_bytes(report.figures[drawn])

    rows, table = report.rows, docs / f"results/{name}.csv"
    kept = rows[rows["metric"].isin(entry.get("metrics", rows["metric"]))]
    kept.dropna(axis=1, how="all").to_csv(table, index=False, float_format="%.8g")
    parts = [
        "\n".join(["```sh", *(f"statelab run {run}" for run in entry["runs"]), "```"]),
        _method(name, rows, versions),
        differences(entry["runs"]),
        _claims(report, entry.get("claims", ".*")),
        *(pivot(pd.read_csv(table), **spec) for spec in entry.get("tables", ())),
    ]
    _replace_block(page, name, parts)
    if "summary" in entry:
        _replace_block(docs / entry["summary"], name, [report.table.markdown().strip()])
    for quote in entry.get("quotes", ()):
        page = docs / quote["page"]
        page.write_text(requoted(page.read_text(), kept, quote["text"], quote["figures"]))


def _replace_block(page: Path, name: str, parts: Sequence[str]) -> None:
    block = "\n\n".join([f"<!-- {name} -->", *filter(None, parts), "<!-- end -->"])
    text, found = re.subn(f"(?s)<!-- {name} -->.*?<!-- end -->", lambda _: block, page.read_text())
    if not found:
        raise click.ClickException(f"{page} has no lines <!-- {name} --> and <!-- end -->")
    page.write_text(text)


def pivot(
    results: pd.DataFrame,
    title: str,
    where: str,
    rows: str,
    columns: str,
    of: str = "each",
    style: str = ".3f",
) -> str:
    """`of` is "mean", "median" or "min" over the seeds, "each", or "hold". Dead seeds stay in."""

    def number(value: float) -> str:
        return f"{value:,.0f}" if abs(value) >= 5 and value % 1 == 0 else format(value, style)

    def cell(values: pd.Series) -> str:
        if of == "hold":
            return holding(values)
        shown = values if of == "each" else [getattr(values, of)(skipna=False)]
        return "/".join(map(number, shown))

    def label(key: Any) -> str:
        return f"`{key}`" if isinstance(key, str) else f"{key:,.10g}"

    keys = rows.split(",")
    cells = results.query(where).groupby([*keys, columns], sort=False)["value"].agg(cell)
    table = cells.unstack(sort=False, fill_value="").reset_index()
    lines = [
        [", ".join(map(label, row[: len(keys)])), *row[len(keys) :]] for row in table.to_numpy()
    ]
    return _markdown([title, *map(label, table.columns[len(keys) :])], lines)


def _method(name: str, rows: pd.DataFrame, versions: Iterable[str]) -> str:
    first, last = rows["seed"].min(), rows["seed"].max()
    seeds = f"Seed {first}" if first == last else f"Seeds {first} to {last}"
    return f"{seeds}, JAX {', '.join(sorted(versions))}. [Each seed's rows](results/{name}.csv)."


def differences(runs: Sequence[str]) -> str:
    """How the runs' settings differ from those of the `paper` preset."""
    plans = list(map(plan_of, runs))
    if not plans[0].study.has_paper:
        return ""
    paper, lines = preset_settings(plans[0].study, "paper"), []
    used = [plan.settings | job.entry.point for plan in plans for job in plan.jobs]
    for key, published in sorted(paper.items()):
        ours = list(dict.fromkeys(_short(settings[key]) for settings in used))
        if ours != [_short(published)]:
            lines.append(
                [
                    _KINDS.get(key.partition(".")[0], "Evaluation"),
                    f"`{key}`",
                    ", ".join(ours),
                    _short(published),
                ]
            )
    table = _markdown(["Of", "Setting", "Here", "In `paper`"], sorted(lines))
    summary = f"Settings that differ from the paper's: {len(lines)}"
    return f"<details><summary>{summary}</summary>\n\n{table}\n\n</details>" if lines else ""


def _short(value: Any) -> str:
    return (
        f"{value:.3g}" if isinstance(value, float) else textwrap.shorten(str(value), 60) or "none"
    )


def _claims(report: Report, pattern: str) -> str:
    lines = [
        [titled(v), outcome(v), v["detail"], v["published"]]
        for v in report.verdicts
        if re.fullmatch(pattern, heading(v))
    ]
    return _markdown(["Claim", "Outcome", "Ours", "Published"], lines) if lines else ""


def _markdown(header: Sequence[str], lines: Iterable[Sequence[str]]) -> str:
    rows = [header, ["---"] * len(header), *lines]
    return "\n".join(line(*row) for row in rows)


@click.command(help=__doc__)
@click.argument("names", nargs=-1, type=click.Choice(list(entries())))
def main(names: tuple[str, ...]) -> None:
    for name in names or entries():
        regenerate(name)


if __name__ == "__main__":
    main()
