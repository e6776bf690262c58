"""Finds the curves in a table, or in a workdir's results."""

import collections
import dataclasses
import re
import statistics

import numpy as np
from etils import epath

from ncr.scaling.curve import CannotFit, Curve, listed
from statelab.data.table import MISSING, Line, is_number, number, numbers, read_lines
from statelab.launch.errors import InputError, require_known
from statelab.launch.workdir.store import Workdir

MAX_ROWS = 100_000
MAX_CURVES = 50
SUMMARIES = "total|sum|mean|average|median"
# The names that give a column its role when no option does, the surest first.
NAMES = {
    "x": ("depth", "h|r|x|depths|steps?|iterations?|passes|layers|tokens"),
    "y": ("value", "u|y|values|capability|accuracy|score|performance|errors?|loss"),
}
SEEDS = r"(.*\W)?seed( id)?|run|trial|repeat|replicate|rep"
GROUPS = "group|arm|model|method|series|tag"


@dataclasses.dataclass(frozen=True)
class Source:
    x: str
    y: str
    curves: dict[str, Curve]  # by group; the one curve of a table without groups is ""
    quantities: dict[str, str]  # what each curve's values measure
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
    # A long table has a line for each measurement, and a column that says of what.
    metric = None if _key(wanted.get("y") or "") == "value" else wanted.get("y")
    tags = [] if metric in header else _named(header, "tag")
    long = _named(header, "value") and (_named(header, "metric") or tags)
    columns = _columns(header, body, wanted | {"y": "value"} if long else wanted)
    x, y, name, stem = columns["x"], columns["y"], header[columns["y"]], path.parent / path.stem
    if long and (metric or _named(header, "metric")):
        name, body = _of_metric(header, body, x, long[0], metric, notes)
        stem = path.parent / f"{path.stem}.{re.sub(r'[^0-9A-Za-z_.@-]', '_', name)}"
    body = _measured(header, body, columns, notes)
    cells = [(line.number, line.cells[column]) for line in body for column in (x, y)]
    depths, values = np.reshape(numbers(cells, separator, decimal), (-1, 2)).T
    seeds, groups = _groups(header, body, columns, depths.tolist(), notes)
    try:
        curves = {g: Curve.of(depths[at], values[at], seeds[at]) for g, at in groups.items()}
    except CannotFit as reason:
        raise InputError(str(reason)) from reason
    quantities = {g: body[at[0]].cell(long[0]) if long else name for g, at in groups.items()}
    return Source(header[x], name, curves, quantities, notes, stem)


def _key(name: str) -> str:
    """A column's name, without its case, its units or a comment sign."""
    return " ".join(re.sub(r"[(\[].*|^#|_", " ", name.casefold()).split())


def _named(header: list[str], pattern: str) -> list[int]:
    return [i for i, name in enumerate(header) if re.fullmatch(pattern, _key(name))]


def _spelled(name: str, among: list[str]) -> list[int]:
    """The exact spelling wins, since K and k may both be there."""
    return [i for i, text in enumerate(among) if text == name] or (
        [i for i, text in enumerate(among) if text.casefold() == name.casefold()]
        or _named(among, re.escape(_key(name)))
    )


def _split(lines: list[Line], x: str | None) -> tuple[list[str], list[Line], list[str]]:
    """The header, the lines below it, and notes. Whatever stands above the header is a title."""
    depth = re.escape(_key(x)) if x else "|".join(NAMES["x"])
    numeric = [sum(map(is_number, line.cells)) for line in lines[:200]]
    if not (data := [i for i, count in enumerate(numeric) if count >= 2]):
        raise InputError("the table has no line with both a depth and a value")

    def likeness(i: int) -> tuple[bool, ...]:
        value = _named(lines[i].cells, "|".join(NAMES["y"]))
        return bool(_named(lines[i].cells, depth)), i < data[0], not numeric[i], bool(value)

    # A header may name columns by numbers, such as years, if it also names the depth.
    worded = [i for i in range(data[-1]) if not numeric[i] or likeness(i)[0]]
    worded = [i for i in worded if sum(map(bool, lines[i].cells)) >= 2 and any(likeness(i)[:2])]
    if not worded:
        header = [f"column {i + 1}" for i in range(len(lines[data[0]].cells))]
        return header, lines, ["The table has no header."]
    at = max(worded, key=lambda i: (likeness(i), i if i < data[0] else -i))
    header, skipped = lines[at].cells, [lines[i].number for i in data if i < at]
    notes = [f"Left out, above the header: line {listed(skipped)}."] if skipped else []
    return header[1:] if header[0] == "#" else header, lines[at + 1 :], notes


def _columns(header: list[str], body: list[Line], wanted: dict[str, str | None]) -> dict[str, int]:
    columns: dict[str, int] = {}

    def choose(role: str, found: list[int]) -> None:
        if role in columns or not (found := [i for i in found if i not in columns.values()]):
            return
        if len(found) > 1:
            options = " and ".join(repr(header[i]) for i in found)
            raise InputError(f"the columns {options} could each be --{role}; name or keep one")
        columns[role] = found[0]

    for role, name in wanted.items():
        if name is not None:
            if not (found := _spelled(name, header)):
                require_known("column", name, list(filter(None, header)))
            choose(role, found)
            if role not in columns:
                raise InputError(f"the column {name!r} is given two roles")
    if "y" not in columns and _named(header, "error") and _named(header, SUMMARIES):
        raise InputError("'error' could be the value, or the uncertainty of a mean; give --y")
    for role, patterns in NAMES.items():
        for pattern in patterns:
            choose(role, _named(header, pattern))
    taken = [*columns.values(), *_named(header, f"{SEEDS}|{GROUPS}")]
    free = [i for i, name in enumerate(header) if name and i not in taken]
    free = [i for i in free if any(is_number(line.cell(i)) for line in body)]
    if (lacking := [role for role in NAMES if role not in columns]) and len(free) != len(lacking):
        raise InputError(
            f"cannot tell which column holds the {'depth' if 'x' in lacking else 'value'}; "
            f"give --{' and --'.join(lacking)}, from: {', '.join(filter(None, header))}"
        )
    return columns | dict(zip(lacking, free, strict=False))


def _of_metric(
    header: list[str], body: list[Line], x: int, column: int, wanted: str | None, notes: list[str]
) -> tuple[str, list[Line]]:
    if not (metrics := list(dict.fromkeys(line.cell(column) for line in body if line.cell(x)))):
        raise InputError(f"no metric is measured against {header[x]}")
    if wanted is None and len(metrics) > 1:
        notes.append(f"Other metrics, for --y: {', '.join(metrics[1:])}.")
    if len(found := _spelled(wanted or metrics[0], metrics)) != 1:
        require_known(f"metric against {header[x]}:", wanted or "", metrics)
    return metrics[found[0]], [line for line in body if line.cell(column) == metrics[found[0]]]


def _measured(
    header: list[str], body: list[Line], columns: dict[str, int], notes: list[str]
) -> list[Line]:
    """The lines with a depth and a value. The rest are named in the notes."""
    if len(body) > MAX_ROWS:
        raise InputError(f"the table has {len(body):,} rows; the limit is {MAX_ROWS:,}")
    x, y, left_out = columns["x"], columns["y"], collections.defaultdict(list)
    kept: list[Line] = []
    asides = [re.match(f"#|({SUMMARIES})$", line.cells[0].casefold()) for line in body]
    # A first column of "#1, #2" or "mean, mean" labels the rows; it marks no comment or summary.
    labels = all(asides) or 0 in (columns.get("group"), *_named(header, GROUPS))
    for line, aside in zip(body, asides, strict=True):
        depth, value = (line.cell(column).casefold() for column in (x, y))
        if kept and (depth, value) == (header[x].casefold(), header[y].casefold()):
            raise InputError(f"line {line.number} repeats the header; remove it, or add a group")
        if not re.match(r"[+-]?([.,]?\d|inf$)", depth):
            left_out["no depth"].append(line.number)
        elif aside and not (labels if aside[1] else all(asides)):
            left_out["a comment or a summary"].append(line.number)
        elif any(line.cells[len(header) :]):
            raise InputError(
                f"line {line.number} has more cells than the header's {len(header)}; "
                "decimal commas need semicolons or tabs between the columns"
            )
        elif value in MISSING or (value == "inf" and number(depth, ".") == 0):
            left_out["no value"].append(line.number)
        else:
            kept.append(line)
    notes += [f"Left out, with {why}: line {listed(at, most=20)}." for why, at in left_out.items()]
    if not kept:
        raise InputError(f"no line has numbers under both {header[x]!r} and {header[y]!r}")
    return kept


def _groups(
    header: list[str], body: list[Line], roles: dict[str, int], depths: list, notes: list[str]
) -> tuple[np.ndarray, dict[str, list[int]]]:
    """Each row's seed, and each curve's name and rows, in order of name."""
    free = {i: [b.cell(i) for b in body] for i in range(len(header)) if i not in roles.values()}
    seed = roles.get("seed")
    for i in sorted(_named(header, SEEDS), key=lambda i: "seed" not in _key(header[i])):
        # Runs are repeats if only a counter differs, unlike `train` and `eval`, or `lr3` and `lr4`.
        kinds = {re.sub(r"(?i)(^|seed|run)[ _=#-]*\d+(?![.\d])", "", c) for c in free.get(i, ())}
        if i in free and (len(kinds) == 1 or _key(header[i]) != "run"):
            seed = i if seed is None else seed
            del free[i]
    seeds = ["" if seed is None else line.cell(seed) for line in body]
    apart, named = [roles["group"]] if "group" in roles else [], _named(header, GROUPS)
    # These may only describe the depth, as NCR's `residue` does after a workdir's `metric`.
    clocks = _named(header, ".*(epochs?|time|timestamp|date)")
    if workdir := {"arm", "seed", "metric"} <= set(header):
        clocks += range(header.index("metric"), len(header))

    def names(columns: list[int]) -> list[str]:
        return [", ".join(f"{header[i]}={line.cell(i)}" for i in columns) for line in body]

    curves = names(apart)
    for i in sorted(free, key=lambda i: (i not in named, i in clocks)):
        if _tells_apart(free[i], curves, depths, seeds, i in named, i in clocks):
            curves = names(apart := [*apart, i])
    rows = collections.defaultdict(list)
    for row, name in enumerate(curves):
        rows[name].append(row)
    told = f"{len(rows)} curves, by {', '.join(header[i] for i in apart)}; --seed or --ignore pools"
    if len(rows) > MAX_CURVES:
        raise InputError(f"the limit is {MAX_CURVES} curves, and the table has {told} a column")
    if len(rows) > 1 and not workdir:
        notes.append(f"{told} a column.")
    if not workdir and (unused := [header[i] for i in free if header[i] and i not in apart]):
        notes.append(f"Columns not used: {', '.join(unused)}.")
    return np.array(seeds), dict(sorted(rows.items()))


def _tells_apart(
    cells: list[str], curves: list[str], depths: list, seeds: list[str], named: bool, clock: bool
) -> bool:
    """A curve's label recurs at several depths. A row's id or a second measurement does not."""
    labels = list(zip(curves, cells, strict=True))
    spans = collections.Counter(label for label, _ in set(zip(labels, depths, strict=True)))
    reach, varies = [spans[label] for label in labels if label[1]], len(spans) > len(set(curves))
    if named:
        return max(reach, default=0) > 1 and (varies or not curves[0])
    if not varies or statistics.median(reach) < 2:
        return False
    before, after = (len(set(zip(by, depths, seeds, strict=True))) for by in (curves, labels))
    # A rounded measurement recurs too, but some of its values are rare.
    steady = min(reach) >= 3 or not any(re.match(r"-?\d", cell) for cell in cells)
    return after > before or (steady and not clock)
