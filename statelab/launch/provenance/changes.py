"""How a cell differs from the one that made a workdir's seeds."""

import dataclasses
import re
from collections.abc import Collection

from statelab.launch.provenance.fingerprint import RUNNING_STATE, Fingerprint
from statelab.launch.workdir.store import Entry, differing

_SCHEDULE = r"recipe\.(steps|warmup)|snapshots\..*|curriculum\.\d+\.0"
_UNNAMED = "the traced program has changed, perhaps through a file that it reads"

Version = tuple[Entry, Fingerprint | None]


@dataclasses.dataclass(frozen=True)
class Changes:
    """Each list names what has certainly changed. What is `unsure` needs a seed to be tried."""

    model: list[str]
    training: list[str]  # with the model's
    schedule: list[str]
    measuring: list[str]
    unsure_training: bool
    unsure_measuring: bool

    @property
    def any(self) -> list[str]:
        return self.schedule + self.training + self.measuring


def between(there: Version, here: Version, ignored: Collection[str] = ()) -> Changes:
    (before, old), (after, new) = there, here
    fields = differing(before.definition, after.definition, ignored)
    schedule = [fields.pop(key) for key in list(fields) if re.fullmatch(_SCHEDULE, key)]
    model = [text for key, text in fields.items() if key.startswith("model")]
    training = list(fields.values())
    if old is None or new is None:
        users = new is not None and any(":" not in name for name in new.code["measuring"])
        return Changes(model, training, schedule, [], True, users)

    model = model or _edits(old, new, "model")
    training = training or _edits(old, new, "model", "training")
    schedule = list(differing(old.schedule, new.schedule).values())
    measuring = _edits(old, new, "measuring")
    measuring += [f"the data behind {key} has changed" for key in differing(old.data, new.data)]
    if old.tools != new.tools:
        return Changes(model, training, schedule, measuring, True, old.own_code != new.own_code)
    if not (old.traces or new.traces):  # nothing is trained, so the model is part of measuring
        return Changes([], [], schedule, measuring + training, False, False)
    # An edit that leaves the traces alone could still matter to what only measuring calls.
    changed = {
        part for part in ("model", "training") if old.traces.get(part) != new.traces.get(part)
    }
    return Changes(
        (model or [_UNNAMED]) if "model" in changed else [],
        (training or [_UNNAMED]) if changed else [],
        schedule,
        measuring,
        unsure_training=False,
        unsure_measuring=bool(training),
    )


def _edits(old: Fingerprint, new: Fingerprint, *parts: str) -> list[str]:
    if old.tools["python"] != new.tools["python"]:
        return []  # the bytecode is another language
    upgraded = old.tools["statelab"] != new.tools["statelab"]
    names = {
        name.lstrip(":").replace(":", ".")
        for part in parts
        for name, found in old.code[part].items()
        if new.code[part].get(name, found) != found
        and name not in RUNNING_STATE
        and not (upgraded and ":" in name)
    }
    shown = [*sorted(names)[:4], *[f"{len(names) - 4} more"] * (len(names) > 4)]
    return [f"{', '.join(shown)} {'has' if len(names) == 1 else 'have'} changed"] * bool(names)
