"""The access table, as the terminal and the reports show it."""

from collections.abc import Mapping
from typing import NamedTuple

import humanize

from ssm_hybrid.access.structure import BINDING_BITS, LENGTH, Access

HEADER = ("Model", "Class", "ρ", "State", "Windows", "KV bytes a token", "KV a million", "Read")


class Table(NamedTuple):
    header: tuple[str, ...]
    rows: list[tuple[str, ...]]
    caption: str


def tabulate(models: Mapping[str, Access], length: int = LENGTH, bits: int = BINDING_BITS) -> Table:
    def size(count: float) -> str:
        return humanize.naturalsize(count, binary=True).replace("Bytes", "B") if count else "0"

    rows: list[tuple[str, ...]] = [
        (
            name,
            access.access_class,
            f"{access.global_layers}/{len(access.layers)}",
            size(access.state_bytes),
            size(access.window_bytes),
            f"{access.kv_bytes_per_token:,.10g}",
            size(access.kv_bytes_per_token * 10**6),
            size(access.read_bytes(length)),
            "never" if (load := access.floor_load(bits)) is None else f"{load:,}",
        )
        for name, access in models.items()
    ]
    caption = (
        f"ρ: the share of layers with global attention. Read: what one token reads after {length:,}"
        f" others. Floor: the number of {bits}-bit bindings above which exact recall must fail."
    )
    return Table((*HEADER, "Floor"), rows, caption)
