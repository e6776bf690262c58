"""Reads a user's `--config` file: the settings that it gives, and its sweep."""

from typing import Any

import numpy as np
from ml_collections import ConfigDict

from statelab.launch.errors import InputError
from statelab.launch.settings import Settings, flatten, typed, unflatten
from statelab.launch.usercode.project import Project


class _Watched(ConfigDict):
    """Notes each key that is assigned: even to its old value, it no longer follows others."""

    @classmethod
    def of(cls, config: ConfigDict, assigned: set[str], prefix: str = "") -> "_Watched":
        watched = cls(type_safe=False)  # `typed` checks later, and names the key
        for name, value in config.items():
            if isinstance(value, ConfigDict):
                value = cls.of(value, assigned, f"{prefix}{name}.")
            ConfigDict.__setitem__(watched, name, value)
        watched.__dict__.update(_assigned=assigned, _prefix=prefix)
        return watched

    def __setitem__(self, key: str, value: Any) -> None:
        super().__setitem__(key, value)
        if "_assigned" in self.__dict__:  # a copy, or a section made from a dict, is not watched
            self._assigned.update(flatten({key: value}, self._prefix))


def read_config_file(
    file: str, preset: Settings, project: Project
) -> tuple[Settings, dict[str, list[Any]]]:
    module, assigned = project.run(file), set[str]()
    if not hasattr(module, "configure") and not hasattr(module, "SWEEP"):
        raise InputError(f"{file} must define configure(config), SWEEP, or both")
    config = _Watched.of(unflatten(preset), assigned)
    if hasattr(module, "configure"):
        with project.active():
            module.configure(config)
    settings = {k: typed(k, v, preset) for k, v in flatten(config).items() if k in assigned}
    axes = getattr(module, "SWEEP", {})
    if not isinstance(axes, dict) or any(np.isscalar(values) for values in axes.values()):
        raise InputError(f"SWEEP in {file} must map each key to a list of values")
    return settings, {key: [typed(key, v, preset) for v in axes[key]] for key in axes}
