"""The findings of `statelab fit`, as text or as JSON."""

import json
import math
from collections.abc import Iterator
from typing import Any

from ncr.scaling.curve import listed
from ncr.scaling.ranking import TIE
from statelab.launch.terminal import print_table, stdout


def print_json(findings: dict[str, Any]) -> None:
    print(json.dumps(_plain(findings), indent=1, allow_nan=False))


def _plain(item: Any) -> Any:
    """JSON has no infinity or NaN, so those become null."""
    item = item._asdict() if hasattr(item, "_asdict") else item
    if isinstance(item, dict):
        return {key: _plain(value) for key, value in item.items()}
    if isinstance(item, list | tuple):
        return [_plain(value) for value in item]
    return None if isinstance(item, float) and not math.isfinite(item) else item


def print_text(findings: dict[str, Any]) -> None:
    def say(*lines: str) -> None:
        for line in lines:
            stdout.print(line, soft_wrap=True)

    seal = findings["seal"]
    window = f", before depth {seal['before']:g}" if seal else ""
    say(f"{findings['y']} against {findings['x']}{window}. Observable: {findings['observable']}.")
    say(*findings["notes"])
    for found in findings["curves"]:
        group = f"{found['group']}: " if found["group"] else ""
        seeds = f", from {found['seeds']} seeds" if found["seeds"] > 1 else ""
        say("", f"{group}{found['rows']} rows at {found['depths']} depths{seeds}")
        if "ranking" in found:
            header = ["Family", "Errors", "ΔAICc", "Held-out RMSE", "Parameters [95% interval]"]
            print_table(header, map(_row, found["ranking"]))
        say(*_remarks(found))
    if seal:
        state = "Sealed in" if seal["new"] else "Scored against the seal in"
        say("", f"{state} {seal['path']}, SHA-256 {seal['sha256']}")
    if findings["plot"]:
        say(f"Figure: {findings['plot']}")


def _row(fit: dict[str, Any]) -> list[str]:
    return [
        fit["family"],
        fit["errors"],
        f"{fit['delta_aicc']:.1f}",
        f"{fit['held_out'].rmse:.3g}" if fit["held_out"] else "",
        "\n".join(f"{name} = {estimate}" for name, estimate in fit["parameters"].items()),
    ]


def _remarks(found: dict[str, Any]) -> Iterator[str]:
    if "ranking" in found:
        yield f"Best: {found['best']}, U = {found['ranking'][0]['formula']}."
        if rivals := found["tied"][1:]:
            yield f"The data cannot tell it from {' or '.join(rivals)} (ΔAICc under {TIE:g})."
    if laws := found.get("composition"):
        yield f"Composition laws not ruled out: {', '.join(laws['consistent_with']) or 'none'}."
    if coupling := found.get("coupling"):
        # A pure power is the shifted one with R* = 1.
        yield from _coupling(coupling, bool({"power", "shifted-power"} & set(found["tied"])))
    if error := found.get("suppression"):
        interval = (
            " [{:.2f}, {:.2f}]".format(*error.endpoint_interval) if error.endpoint_interval else ""
        )
        spread = "" if error.standard_error is None else f"SE {error.standard_error:.2f}, "
        yield (
            f"Error suppression exponent: endpoint {error.endpoint:.2f}{interval}, "
            f"regression {error.regression:.2f} ({spread}R² {error.r_squared:.2f})."
        )
        if error.left_out:
            yield f"It leaves out depth {listed(error.left_out)}, where the error is 0."
    for reason in dict.fromkeys(found["not_computed"].values()):
        parts = [what for what, why in found["not_computed"].items() if why == reason]
        yield f"Not computed: {', '.join(parts)}: {reason}."
    if forecast := found.get("forecast"):
        yield _forecast(forecast)


def _coupling(coupling: dict[str, Any], plausible: bool) -> Iterator[str]:
    others = [
        f"{name} {coupling[name]:.3f}"
        for name in ("linearisation", "derivative")
        if coupling[name] is not None
    ]
    yield "; ".join([f"Coupling β = {coupling['beta']} by direct fit", *others]) + "."
    if not plausible:
        yield "The shifted power is not among the best families, so no constant β describes this."
    if not (law := coupling["growth"]):
        yield "The fit lies outside the growth equation's domain, 0 ≤ β < 1."
    elif plausible:
        yield (
            f"With a = {law['a']:.3g}, the elasticity is half of α at depth "
            f"{law['half_elasticity_at']:.3g}, and above 1 beyond {law['superlinear_beyond']:.3g}."
        )
    if coupling["local"]:
        windows = (f"{w.beta:.3g} ({w.first:.4g} to {w.last:.4g})" for w in coupling["local"])
        yield f"Local β: {', '.join(windows)}."
    if ceiling := coupling.get("ceiling"):
        yield f"α ≤ 1/(1 − γ) = {ceiling['limit']}: {ceiling['label']} ({ceiling['status']})."


def _forecast(forecast: dict[str, Any]) -> str:
    heading = f"Forecast by {forecast['family']}: {forecast['label']}"
    if forecast["reason"]:
        return f"{heading} ({forecast['reason']})."
    return (
        f"{heading}. Exponent {forecast['predicted']:.3f} predicted, {forecast['observed']:.3f} "
        f"observed; difference {forecast['difference']} against ±{forecast['tolerance']:g}. "
        f"The later values are {forecast['level']:.3g}× the forecast."
    )
