"""Turns the measurements into the figures that the H100 targets are stated in."""

from collections.abc import Iterator, Mapping, Sequence

from benchmarks.accelerator import problems
from benchmarks.accelerator.primitives import FLA, MAXTEXT
from benchmarks.accelerator.steps import ARMS, NCR_CELLS
from benchmarks.accelerator.worker import Row

COLUMNS = ("figure", "here", "published", "target on an H100", "from")
PUBLISHED_NCR_HOURS = 18.4
# The mean over three seeds of the authors' wall time for the arm that `steps` times.
PUBLISHED_SECONDS = {"s5": 334, "conjunction": 14_168}
SPEEDUP = 20


def figures(
    primitives: Sequence[Row], steps: Sequence[Row], missing: Mapping[str, str]
) -> Iterator[Row]:
    timed = [row for row in steps if "not measured" not in row]
    minutes = {(row["study"], row["arm"], row["seeds"]): row["projected minutes"] for row in timed}
    yield _ncr_minutes(minutes)
    for study in PUBLISHED_SECONDS:
        yield _seeds_an_hour(study, minutes)
    for peer, target in ((MAXTEXT, "above 1"), (FLA, "2")):
        row = {"figure": f"delta_rule's least lead over {peer}", "target on an H100": target}
        yield row | (
            {"not measured": missing[peer]} if peer in missing else _lead(peer, primitives)
        )


def _ncr_minutes(minutes: Mapping[tuple, float]) -> Row:
    row = {
        "figure": "projected minutes to train the 18 NCR cells",
        "published": 60 * PUBLISHED_NCR_HOURS,
        "target on an H100": "under 20",
    }
    if untimed := [cell[1] for cell in NCR_CELLS if cell not in minutes]:
        return row | {"not measured": f"no step time for {', '.join(untimed)}"}
    return row | {"here": sum(minutes[cell] for cell in NCR_CELLS), "from": "four arms in turn"}


def _seeds_an_hour(study: str, minutes: Mapping[tuple, float]) -> Row:
    published = 3600 / PUBLISHED_SECONDS[study]
    row = {
        "figure": f"projected seeds an hour, {study} {ARMS[study]}",
        "published": published,
        "target on an H100": SPEEDUP * published,
    }
    rates = {seeds: 60 * seeds / m for (name, _, seeds), m in minutes.items() if name == study}
    if not rates:
        return row | {"not measured": "no step time"}
    seeds = max(rates, key=rates.__getitem__)
    basis = f"{seeds} seeds; {rates[seeds] / published:.3g}× the published rate"
    return row | {"here": rates[seeds], "from": basis}


def _lead(peer: str, primitives: Sequence[Row]) -> Row:
    """The least over shapes and the peer's settings, so every shape must have been timed."""
    rows = [r for r in primitives if r["function"] == "delta_rule" and r.get("peer") == peer]
    timed = [row for row in rows if "lead" in row]
    if untimed := set(problems.SHAPES["delta_rule"]) - {row["shape"] for row in timed}:
        return {"not measured": f"no time at {', '.join(map(str, sorted(untimed)))}"}
    basis = f"{len(timed)} of {len(rows)} pairs of shape and setting"
    basis += ", so an upper bound" if len(timed) < len(rows) else ""
    return {"here": min(row["lead"] for row in timed), "from": basis}
