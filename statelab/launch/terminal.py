"""Tables and notes for a terminal or a notebook. Users' text is never read as markup."""

import io
import re
import sys
from collections.abc import Iterable, Sequence
from typing import Any, TextIO

from rich import box
from rich.cells import cell_len
from rich.console import Console
from rich.table import Table
from rich.text import Text

GAP = 3  # between a table's columns


def visible(text: str) -> str:
    """A terminal would obey an escape code."""
    return re.sub("[\0-\b\v-\x1f\x7f-\x9f]", lambda found: f"\\x{ord(found[0]):02x}", text)


class _Console(Console):
    def __init__(self, **options: Any) -> None:
        super().__init__(markup=False, emoji=False, highlight=False, **options)

    def render_str(self, text: str, **options: Any) -> Text:
        return super().render_str(visible(text), **options)


stdout, stderr = _Console(), _Console(stderr=True)


def note(text: str) -> None:
    stderr.print(text, soft_wrap=True)


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    if stdout.is_terminal or stdout.is_jupyter:
        stdout.print(_table(header, rows))
    else:
        _unbounded(sys.stdout).print(_table(header, rows))


def print_wide_table(header: Sequence[str], rows: Sequence[Sequence[str]], keys: int) -> None:
    """In as many parts as a terminal needs, each with the first `keys` columns."""
    columns, room = list(zip(header, *rows, strict=True)), stdout.width + GAP
    parts: list[list[Sequence[str]]] = [[*columns[:keys]]]
    for column in columns[keys:]:
        width = sum(GAP + max(map(cell_len, cells)) for cells in (*parts[-1], column))
        if stdout.is_terminal and width > room and len(parts[-1]) > keys:
            parts.append([*columns[:keys]])
        parts[-1].append(column)
    for part in parts:
        names, *cells = zip(*part, strict=True)
        print_table(names, cells)
        stdout.print()


def plain_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    _unbounded(text := io.StringIO()).print(_table(header, rows))
    return text.getvalue()


def _unbounded(file: TextIO) -> Console:
    """A log has no width to fit, and is easier to search with a row on each line."""
    return _Console(file=file, width=10_000)


def _table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for name in header:
        table.add_column(name, overflow="fold")
    for row in rows:
        table.add_row(*map(str, row))
    return table
