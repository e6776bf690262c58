"""Writes results.csv, verdict.json and a self-contained report.html."""

import base64
import collections
import csv
import dataclasses
import io
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import jinja2
import matplotlib
import pandas as pd
from etils import epath

from statelab.data.files import to_json, write_file, write_json
from statelab.launch.analysis.claims import Claim, judge, select, split
from statelab.launch.analysis.plots import STYLE, loss_figures
from statelab.launch.analysis.results import Figure, Results, pick_best
from statelab.launch.terminal import note, print_table, stdout
from statelab.launch.workdir.store import describe, folder_name

if TYPE_CHECKING:
    from ssm_hybrid.access.table import Table

Draw = Callable[[Results], Iterable[Figure]]


@dataclasses.dataclass(frozen=True)
class Report:
    path: epath.Path  # of report.html
    rows: pd.DataFrame = dataclasses.field(repr=False)  # as in results.csv
    figures: dict[str, bytes] = dataclasses.field(repr=False)  # PNGs, as in the folder `figures`
    verdicts: list[dict[str, Any]] = dataclasses.field(repr=False)
    selection: list[str] = dataclasses.field(repr=False)  # how swept hyperparameters were picked
    diverged: list[str] = dataclasses.field(repr=False)
    departures: list[str] = dataclasses.field(repr=False)  # from the published protocol
    origins: list[str] = dataclasses.field(repr=False)  # how the seeds were not made alike
    pending: int  # seeds that have not finished

    def print(self) -> None:
        if self.verdicts:
            print_table(
                ["Claim", "Verdict", "Measured", "Published"],
                [(heading(v), v["verdict"], v["detail"], v["published"]) for v in self.verdicts],
            )
        lines = [f"Picked {choice}" for choice in self.selection]
        lines += [f"Diverged, and kept in the medians: {name}" for name in self.diverged]
        lines += [f"The seeds differ in their making. {line}" for line in self.origins]
        if self.pending:
            lines.append(f"Unfinished seeds: {self.pending}")
        if self.departures:
            lines.append("This differs from the `paper` preset; the report lists the departures.")
        stdout.print("\n".join([*lines, f"Report: {self.path}"]), soft_wrap=True)


class _Image(NamedTuple):
    name: str
    title: str
    caption: str
    png: bytes

    @property
    def encoded(self) -> str:
        return base64.b64encode(self.png).decode()


def build_report(
    title: str,
    results: Results,
    claims: Sequence[Claim],
    draw: Draw,
    compared: Sequence[str],
    access: "Table",
    notes: dict[str, list[str]],
    folder: epath.Path,
) -> Report:
    rows = results.finished
    table, file = _csv(rows), folder / "results.csv"
    if file.exists() and _rows_by_seed(file.read_bytes().decode(errors="replace")) - _rows_by_seed(
        table
    ):
        folder /= "partial"
        note(
            f"{file} has results that the seeds' files lack, and is kept. The rest go to {folder}."
        )
    write_file(folder / "results.csv", table.encode())
    best, selection = pick_best(results)
    apart = [*best.conditions, *best.varied]
    verdicts = [verdict for claim in claims for verdict in judge(claim, best.rows, apart)]
    cell = [*results.conditions, *results.varied]
    diverged = [
        f"seed {row['seed']} of {describe(row['arm'], {name: row[name] for name in cell})}"
        for row in select(results.rows, metric="diverged", value=1).to_dict("records")
    ]
    findings: dict[str, Any] = {
        "verdicts": json.loads(to_json(verdicts)),
        "selection": selection,
        "diverged": diverged,
        **notes,
        "pending": len(results.rows) - len(rows),
    }
    write_json(folder / "verdict.json", findings)

    with matplotlib.rc_context(STYLE):  # type: ignore[arg-type]
        images = [*_images(best, draw, compared), *_images(best, loss_figures, ())]
    figures = {image.name: image.png for image in images}
    for name, png in figures.items():
        write_file(folder / "figures" / f"{name}.png", png)
    templates = jinja2.Environment(loader=jinja2.PackageLoader(__package__, "."), autoescape=True)
    page = templates.get_template("report.html.jinja").render(
        title=title,
        images=images,
        access=access,
        heading=heading,
        **findings,
    )
    write_file(folder / "report.html", page.encode())
    return Report(folder / "report.html", rows, figures, **findings)


def heading(verdict: dict[str, Any]) -> str:
    conditions = (f"{name}={value}" for name, value in verdict["conditions"].items())
    return ", ".join([verdict["claim"], *conditions])


def _images(results: Results, draw: Draw, compared: Sequence[str]) -> Iterator[_Image]:
    """Each figure, for each combination of the other conditions that has a finished seed."""
    cell = [*results.conditions, *results.varied]
    apart = [name for name in cell if name not in compared]
    for where, rows in split(results.finished, apart):
        part = results.where(rows[["arm", "seed", *cell]].drop_duplicates())
        for name, caption, drawing in draw(part):
            png = io.BytesIO()
            drawing.savefig(png, format="png", dpi=120)
            title = describe(name, where).replace(",", ", ")
            yield _Image(folder_name(name, where), title, caption, png.getvalue())


def _rows_by_seed(table: str) -> collections.Counter:
    """The last line of a table that was cut short does not count."""
    header, *rows = list(csv.reader(io.StringIO(table[: table.rfind("\n") + 1]))) or [[]]
    return collections.Counter(tuple(row[:2]) for row in rows if len(row) == len(header))


def _csv(rows: pd.DataFrame) -> str:
    """A spreadsheet would run text that starts like a formula; a leading quote keeps it text."""

    def inert(value: Any) -> Any:
        risky = isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r"))
        return f"'{value}" if risky else value

    text = {name: rows[name].map(inert) for name in rows.select_dtypes(exclude="number")}
    return rows.assign(**text).rename(columns=inert).to_csv(index=False)
