"""Refuses a user's mixer that breaks the contract, before anything is trained."""

import dataclasses
from collections.abc import Iterable, Iterator
from typing import Any

import flax.linen as nn
import jax

from ssm_hybrid.mixers import Mixer, check
from statelab.launch.errors import InputError
from statelab.launch.training.modes import in_mode
from statelab.launch.usercode.owners import is_statelab


def require_sound_mixers(models: Iterable[Any]) -> None:
    """The built-in mixers are skipped: the tests feed each of them in pieces and whole."""
    found = [pair for model in models for pair in _mixers(model, ())]
    for index, (mixer, width) in enumerate(found):
        if is_statelab(type(mixer).__module__):
            continue
        try:
            hash(mixer)  # as compiling a model does
        except TypeError as error:
            name = type(mixer).__name__
            raise InputError(f"{name}'s fields must be hashable; use a tuple for a list") from error
        try:
            if found.index((mixer, width)) == index:
                with in_mode(training=False, override=True):
                    check(mixer, *width)
        except ValueError as error:
            raise InputError(str(error)) from error


def _mixers(module: Any, width: tuple[int, ...]) -> Iterator[tuple[Mixer, tuple[int, ...]]]:
    """Each, with the width of the nearest module around it that has one."""
    if isinstance(module, Mixer):
        yield module, width
    elif isinstance(module, nn.Module):
        width = (module.width,) if isinstance(getattr(module, "width", None), int) else width
        for field in dataclasses.fields(module):
            if field.name != "parent":
                for inner in jax.tree.leaves(getattr(module, field.name)):
                    yield from _mixers(inner, width)
