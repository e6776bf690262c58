"""Each seed's record of the runs that trained and measured it."""

import collections
from collections.abc import Iterator, Sequence
from typing import Any

from etils import epath

from statelab.data.files import in_parallel, read_intact, write_json
from statelab.launch.workdir.store import Workdir, each_seed

FILE = "origin.json"
Origin = dict[str, Any]


def history(folder: epath.Path) -> list[Origin]:
    """Oldest first. An empty origin is one that is not known, as in format 1."""
    return read_intact(folder / FILE, "what made this seed counts as unknown") or [{}]


def record(folder: epath.Path, origin: Origin) -> None:
    """Note that a run is about to work on a seed."""
    earlier = history(folder) if (folder / "checkpoints").exists() else []
    if earlier[-1:] != [origin]:
        write_json(folder / FILE, [*earlier, origin])


def differences(workdirs: Sequence[Workdir]) -> list[str]:
    """A line for each way in which the finished seeds were not all made alike."""
    made: dict[str, dict[str, dict[str, list[int]]]] = collections.defaultdict(dict)
    for workdir in workdirs:
        slots = list(each_seed(workdir.manifest().cells))
        folders = [workdir.folder(*slot) for slot in slots]
        found = in_parallel(lambda f: (f / "result.json").exists() and history(f), folders)
        for (entry, seed), origins in zip(slots, found, strict=True):
            for aspect, value in dict.fromkeys(_aspects(entry.name, origins or [])):
                made[aspect].setdefault(value, {}).setdefault(entry.name, []).append(seed)
    return [
        f"{aspect}: " + "; ".join(f"{value} for {_named(cells)}" for value, cells in values.items())
        for aspect, values in made.items()
        if len(values) > 1 or aspect == "trained on"
    ]


def _aspects(cell: str, origins: Sequence[Origin]) -> Iterator[tuple[str, str]]:
    for origin in origins:
        if "from" in origin:
            if origin["step"] < origin["steps"]:
                yield "trained on", f"from step {origin['step']} of {origin['from']}"
            continue
        yield "origin", "recorded" if origin else "not recorded"
        if origin:
            yield from origin["versions"].items()
            yield "hardware", origin["hardware"]["device"]
            yield f"code of {cell} under Python {origin['versions']['python']}", origin["own code"]


def _named(cells: dict[str, list[int]]) -> str:
    named = [f"seed{'s' * (len(s) > 1)} {', '.join(map(str, s))} of {c}" for c, s in cells.items()]
    return " and ".join(named) if len(named) < 3 else f"{named[0]} and {len(named) - 1} more cells"
