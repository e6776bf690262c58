"""Reads a user's `--config` file: the settings that it gives, and its sweep."""

from collections.abc import Mapping
from typing import Any

from ml_collections import ConfigDict

from statelab.launch.errors import InputError
from statelab.launch.settings import Settings, flatten, plain, typed, unflatten
from statelab.launch.usercode.project import Project

_NEAR_MISSES = {"sweep": "SWEEP", "sweeps": "SWEEP"}
_NEAR_MISSES |= dict.fromkeys(["configure", "get_config"], "configure")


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
    for name in vars(module):
        meant = _NEAR_MISSES.get(name.lower(), name)
        if meant != name and not hasattr(module, meant):
            raise InputError(f"{file} defines {name}, which is not read; did you mean {meant}?")
    config: Any = _Watched.of(unflatten(preset), assigned)
    with project.active():
        returned = module.configure(config) if hasattr(module, "configure") else None
    if not isinstance(returned, ConfigDict | Mapping | None):
        raise InputError(f"configure in {file} must change its config, or return one")
    values = flatten(config) | flatten(returned or {})
    assigned |= {key for key, value in values.items() if value != preset.get(key, ...)}
    settings = {key: typed(key, value, preset) for key, value in values.items() if key in assigned}
    axes = getattr(module, "SWEEP", {})
    if not isinstance(axes, dict) or not all(isinstance(plain(v), list) for v in axes.values()):
        raise InputError(f"SWEEP in {file} must map each key to a list of values")
    return settings, {key: [typed(key, v, preset) for v in axes[key]] for key in axes}
