"""What a user asks of a run."""

import dataclasses
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

PRESETS = ("smoke", "cpu", "paper")


@dataclasses.dataclass(frozen=True)
class Request:
    """Text that is given for a setting of another type is read as a value of that type."""

    study: str  # a name, or the path of a Python file
    preset: str = "cpu"
    workdir: str | None = None
    seeds: Sequence[int | range] | None = None  # a range is a stretch of seeds, as in 0-4
    arms: Sequence[str] | None = None
    overrides: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    sweep: Mapping[str, Sequence[Any]] = dataclasses.field(default_factory=dict)
    config: str | None = None  # the path of a Python file
    group: int | None = None  # the most seeds that one device trains at once
    source: str | None = None  # a workdir whose trained seeds to start from
    extra_arms: Sequence[str] = ()  # beside the default ones
    suites: Sequence[str] | None = None

    @property
    def seed_words(self) -> str:
        seeds = self.seeds or ()
        return ",".join(f"{s[0]}-{s[-1]}" if isinstance(s, range) else str(s) for s in seeds)

    def arguments(self) -> list[str]:
        """The words after `statelab run` that repeat this request."""
        options = {
            "preset": self.preset,
            "workdir": self.workdir,
            "seeds": self.seed_words,
            "arms": _listed(self.arms or ()),
            "with": _listed(self.extra_arms),
            "suites": _listed(self.suites or ()),
            "config": self.config,
            "group": self.group,
            "from": self.source,
        }
        return [
            self.study,
            *(f"--{name}={value}" for name, value in options.items() if value),
            *(f"--sweep={key}={_listed(values)}" for key, values in self.sweep.items()),
            *(f"{key}={value}" for key, value in self.overrides.items()),
        ]


def _listed(values: Iterable[Any]) -> str:
    escaped = (re.sub(r"[,()\[\]\\]", r"\\\g<0>", v) if isinstance(v, str) else v for v in values)
    return ",".join(map(str, escaped))
