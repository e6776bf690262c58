"""The table of arms by metrics, and its forms in CSV, Markdown and LaTeX."""

import collections
import dataclasses
import re
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from statelab.launch.analysis.claims import split
from statelab.launch.analysis.results import Results
from statelab.launch.workdir.status import FAILED

MOST_SHOWN = 8  # columns of a study's own scores
_TRAINERS = ("validation_loss", "parameters")
_BOOKKEEPING = ("skipped_steps", "diverged", FAILED)
_LATEX = {char: "\\" + char for char in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",  # after a row's end, these two would be read as its options
    "*": "{*}",
    "±": r"$\pm$",
}


@dataclasses.dataclass(frozen=True)
class Score:
    """Over all of an arm's seeds: one that gave NaN makes the mean NaN."""

    mean: float
    sd: float
    seeds: int

    @classmethod
    def of(cls, values: Collection[float]) -> "Score":
        seeds = np.array([*values], float)
        with np.errstate(all="ignore"):
            return cls(seeds.mean(), seeds.std(ddof=1) if len(seeds) > 1 else np.nan, len(seeds))

    def text(self, largest: float) -> str:
        """The largest mean in its column sets the digits."""
        if not self.sd > 0 and self.mean >= 2 and self.mean % 1 == 0:
            return number(self.mean)  # a count
        fixed = largest == 0 or 0.01 <= largest < 100
        mean, sd = (f"{x:.3f}" if fixed else number(x) for x in (self.mean, self.sd))
        return f"{mean}{f' ± {sd}' * (self.seeds > 1)} ({self.seeds})"


class Summary(NamedTuple):
    records: list[dict[str, Any]]  # a `Score` or a plain value for each column
    keys: list[str]  # the columns that name a row
    shown: list[str]  # the others that a reader sees; the CSV has all
    caption: str

    @property
    def header(self) -> list[str]:
        return [*self.keys, *self.shown]

    @property
    def rows(self) -> list[list[str]]:
        columns = ([record.get(name) for record in self.records] for name in self.header)
        return list(map(list, zip(*map(_texts, columns), strict=True)))

    def frame(self) -> pd.DataFrame:
        def flat(record: dict[str, Any]) -> Iterator[tuple[str, Any]]:
            for name, value in record.items():
                if isinstance(value, Score):
                    names = name, f"{name} sd", f"{name} seeds"
                    yield from zip(names, dataclasses.astuple(value), strict=True)
                else:
                    yield name, value

        return pd.DataFrame([dict(flat(record)) for record in self.records] or {"arm": []})

    def markdown(self) -> str:
        def line(cells: Sequence[str]) -> str:
            special = r"[\\`*|<>\[\]&~$]|(?<![^\W_])_|_(?![^\W_])"
            return f"| {' | '.join(re.sub(special, r'\\\g<0>', _one_line(c)) for c in cells)} |"

        lines = map(line, [self.header, ["---"] * len(self.header), *self.rows])
        return "\n".join([*lines, "", self.caption, ""])

    def latex(self) -> str:
        def line(cells: Sequence[str]) -> str:
            return " & ".join(_one_line(c).translate(str.maketrans(_LATEX)) for c in cells) + r" \\"

        return "\n".join(
            [
                f"% Needs booktabs. {self.caption}",
                rf"\begin{{tabular}}{{{'l' * len(self.keys)}{'r' * len(self.shown)}}}",
                *(r"\toprule", line(self.header), r"\midrule", *map(line, self.rows)),
                *(r"\bottomrule", r"\end{tabular}", ""),
            ]
        )


def arms_by_metrics(results: Results) -> Summary:
    """A row for each cell, and a column for each metric at each value of its own conditions."""
    rows = results.finished
    keys = ["arm", *results.conditions, *results.varied, *results.tuned]
    inner = [name for name in rows if name not in (*keys, "seed", "metric", "value", "label")]
    names: dict[str, dict[str, None]] = {metric: {} for metric in rows["metric"].unique()}
    records = []
    for record, of_cell in split(rows, keys, sort=False):
        found: dict[str, dict] = collections.defaultdict(lambda: collections.defaultdict(list))
        for row in of_cell.to_dict("records"):
            where = [f"{k}={row[k]}" for k in inner if pd.isna(row[k]) is not True]
            name = " ".join([row["metric"], *where])
            found[name][row["seed"]].append(row["value"])
            names[row["metric"]][name] = None
        scores = {name: Score.of([*map(np.mean, seeds.values())]) for name, seeds in found.items()}
        records.append(record | scores)
    own = [list(columns) for m, columns in names.items() if m not in (*_TRAINERS, *_BOOKKEEPING)]
    # The first metric is the study's main one, and gets the columns that the others leave.
    room = max(MOST_SHOWN // 2, MOST_SHOWN + 1 - len(own))
    shown = (
        [*_spread(own[0], room), *(columns[-1] for columns in own[1:])][:MOST_SHOWN] if own else []
    )
    more = " summary.csv has the other metrics and conditions." * (sum(map(len, own)) > len(shown))
    shown += [name for name in _TRAINERS if name in names]
    return Summary(records, keys, shown, f"Mean ± sd (seeds).{more}")


def _spread(names: list[str], count: int) -> list[str]:
    return [
        names[at] for at in np.unique(np.linspace(0, len(names) - 1, count).round().astype(int))
    ]


def number(value: float) -> str:
    return f"{value:,.0f}" if 100 <= abs(value) < 1e12 else f"{value:.3g}"


def _texts(column: Sequence[Any]) -> Iterator[str]:
    largest = np.fmax.reduce([abs(x.mean) for x in column if isinstance(x, Score)], initial=0)
    for value in column:
        if isinstance(value, Score):
            yield value.text(float(largest))
        else:
            yield "" if value is None else number(value) if isinstance(value, float) else str(value)


def _one_line(text: str) -> str:
    return " ".join(text.split())
