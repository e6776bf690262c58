"""A table as people save it: its cells, and the numbers in them."""

import csv
import io
import itertools
import math
import re
import unicodedata
from collections.abc import Sequence
from typing import NamedTuple

import clevercsv
from etils import epath

from statelab.data.corpus import decode
from statelab.launch.errors import InputError

MAX_BYTES = 30_000_000
MAX_LINES = 400_000
MISSING = frozenset(["", "-", "na", "n/a", "#n/a", "nan", "null", "none"])
_SAMPLED_LINES = 100
_GROUPING = {".": ", '’", ",": ". '’"}  # what may part thousands, for each decimal mark
_NUMBER = {
    mark: re.compile(
        rf"([+-]?)([1-9]\d{{0,2}}(?:[{grouping}]\d{{3}})+(?!.*[eE])|\d+|(?=[{mark}]\d))"
        rf"(?:[{mark}](\d*))?([eE][+-]?\d+)? ?(%?)"
    )
    for mark, grouping in _GROUPING.items()
}


class Line(NamedTuple):
    number: int
    cells: list[str]

    def cell(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""


def read_lines(path: epath.Path) -> tuple[list[Line], str]:
    """The lines that hold something, and their separator."""
    if path.stat().length > MAX_BYTES:
        raise InputError(f"{path} is larger than the limit of {MAX_BYTES // 10**6} MB")
    try:
        text = decode(path.read_bytes(), path)
    except ValueError as error:
        raise InputError(f"{path} is not text; save the table as CSV") from error
    # Normalising would turn 10² into 102; with a caret it is refused as no number.
    text = re.sub(r"(?<=\d)(?=[⁰¹²³⁴⁵⁶⁷⁸⁹⁻])", "^", text)
    text = unicodedata.normalize("NFKC", text).replace("−", "-")
    if text.count("\n") > MAX_LINES:
        raise InputError(f"{path} is longer than the limit of {MAX_LINES:,} lines")
    lines = [line.strip(" \n") + "\n" for line in io.StringIO(text, newline=None)]
    sample = itertools.islice((line[:2000] for line in lines if line.strip()), _SAMPLED_LINES)
    unpadded = re.sub(r" *([,;\t|]) *", r"\1", "".join(sample))
    dialect = clevercsv.Detector().detect(unpadded, delimiters=",;\t| ")
    if dialect is None or not dialect.delimiter:
        raise InputError(f"{path} has no columns parted by commas, semicolons, tabs or spaces")
    reader = csv.reader(lines, delimiter=dialect.delimiter, skipinitialspace=True)
    try:
        found = [Line(reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
    except csv.Error as error:
        raise InputError(f"line {reader.line_num} of {path}: {error}") from error
    return [line for line in found if any(line.cells)], dialect.delimiter


def number(cell: str, mark: str) -> float | None:
    if not (match := _NUMBER[mark].fullmatch(cell)):
        return None
    sign, whole, fraction, exponent, percent = match.groups("")
    value = float(f"{sign}0{''.join(filter(str.isdigit, whole))}.{fraction}{exponent}")
    return value / 100 if percent else value


def is_number(cell: str) -> bool:
    return any(pattern.fullmatch(cell) for pattern in _NUMBER.values())


def numbers(cells: Sequence[tuple[int, str]], separator: str, mark: str | None) -> list[float]:
    """Read (line, cell) pairs with one decimal mark: the only one that fits, or the usual one."""
    for line, cell in cells:
        if not is_number(cell):
            raise InputError(f"line {line}: {cell!r} is not a finite number")
    readings = {m: [number(cell, m) for _, cell in cells] for m in mark or ".,"}
    fitting = {m: values for m, values in readings.items() if None not in values}
    if not fitting:
        unread = (cells[values.index(None)] for values in readings.values())
        where = " and ".join(f"{cell!r} on line {line}" for line, cell in unread)
        raise InputError(
            f"{where} cannot be read with {f'--decimal {mark}' if mark else 'one decimal mark'}"
        )
    usual = "," if separator == ";" else "."
    if len(fitting) == 2 and not any(usual in cell for _, cell in cells):
        for (line, cell), point, comma in zip(cells, *fitting.values(), strict=True):
            if point != comma:
                raise InputError(
                    f"line {line}: {cell!r} could be {point:g} or {comma:g}; "
                    "give --decimal . or --decimal ,"
                )
    values = fitting.get(usual) or next(iter(fitting.values()))
    for (line, cell), value in zip(cells, values, strict=True):
        if value is None or math.isinf(value):
            raise InputError(f"line {line}: {cell!r} is not a finite number")
    return values  # type: ignore[return-value]
