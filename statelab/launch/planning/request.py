"""What a user asks of `statelab run`, in the command line's own words."""

import dataclasses

PRESETS = ("smoke", "cpu", "paper")


@dataclasses.dataclass(frozen=True)
class Request:
    study: str  # a name, or the path of a Python file
    preset: str = "cpu"
    workdir: str | None = None
    seeds: str | None = None  # "0-4" or "7,9"
    arms: str | None = None  # "ncr,fwm"
    overrides: tuple[str, ...] = ()  # "task.K=12"
    sweep: tuple[str, ...] = ()  # "train.lr=1e-3,3e-3"
    config: str | None = None  # the path of a Python file
    group: int | None = None  # the most seeds that one device trains at once
    source: str | None = None  # a workdir whose trained seeds to start from

    def arguments(self) -> list[str]:
        """The words after `statelab run` that repeat this request."""
        names = ("preset", "workdir", "seeds", "arms", "config", "group")
        options = [f"--{name}={value}" for name in names if (value := getattr(self, name))]
        options += [f"--from={self.source}"] if self.source else []
        return [self.study, *options, *(f"--sweep={axis}" for axis in self.sweep), *self.overrides]
