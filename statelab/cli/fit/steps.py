"""`statelab fit` from start to finish: read, rank, seal, score, draw and print."""

import dataclasses
import re

from etils import epath

from ncr.scaling import conjectures
from ncr.scaling.curve import CannotFit, Curve, Estimate
from ncr.scaling.families import FAMILIES
from ncr.scaling.forecast import Forecast
from ncr.scaling.ranking import rank
from statelab.cli.fit import findings, printing
from statelab.cli.fit.curves import Source, read_curves
from statelab.cli.fit.sealing import sealed_forecasts
from statelab.launch.errors import InputError, require_known


def run(
    file: str,
    ignore: tuple[str, ...],
    decimal: str | None,
    complement: bool,
    observable: str | None,
    errors: str | None,
    seal_before: float | None,
    seal: str | None,
    family: str | None,
    tolerance: float | None,
    gamma: tuple[float, float, float] | None,
    plot: str | None,
    no_plot: bool,
    as_json: bool,
    **columns: str | None,
) -> None:
    if family is not None:
        require_known("family", family, FAMILIES)
    source = read_curves(file, columns | {f"ignore {name}": name for name in ignore}, decimal)
    observables = {
        g: observable or _observable(q, complement) for g, q in source.quantities.items()
    }
    whole = _complement(source) if complement else source
    source = _after_zero(whole)
    leverage = _leverage(gamma, set(observables.values()))
    figure = None if no_plot else epath.Path(plot or f"{source.stem}.fit.png").expanduser()
    if figure:
        from statelab.cli.fit import drawing  # Matplotlib is slow to import

        drawing.check_target(figure)

    fitted = source.curves
    if seal_before is not None:
        fitted = {group: c.where(c.depths < seal_before) for group, c in fitted.items()}
    rankings, found = {}, {}
    for group, curve in fitted.items():
        refusal = {}
        try:
            rankings[group] = rank(curve, errors)
        except CannotFit as reason:
            refusal = {"ranking": str(reason)}
        found[group] = findings.find(curve, rankings.get(group), observables[group], leverage)
        found[group]["not_computed"] |= refusal
    if not rankings and (
        seal_before is not None or not any(f.get("suppression") for f in found.values())
    ):
        group, first = next(iter(found.items()))
        window = "" if seal_before is None else f" before depth {seal_before:g}"
        raise InputError(
            f"cannot fit {group or source.y}{window}: {first['not_computed']['ranking']}"
        )

    forecasts: dict[str, Forecast] = {}
    account = None
    if seal_before is not None:
        path = epath.Path(seal or f"{source.stem}.seal-{seal_before:g}.json").expanduser()
        asked = {"family": family, "errors": errors, "tolerance": tolerance}
        early = {group: c.where(c.depths < seal_before) for group, c in whole.curves.items()}
        forecasts, account = sealed_forecasts(path, seal_before, early, rankings, asked)
        for group, forecast in forecasts.items():
            curve = source.curves[group]
            score = forecast.score(curve.where(curve.depths >= seal_before))._asdict()
            found[group]["forecast"] = {
                "family": forecast.family,
                "tolerance": forecast.tolerance,
            } | score

    (printing.print_json if as_json else printing.print_text)(
        {
            "x": source.x,
            "y": source.y,
            "observable": " and ".join(sorted(set(observables.values()))),
            "notes": source.notes,
            "curves": [{"group": group} | of_group for group, of_group in found.items()],
            "seal": account,
            "plot": figure and str(figure),
        }
    )
    if figure:  # last, so that a folder that cannot be written costs only the figure
        drawing.draw(figure, source, rankings, forecasts)


def _observable(quantity: str, complement: bool) -> str:
    error = re.search(
        r"(?<![a-z])(err|errors?|loss|r?mse|mae|perplexity)(?![a-z])", quantity.lower()
    )
    return "error" if bool(error) != complement else "capability"


def _after_zero(source: Source) -> Source:
    """A power has no value at depth 0, and families compare only on the same rows."""
    begin = {g: c for g, c in source.curves.items() if c.depths[0] == 0 < c.depths[-1]}
    if not begin:
        return source
    which = "" if len(begin) == len(source.curves) else f" of {'; '.join(begin)}"
    note = f"Left out: {source.x} 0{which}, where a power law has no value. The rest is fitted."
    curves = source.curves | {group: c.where(c.depths > 0) for group, c in begin.items()}
    return dataclasses.replace(source, curves=curves, notes=[*source.notes, note])


def _complement(source: Source) -> Source:
    # Rounding can leave a cosine just above 1.
    if (most := max(curve.values.max() for curve in source.curves.values())) > 1.001:
        raise InputError(f"--complement needs values up to 1, and {source.y} reaches {most:g}")
    curves = {g: Curve.of(c.depths, 1 - c.values, c.seeds) for g, c in source.curves.items()}
    stem = epath.Path(f"{source.stem}.complement")
    return dataclasses.replace(source, y=f"1 − {source.y}", curves=curves, stem=stem)


def _leverage(gamma: tuple[float, float, float] | None, observables: set[str]) -> Estimate | None:
    if gamma is None:
        return None
    if "capability" not in observables:
        raise InputError("--gamma needs a capability: the ceiling says nothing of an error")
    try:
        conjectures.ceiling(Estimate(*gamma))
    except ValueError as error:
        raise InputError(f"--gamma: {error}") from error
    return Estimate(*gamma)
