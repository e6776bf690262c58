"""The forecasts of `--seal-before`: sealed on the first run, and read back on every run."""

import dataclasses

from etils import epath

from ncr.scaling.curve import Curve
from ncr.scaling.forecast import TOLERANCE, Forecast
from ncr.scaling.ranking import Ranking
from statelab.data.files import read_json
from statelab.launch.errors import InputError
from statelab.launch.workdir import seals


def sealed_forecasts(
    path: epath.Path,
    before: float,
    early: dict[str, Curve],
    rankings: dict[str, Ranking],
    asked: dict[str, str | float | None],
) -> tuple[dict[str, Forecast], dict[str, object]]:
    """Each ranked group's forecast, and an account of the seal.

    `asked` has the `family`, `errors` and `tolerance`, where the user gave them.
    """
    # A seal outlives a change of letter case, unless the case is what tells two curves apart.
    key = str.casefold if len(set(map(str.casefold, early))) == len(early) else str
    groups = {key(name): [[key(name)], curve.depths, curve.values] for name, curve in early.items()}
    subject, new = seals.fingerprint([before, groups]), not path.exists()
    if new:
        made = {key(name): _forecast(name, r, asked) for name, r in rankings.items()}
        seals.seal(path, {"before": before, "forecasts": made}, subject)
    sealed, content = seals.unseal(path), read_json(path)
    if content["subject"] != subject:
        raise seals.SealError(
            f"{path} was sealed for other rows before depth {before:g}, or for another column; "
            "restore them, or start another --seal"
        )
    forecasts = {
        name: Forecast(**sealed["forecasts"][key(name)])
        for name in early
        if key(name) in sealed["forecasts"]
    }
    for forecast in forecasts.values():
        for option, value in asked.items():
            if value not in (None, was := getattr(forecast, option)):
                raise seals.SealError(f"{path} was sealed with --{option} {was}, not {value}")
    return forecasts, {"path": str(path), "before": before, "new": new, "sha256": content["sha256"]}


def _forecast(group: str, ranking: Ranking, asked: dict) -> dict:
    family = asked["family"] or ranking.best.name
    if family in ranking.refused:
        raise InputError(
            f"cannot seal {family}{group and f' for {group}'}: {ranking.refused[family]}"
        )
    (fit,) = (fit for fit in ranking.fits if fit.name == family)
    return dataclasses.asdict(Forecast.of(fit, asked["tolerance"] or TOLERANCE))
