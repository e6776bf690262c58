"""A table as people save it: its cells, and the numbers in them."""

import csv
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
    if len(lines := [line.strip(" ") + "\n" for line in text.split("\n")]) > MAX_LINES + 1:
        raise InputError(f"{path} is longer than the limit of {MAX_LINES:,} lines")
    unpadded = re.sub(r" *([,;\t|]) *", r"\1", "".join(line[:2000] for line in lines[:100]))
    dialect = clevercsv.Detector().detect(unpadded, delimiters=",;\t| ")
    if dialect is None or not dialect.delimiter:
        raise InputError(f"{path} has no columns parted by commas, semicolons, tabs or spaces")
    reader = csv.reader(lines, delimiter=dialect.delimiter, skipinitialspace=True)
    try:
        found = [Line(reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
    except csv.Error as error:
        raise InputError(f"line {reader.line_num} of {path}: {error}") from error
    return [line for line in found if any(line.cells)], dialect.delimiter


def number(cell: str, mark: str) -> float:
    """NaN for a cell that is no number with this decimal mark."""
    if not (match := _NUMBER[mark].fullmatch(cell)):
        return math.nan
    sign, whole, fraction, exponent, percent = match.groups("")
    value = float(f"{sign}0{''.join(filter(str.isdigit, whole))}.{fraction}{exponent}")
    return value / 100 if percent else value


def is_number(cell: str) -> bool:
    return any(math.isfinite(number(cell, mark)) for mark in ".,")


def numbers(cells: Sequence[tuple[int, str]], separator: str, mark: str | None) -> list[float]:
    """Read (line, cell) pairs with one decimal mark: the only one that fits, or the usual one."""
    marks, readings, unread = mark or (",." if separator == ";" else ".,"), [], []
    for each in marks:
        values = [number(cell, each) for _, cell in cells]
        if all(map(math.isfinite, values)):
            readings.append(values)
            continue
        line, cell = next(at for at, v in zip(cells, values, strict=True) if not math.isfinite(v))
        unread.append(f"{cell!r} on line {line}")
        if not is_number(cell):
            raise InputError(f"line {line}: {cell!r} is not a finite number")
    if not readings:
        how = f"--decimal {mark}" if mark else "one decimal mark"
        raise InputError(f"{' and '.join(unread)} cannot be read with {how}")
    if not any(marks[0] in cell for _, cell in cells):
        for (line, cell), usual, other in zip(cells, readings[0], readings[-1], strict=True):
            if usual != other:
                fix = "give --decimal . or --decimal ,"
                raise InputError(f"line {line}: {cell!r} could be {usual:g} or {other:g}; {fix}")
    return readings[0]
