"""Tables and notes for a terminal or a notebook. Users' text is never read as markup."""

import io
import sys
from collections.abc import Iterable, Sequence
from typing import TextIO

from rich import box
from rich.console import Console
from rich.table import Table

stdout = Console(markup=False, emoji=False, highlight=False)
stderr = Console(markup=False, emoji=False, highlight=False, stderr=True)


def note(text: str) -> None:
    stderr.print(text, soft_wrap=True)


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    if stdout.is_terminal or stdout.is_jupyter:
        stdout.print(_table(header, rows))
    else:
        _unbounded(sys.stdout).print(_table(header, rows))


def plain_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    _unbounded(text := io.StringIO()).print(_table(header, rows))
    return text.getvalue()


def _unbounded(file: TextIO) -> Console:
    """A log has no width to fit, and is easier to search with a row on each line."""
    return Console(file=file, markup=False, emoji=False, width=10_000)


def _table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for name in header:
        table.add_column(name, overflow="fold")
    for row in rows:
        table.add_row(*map(str, row))
    return table
