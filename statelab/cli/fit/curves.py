"""Finds the curves in a table, or in a workdir's results."""

import collections
import dataclasses
import re
from collections.abc import Sequence

import numpy as np
from etils import epath

from ncr.scaling.curve import CannotFit, Curve, listed
from statelab.data.table import MISSING, Line, is_number, numbers, read_lines
from statelab.launch.errors import InputError, require_known
from statelab.launch.workdir.store import Workdir

MAX_ROWS = 100_000
MAX_CURVES = 50
HEADER_WITHIN = 200  # lines
SUMMARIES = ("total", "sum", "mean", "average", "median")
# The names that give a column its role when no option does, the surest first.
NAMES = {
    "x": ("depth", "h r x depths step steps iteration iterations passes layers tokens"),
    "y": ("value", "u y values capability accuracy score performance error errors loss"),
    "seed": ("seed", "run trial repeat replicate rep"),
    "group": ("group", "arm model method series"),
}


@dataclasses.dataclass(frozen=True)
class Source:
    x: str
    y: str
    curves: dict[str, Curve]  # by group; the one curve of a table without groups is ""
    notes: list[str]  # on what was assumed or left out
    stem: epath.Path  # what is written beside the source begins with this


def read_curves(file: str, wanted: dict[str, str | None], decimal: str | None) -> Source:
    """`wanted` has the column, if any, that the user named for each role."""
    path = epath.Path(file).expanduser()
    if path.is_dir():
        Workdir(path).manifest()
        if not (path := path / "results.csv").exists():
            raise InputError(f"{file} has no results.csv yet; `statelab report` writes it")
    if not path.exists():
        raise InputError(f"there is no file {file}")
    lines, separator = read_lines(path)
    header, body, notes = _split(lines, wanted["x"])
    tidy = {"metric", "value"} <= set(map(_key, header))
    columns = _columns(header, body, wanted | {"y": "value"} if tidy else wanted)
    x, y, stem = columns["x"], columns["y"], path.parent / path.stem
    name, groups = header[y], [columns["group"]] if "group" in columns else []
    if (
        groups
        and not wanted.get("group")
        and len({_label(b, groups[0]) for b in body}) == len(body)
    ):
        groups = []  # it only names the rows, as in a table with one model of each depth
    if tidy:
        groups = [columns["group"]] if "group" in columns else []
        name, body = _of_metric(header, body, x, wanted["y"], notes)
        groups = groups if wanted["group"] else _conditions(header, body, columns)
        stem = path.parent / f"{path.stem}.{re.sub(r'[^0-9A-Za-z_.@-]', '_', name)}"

    body = _measured(header, body, columns, notes)
    cells = [(line.number, line.cells[column]) for line in body for column in (x, y)]
    depths, values = np.reshape(numbers(cells, separator, decimal), (-1, 2)).T
    seeds = np.array([_label(line, columns.get("seed")) for line in body])
    unused = [header[i] for i in range(len(header)) if header[i] and i not in columns.values()]
    if unused and not tidy:
        notes.append(f"Columns not used: {', '.join(unused)}.")
    curves = {}
    for group, rows in _groups(header, body, groups).items():
        try:
            curves[group] = Curve.of(depths[rows], values[rows], seeds[rows])
        except CannotFit as reason:
            raise InputError(str(reason)) from reason
    return Source(header[x], name, curves, notes, stem)


def _key(name: str) -> str:
    """A column's name, without its case, its units or a comment sign."""
    return " ".join(re.sub(r"[(\[].*|^#|_", " ", name.casefold()).split())


def _label(line: Line, column: int | None) -> str:
    return "" if column is None else line.cell(column).casefold()


def _split(lines: list[Line], x: str | None) -> tuple[list[str], list[Line], list[str]]:
    """The header, the lines below it, and notes. Whatever stands above the header is a title."""
    known = {role: set(" ".join(names).split()) for role, names in NAMES.items()}
    known["x"] = {_key(x)} if x else known["x"]
    numeric = [sum(map(is_number, line.cells)) for line in lines[:HEADER_WITHIN]]
    data = [i for i, count in enumerate(numeric) if count >= 2]
    if not data:
        raise InputError("the table has no line with both a depth and a value")

    def likeness(i: int) -> tuple[bool, bool, bool, int, int]:
        keys = set(map(_key, lines[i].cells))
        roles = sum(bool(keys & names) for names in known.values())
        return bool(keys & known["x"]), i < data[0], not numeric[i], roles, i if i < data[0] else -i

    # A header may name columns by numbers, such as years, if it also names the depth.
    worded = [i for i in range(data[-1]) if not numeric[i] or likeness(i)[0]]
    worded = [i for i in worded if sum(map(bool, lines[i].cells)) >= 2]
    at = max(worded, key=likeness, default=None)
    if at is None or not any(likeness(at)[:2]):
        header = [f"column {i + 1}" for i in range(len(lines[data[0]].cells))]
        return header, lines, ["The table has no header."]
    header, skipped = lines[at].cells, [lines[i].number for i in data if i < at]
    notes = [f"Left out, above the header: line {listed(skipped)}."] if skipped else []
    return header[1:] if header[0] == "#" else header, lines[at + 1 :], notes


def _columns(header: list[str], body: list[Line], wanted: dict[str, str | None]) -> dict[str, int]:
    keys = [_key(name) for name in header]
    columns: dict[str, int] = {}

    def choose(role: str, names: Sequence[str], among: Sequence[str] = keys) -> None:
        found = [i for i, key in enumerate(among) if key in names and i not in columns.values()]
        if role in columns or not found:
            return
        if len(found) > 1:
            options = " and ".join(repr(header[i]) for i in found)
            raise InputError(f"the columns {options} could each be --{role}; name or keep one")
        columns[role] = found[0]

    for role, name in wanted.items():
        if name is not None:
            choose(role, [name.casefold()], [text.casefold() for text in header])
            choose(role, [_key(name)])
            if role not in columns and _key(name) not in keys:
                require_known("column", name, [text for text in header if text])
            if role not in columns:
                raise InputError(f"the column {name!r} is given two roles")
    if "y" not in columns and "error" in keys and set(keys) & set(SUMMARIES):
        raise InputError("'error' could be the value, or the uncertainty of a mean; give --y")
    for role, (surest, others) in NAMES.items():
        choose(role, [surest])
        choose(role, others.split())

    free = [i for i in range(len(header)) if i not in columns.values() and header[i]]
    free = [i for i in free if any(is_number(line.cell(i)) for line in body)]
    lacking = [role for role in ("x", "y") if role not in columns]
    if lacking and len(free) != len(lacking):
        raise InputError(
            f"cannot tell which column holds the {'depth' if 'x' in lacking else 'value'}; "
            f"give --{' and --'.join(lacking)}, from: {', '.join(filter(None, header))}"
        )
    return columns | dict(zip(lacking, free, strict=False))


def _of_metric(
    header: list[str], body: list[Line], x: int, wanted: str | None, notes: list[str]
) -> tuple[str, list[Line]]:
    """The lines of one metric, in a table with a line for each measurement."""
    column = [_key(name) for name in header].index("metric")
    metrics = list(dict.fromkeys(line.cell(column) for line in body if line.cell(x)))
    if not metrics:
        raise InputError(f"no metric is measured against {header[x]}")
    if wanted is None or wanted.casefold() == "value":
        wanted = metrics[0]
        if len(metrics) > 1:
            notes.append(f"Other metrics, for --y: {', '.join(metrics[1:])}.")
    wanted = next((name for name in metrics if name.casefold() == wanted.casefold()), wanted)
    require_known(f"metric against {header[x]}:", wanted, metrics)
    return wanted, [line for line in body if line.cell(column) == wanted]


def _conditions(header: list[str], body: list[Line], columns: dict[str, int]) -> list[int]:
    """The columns that tell curves apart: those before `metric`, and later ones where needed.

    A later column may only describe the depth, as NCR's `residue` does.
    """
    point = [columns[role] for role in ("x", "seed") if role in columns]
    metric = [_key(name) for name in header].index("metric")

    def count(among: list[int]) -> int:
        return len({tuple(map(line.cell, among)) for line in body})

    chosen = [columns["group"]] if "group" in columns else []
    for i in range(len(header)):
        beside = chosen if i < metric else chosen + point
        if i not in (*columns.values(), metric) and count([*beside, i]) > count(beside):
            chosen.append(i)
    return chosen


def _measured(
    header: list[str], body: list[Line], columns: dict[str, int], notes: list[str]
) -> list[Line]:
    """The lines with a depth and a value. The rest are named in the notes."""
    if len(body) > MAX_ROWS:
        raise InputError(f"the table has {len(body):,} rows; the limit is {MAX_ROWS:,}")
    x, y, left_out = columns["x"], columns["y"], collections.defaultdict(list)
    kept: list[Line] = []
    # A first column of "#1, #2" or "mean, mean" labels the rows; it marks no comment or summary.
    labels = all(line.cells[0].startswith("#") or _label(line, 0) in SUMMARIES for line in body)
    for line in body:
        depth, value = (line.cell(column).casefold() for column in (x, y))
        if kept and (depth, value) == (header[x].casefold(), header[y].casefold()):
            raise InputError(
                f"line {line.number} repeats the header; remove it if this is one curve, or tell "
                "the curves apart by a column for --group"
            )
        comment = line.cells[0].startswith("#") and not labels
        if comment or not re.match(r"[+-]?([.,]?\d|inf$)", depth):
            left_out["no depth"].append(line.number)
        elif not labels and columns.get("group") != 0 and _label(line, 0) in SUMMARIES:
            left_out["a summary of other lines"].append(line.number)
        elif any(line.cells[len(header) :]):
            raise InputError(
                f"line {line.number} has more cells than the header's {len(header)}; "
                "decimal commas need semicolons or tabs between the columns"
            )
        elif value in MISSING:
            left_out["no value"].append(line.number)
        else:
            kept.append(line)
    notes += [f"Left out, with {why}: line {listed(at, most=20)}." for why, at in left_out.items()]
    if not kept:
        raise InputError(f"no line has numbers under both {header[x]!r} and {header[y]!r}")
    return kept


def _groups(header: list[str], body: list[Line], columns: list[int]) -> dict[str, list[int]]:
    """Each group's name and rows, in order of name."""
    rows = collections.defaultdict(list)
    for row, line in enumerate(body):
        rows[tuple(_label(line, column) for column in columns)].append(row)
    if len(rows) > MAX_CURVES:
        raise InputError(
            f"{', '.join(header[i] for i in columns)} makes {len(rows)} curves, and the limit is "
            f"{MAX_CURVES}; if they are repeats of one, name the column with --seed"
        )

    def name(line: Line) -> str:
        return ", ".join(f"{header[i]}={line.cell(i)}" for i in columns)

    return {name(body[found[0]]): found for _, found in sorted(rows.items())}
