"""Tables and notes for a terminal or a notebook. Users' text is never read as markup."""

from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Table

stdout = Console(markup=False, emoji=False, highlight=False)
stderr = Console(markup=False, emoji=False, highlight=False, stderr=True)


def note(text: str) -> None:
    stderr.print(text, soft_wrap=True)


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for name in header:
        table.add_column(name, overflow="fold")
    for row in rows:
        table.add_row(*map(str, row))
    # A log has no width to fit, and is easier to search with a row on each line.
    shown = stdout.is_terminal or stdout.is_jupyter
    (stdout if shown else Console(markup=False, emoji=False, width=10_000)).print(table)
