"""The errors that the command line prints as one line."""

import difflib
from collections.abc import Collection


class InputError(ValueError):
    """Something that the user asked for cannot be done."""


class Preempted(Exception):
    """A signal stopped the run, after its state was saved."""

    def __init__(self) -> None:
        super().__init__("stopped and saved; run the same command to resume")


def require_known(kind: str, name: str, known: Collection[str]) -> None:
    if name in known:
        return
    # A key without its section, such as "steps", is nearest to the key that it ends.
    nearest = [option for option in known if option.lower().endswith(f".{name.lower()}")]
    nearest += difflib.get_close_matches(name.lower(), known, n=1, cutoff=0.4)
    hint = f"did you mean {nearest[0]!r}?" if nearest else f"choose from {', '.join(known)}"
    raise InputError(f"unknown {kind} {name!r}; {hint}")
