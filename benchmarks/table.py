"""Markdown tables, printed a row at a time."""

from typing import Any


def header(*columns: str) -> None:
    row(*columns)
    row(*["---"] * len(columns))


def row(*cells: Any) -> None:
    print(line(*cells), flush=True)


def line(*cells: Any) -> str:
    def text(cell: Any) -> str:
        if isinstance(cell, tuple):
            return ", ".join(map(str, cell))
        return number(cell) if isinstance(cell, float) else str(cell)

    return f"| {' | '.join(text(cell).replace('|', '&#124;') for cell in cells)} |"


def number(x: float) -> str:
    """Three significant figures, and no exponent for large values."""
    return f"{x:.3g}" if x < 100 else f"{x:.0f}"
