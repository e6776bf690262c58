"""`statelab compare`, from Python."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from statelab.launch.analysis.report import Report
from statelab.launch.running import run
from statelab.launch.studies.compare import Comparison, Mixers


def compare(
    mixers: Mixers | str | Path, overrides: Mapping[str, Any] | None = None, **options: Any
) -> Report | None:
    """Train mixers beside baselines of equal size. The report's `summary` is the table.

    Args:
        mixers: a dict from a name to a mixer, or to a list with one for each layer; or the path
            of a Python file that defines such a dict as MIXERS.
        overrides: settings by their dotted keys, such as {"text.path": "corpus.txt"}.
        options: those of `run`, such as `suites`, `extra_arms`, `seeds` and `preset`.

    >>> import statelab, tempfile
    >>> from ssm_hybrid.mixers import Diagonal
    >>> quick = {"preset": "smoke", "suites": "recall", "arms": "mine", "seeds": 0}
    >>> report = statelab.compare({"mine": Diagonal(8)}, workdir=tempfile.mkdtemp(), **quick)
    Mixers compared...
    >>> report.summary["state bytes"].tolist()
    [608.0]
    """
    study = mixers if isinstance(mixers, str | Path) else Comparison(mixers)
    return run(study, overrides, **options)
