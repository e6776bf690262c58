"""What the studies of the sequence backbone share."""

import abc
import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from ml_collections import ConfigDict

from ssm_hybrid.mixers import Mixer
from statelab.launch.errors import require_known
from statelab.launch.recipe import SCHEDULES, Recipe
from statelab.launch.settings import MAX_COUNT, require_ranges
from statelab.launch.study import Study

HYBRID_PAPER = "“Capability from Access Structure, Not Scale”, arXiv:2607.14144"
WARMUP_SHARE = 0.03


class SequenceStudy(Study):
    """A study whose arms are backbones that differ only in their mixers."""

    # A key, one of its values, and the `cpu` defaults that change with that value.
    variant: tuple[str, Any, Mapping[str, Any]] = ("", None, {})

    def derived(self, preset: str) -> dict[str, Callable[[ConfigDict], Any]]:
        (switch, value, changes), usual = self.variant, self.config(preset)

        def pick(key: str, config: ConfigDict) -> Any:
            return changes[key] if config[switch] == value else usual[key]

        if preset == "paper" and usual.train.schedule == "one_cycle":
            return {"train.warmup": lambda config: round(WARMUP_SHARE * config.train.steps)}
        return {key: functools.partial(pick, key) for key in changes if preset == "cpu"}

    @abc.abstractmethod
    def layers(self, model: ConfigDict) -> dict[str, list[Mixer]]:
        """Each arm's mixers, given the config's `model` section. A subclass adds an arm here."""

    def arms(self, config: ConfigDict) -> dict[str, list[Mixer]]:
        """The same, but for `smoke` without the repeats, which only lengthen compilation."""
        return {
            arm: list(dict.fromkeys(mixers)) if config.get("shallow") else mixers
            for arm, mixers in self.layers(config.model).items()
        }


def hybrid_training(steps: int, lr: float) -> dict[str, Any]:
    """The `train` section of the hybrid paper's experiments."""
    recipe = Recipe(
        batch=256, steps=steps, lr=lr, warmup=round(WARMUP_SHARE * steps), weight_decay=0.01
    )
    return vars(recipe) | {"schedule": "one_cycle", "curriculum": False}


def quick_training(preset: str, batch: int, steps: int, lr: float) -> dict[str, Any]:
    """The `train` section of the `cpu` and `smoke` presets."""
    recipe = Recipe("muon", batch, steps, lr, warmup=50, decay=0.4, weight_decay=0.03, b2=0.98)
    if preset == "smoke":
        recipe = Recipe("adam", batch=2, steps=4)
    return vars(recipe) | {"schedule": "linear", "curriculum": preset != "smoke"}


def recipe_of(train: ConfigDict) -> Recipe:
    require_known("schedule", train.schedule, SCHEDULES)
    if not 0 <= train.get("smoothing", 0) < 1:
        raise ValueError(f"train.smoothing must be at least 0 and below 1, not {train.smoothing}")
    return SCHEDULES[train.schedule](**{name: train[name] for name in vars(Recipe())})


def require_counts(config: ConfigDict, keys: Iterable[str]) -> None:
    """Each key holds a positive whole number, or a list of one or more."""
    require_ranges(config, dict.fromkeys(keys, (1, MAX_COUNT)))
