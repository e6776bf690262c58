"""Markdown tables, printed a row at a time."""

from typing import Any


def header(*columns: str) -> None:
    row(*columns)
    row(*["---"] * len(columns))


def row(*cells: Any) -> None:
    def text(cell: Any) -> str:
        if isinstance(cell, tuple):
            return ", ".join(map(str, cell))
        return number(cell) if isinstance(cell, float) else str(cell)

    print(f"| {' | '.join(map(text, cells))} |", flush=True)


def number(x: float) -> str:
    """Three significant figures, and no exponent for large values."""
    return f"{x:.3g}" if x < 100 else f"{x:.0f}"
