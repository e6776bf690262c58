"""Tells a user's code from statelab's, and both from installed libraries."""

import functools
import sys
from pathlib import Path

PACKAGES = ("ncr", "ssm_hybrid", "statelab")
_LIBRARIES = {"flax", "jax", "optax", "orbax"}  # even where they are installed from a clone


def is_statelab(module: str) -> bool:
    return module.partition(".")[0] in PACKAGES


@functools.cache
def is_library(module: str, file: str | None) -> bool:
    """`file` is the module's, or a package's folder. A notebook has none."""
    top = module.partition(".")[0]
    if top in _LIBRARIES or (top in sys.stdlib_module_names and top != "__main__"):
        return True
    if file is None or top in (*PACKAGES, "__main__"):
        return False
    path = Path(file)
    above = path.parents[module.count(".") + (path.stem == "__init__") :][:1]
    installed = any(any(folder.glob("*.dist-info")) for folder in above)  # as by pip's --target
    return installed or not {"site-packages", "dist-packages"}.isdisjoint(path.parts)
