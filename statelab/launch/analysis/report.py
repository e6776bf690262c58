"""Writes results.csv, the summary, verdict.json, the figures and a self-contained report.html."""

import base64
import collections
import csv
import dataclasses
import io
import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import jinja2
import pandas as pd
from etils import epath

from statelab.data.files import to_json, write_file, write_json
from statelab.launch.analysis.claims import Claim, judge, select, split
from statelab.launch.analysis.plots import drawing_arms, loss_figures, rendered
from statelab.launch.analysis.results import Figure, Results
from statelab.launch.analysis.selection import pick_best, search_figures
from statelab.launch.analysis.summary import Summary
from statelab.launch.terminal import note, print_table, print_wide_table, stdout
from statelab.launch.workdir.status import FAILED, failure
from statelab.launch.workdir.store import describe, folder_name

if TYPE_CHECKING:
    from ssm_hybrid.access.table import Table

Draw = Callable[[Results], Iterable[Figure]]
_FOUND = {"met": "Met", "partly": "Partly met", "missed": "Missed"}
_UNJUDGED = ("vacuous", "incomplete")


class Described(Protocol):
    """What a report needs of a study."""

    name: str
    title: str
    question: str
    arm_meanings: Mapping[str, str]
    claims: Sequence[Claim]
    compared: Sequence[str]

    def summary(self, results: Results) -> Summary: ...

    def figures(self, results: Results) -> Iterable[Figure]: ...


@dataclasses.dataclass(frozen=True)
class Report:
    """What `run` and `report` return. As a notebook cell's value, it shows itself.

    Args:
        path: of report.html.
        rows: a DataFrame, as in results.csv.
        table: of arms by metrics, as it is printed. `summary` has it as a DataFrame.
        figures: each PNG by its name, as in the folder `figures`.
        opening: sentences on the task, the arms and what this run found.
        verdicts: a dict for each claim, with its `claim`, `verdict`, `outcome` and `detail`.
        selection: how swept hyperparameters were picked.
        diverged: the seeds whose loss became NaN, each with the step and the array.
        departures: how the run differs from the published protocol.
        origins: how the seeds were not all made alike.
        pending: how many seeds have not finished.

    >>> import statelab, tempfile
    >>> report = statelab.run("construction", preset="smoke", workdir=tempfile.mkdtemp())
    A hybrid built by hand...
    >>> report.verdicts[0]["outcome"]
    'met'
    """

    path: epath.Path
    rows: pd.DataFrame = dataclasses.field(repr=False)
    table: Summary = dataclasses.field(repr=False)
    figures: dict[str, bytes] = dataclasses.field(repr=False)
    opening: list[str] = dataclasses.field(repr=False)
    body: str = dataclasses.field(repr=False)  # of report.html
    verdicts: list[dict[str, Any]] = dataclasses.field(repr=False)
    selection: list[str] = dataclasses.field(repr=False)
    diverged: list[str] = dataclasses.field(repr=False)
    departures: list[str] = dataclasses.field(repr=False)
    origins: list[str] = dataclasses.field(repr=False)
    pending: int

    @property
    def summary(self) -> pd.DataFrame:
        return self.table.frame()

    def print(self) -> None:
        stdout.print("\n\n".join(self.opening) + "\n")
        if self.table.records:
            print_wide_table(self.table.header, self.table.rows, len(self.table.keys))
            stdout.print(self.table.caption + "\n")
        if self.verdicts:
            print_table(
                ["Claim", "Outcome", "Measured", "Published"],
                [(titled(v), outcome(v), v["detail"], v["published"]) for v in self.verdicts],
            )
        lines = [f"Picked {choice}" for choice in self.selection]
        lines += [f"Diverged, and kept in the medians: {name}" for name in self.diverged]
        lines += [f"The seeds differ in their making. {line}" for line in self.origins]
        if self.pending:
            lines.append(f"Unfinished seeds: {self.pending}")
        if self.departures:
            lines.append("This differs from the `paper` preset; the report lists the departures.")
        stdout.print("\n".join([*lines, f"Report: {self.path}"]), soft_wrap=True)

    def _repr_html_(self) -> str:
        return self.body


class _Image(NamedTuple):
    name: str
    title: str
    caption: str
    files: dict[str, bytes]  # by suffix

    @property
    def encoded(self) -> str:
        return base64.b64encode(self.files["png"]).decode()


def build_report(
    study: Described,
    results: Results,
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
    summary = study.summary(best)
    texts = {"csv": _csv(summary.frame()), "md": summary.markdown(), "tex": summary.latex()}
    for suffix, text in texts.items():
        write_file(folder / f"summary.{suffix}", text.encode())
    apart = [*best.conditions, *best.varied]
    verdicts = [verdict for claim in study.claims for verdict in judge(claim, best.rows, apart)]
    verdicts.sort(key=lambda verdict: verdict["outcome"] in _UNJUDGED)
    cell = [*results.conditions, *results.varied]

    def named(metric: str, **where: Any) -> dict[str, Any]:
        rows = select(results.rows, metric=metric, **where).to_dict("records")
        return {
            f"seed {r['seed']} of {describe(r['arm'], {k: r[k] for k in cell})}": r for r in rows
        }

    causes = {k: f": {failure(row['value'], row['label'])}" for k, row in named(FAILED).items()}
    diverged = [name + causes.get(name, "") for name in named("diverged", value=1)]
    findings: dict[str, Any] = {
        "verdicts": json.loads(to_json(verdicts)),
        "selection": selection,
        "diverged": diverged,
        **notes,
        "pending": len(results.rows) - len(rows),
    }
    write_json(folder / "verdict.json", findings)

    with drawing_arms([*study.arm_meanings, *results.rows["arm"]]):
        images = [*_images(best, study.figures, study.compared), *_images(best, loss_figures, ())]
        images += _images(results, search_figures, results.tuned)
    for image in images:
        for suffix, content in image.files.items():
            write_file(folder / "figures" / f"{image.name}.{suffix}", content)
    figures = {image.name: image.files["png"] for image in images}
    templates = jinja2.Environment(loader=jinja2.PackageLoader(__package__, "."), autoescape=True)
    opening = list(_opening(study, results.rows["arm"].unique(), verdicts))
    body = templates.get_template("report.html.jinja").render(
        opening=opening,
        summary=summary,
        images=images,
        access=access,
        titled=titled,
        outcome=outcome,
        **findings,
    )
    page = templates.get_template("page.html.jinja").render(title=opening[0], body=body)
    write_file(folder / "report.html", page.encode())
    return Report(folder / "report.html", rows, summary, figures, opening, body, **findings)


def _opening(study: Described, arms: Iterable[str], verdicts: Sequence[dict]) -> Iterator[str]:
    """The title, the task, the arms, and what was found."""
    yield study.title or study.name
    yield from filter(None, [study.question])
    meanings = [f"{a}: {study.arm_meanings[a]}" if a in study.arm_meanings else a for a in arms]
    yield "\n- ".join(["The arms, or models compared:", *meanings])
    found = []
    for kind, words in _FOUND.items():
        if claims := [heading(v, v["title"]) for v in verdicts if v["outcome"] == kind]:
            shown = [*claims[:3], *[f"and {len(claims) - 3} more"] * (len(claims) > 3)]
            found.append(f"{words}: {'; '.join(shown)}.")
    if unjudged := sum(v["outcome"] in _UNJUDGED for v in verdicts):
        found.append(f"Not judged: {unjudged} of the {len(verdicts)} claims, listed last.")
    if found:
        yield "\n- ".join(["What this run found:", *found])


def titled(verdict: dict[str, Any]) -> str:
    return f"{verdict['title']} ({heading(verdict)})" if verdict["title"] else heading(verdict)


def outcome(verdict: dict[str, Any]) -> str:
    """With the claim's own label, where that says something else."""
    plain, label = verdict["outcome"], verdict["verdict"]
    return label if not plain else plain if plain == label.lower() else f"{plain} ({label})"


def heading(verdict: dict[str, Any], title: str = "") -> str:
    conditions = (f"{name}={value}" for name, value in verdict["conditions"].items())
    return ", ".join([title or verdict["claim"], *conditions])


def _images(results: Results, draw: Draw, compared: Sequence[str]) -> Iterator[_Image]:
    """Each figure, for each combination of the other conditions that has a finished seed."""
    cell = [*results.conditions, *results.varied]
    apart = [name for name in cell if name not in compared]
    for where, rows in split(results.finished, apart):
        part = results.where(rows[["arm", "seed", *cell]].drop_duplicates())
        for name, caption, drawing in draw(part):
            title = describe(name, where).replace(",", ", ")
            yield _Image(folder_name(name, where), title, caption, rendered(drawing))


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
