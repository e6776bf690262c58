"""Seed-sweep studies of what a sequence model can remember and compose.

>>> import statelab
>>> "s5" in statelab.studies()
True
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from statelab.launch.analysis.claims import Claim, Vacuous, Verdict
    from statelab.launch.analysis.results import Figure
    from statelab.launch.loading import load
    from statelab.launch.recipe import Recipe
    from statelab.launch.reporting import report
    from statelab.launch.running import run
    from statelab.launch.studies import studies
    from statelab.launch.study import Cell, Study, Trained
    from statelab.launch.workdir.status import status

__all__ = [
    "Cell",
    "Claim",
    "Figure",
    "Recipe",
    "Study",
    "Trained",
    "Vacuous",
    "Verdict",
    "load",
    "report",
    "run",
    "status",
    "studies",
]

# Names load on first use, so that `statelab --help` does not wait for JAX.
_HOMES = {
    "analysis.claims": ("Claim", "Vacuous", "Verdict"),
    "analysis.results": ("Figure",),
    "loading": ("load",),
    "recipe": ("Recipe",),
    "reporting": ("report",),
    "running": ("run",),
    "workdir.status": ("status",),
    "studies": ("studies",),
    "study": ("Cell", "Study", "Trained"),
}


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(f"statelab.launch.{module}"), name)
    raise AttributeError(f"module 'statelab' has no attribute {name!r}")
