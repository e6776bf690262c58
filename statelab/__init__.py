"""Seed-sweep studies of what a sequence model can remember and compose.

>>> import statelab
>>> "s5" in statelab.studies()
True
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from statelab.launch.analysis.claims import Claim, Vacuous, Verdict, by_seed, median
    from statelab.launch.analysis.report import Report
    from statelab.launch.analysis.results import Figure
    from statelab.launch.comparing import compare
    from statelab.launch.loading import load
    from statelab.launch.recipe import Recipe
    from statelab.launch.reporting import report
    from statelab.launch.running import run
    from statelab.launch.settings import Setting
    from statelab.launch.studies import studies
    from statelab.launch.study import Cell, Study, Trained
    from statelab.launch.workdir.status import status

__all__ = [
    "Cell",
    "Claim",
    "Figure",
    "Recipe",
    "Report",
    "Setting",
    "Study",
    "Trained",
    "Vacuous",
    "Verdict",
    "by_seed",
    "compare",
    "load",
    "median",
    "report",
    "run",
    "status",
    "studies",
]

# Names load on first use, so that `statelab --help` does not wait for JAX.
_HOMES = {
    "analysis.claims": ("Claim", "Vacuous", "Verdict", "by_seed", "median"),
    "analysis.report": ("Report",),
    "analysis.results": ("Figure",),
    "comparing": ("compare",),
    "loading": ("load",),
    "recipe": ("Recipe",),
    "reporting": ("report",),
    "running": ("run",),
    "settings": ("Setting",),
    "studies": ("studies",),
    "study": ("Cell", "Study", "Trained"),
    "workdir.status": ("status",),
}


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return importlib.import_module("importlib.metadata").version("statelab")
    for module, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(f"statelab.launch.{module}"), name)
    raise AttributeError(f"module 'statelab' has no attribute {name!r}")
