"""A Flax model's two modes. Training draws noise and updates statistics; measuring does not."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple
from unittest import mock

import flax.linen as nn
import jax
from flax import errors
from flax.core.scope import in_filter, union_filters
from jax import Array

from statelab.launch.errors import InputError
from statelab.launch.training.keys import key_for
from statelab.launch.training.trees import abstract
from statelab.tasks.base import Task

# The names by which Flax models are told their mode.
TRAINING_FLAGS = ("train", "training", "is_training")
MEASURING_FLAGS = ("deterministic", "use_running_average")


class Needs(NamedTuple):
    """What a model does in training, beyond reading its parameters."""

    streams: tuple[str, ...]  # of random keys
    updated: tuple[str, ...]  # collections, such as batch_stats


class Training:
    """Call it as the model. `variables` follows the updates."""

    def __init__(self, model: nn.Module, variables: Any, needs: Needs, key: Array) -> None:
        self.model, self.variables, self.needs, self.key = model, dict(variables), needs, key
        self.calls = 0

    def __call__(self, *args: Any, rngs: Any = None, mutable: Any = False, **kwargs: Any) -> Any:
        self.calls += 1
        keys = {name: key_for(self.key, f"{name} {self.calls}") for name in self.needs.streams}
        keys |= {"params": rngs} if isinstance(rngs, Array) else rngs or {}
        apply = functools.partial(self.model.apply, self.variables, *args, rngs=keys, **kwargs)
        with in_mode(training=True):
            if not self.needs.updated:
                return apply(mutable=mutable)
            output, after = apply(mutable=union_filters(mutable, self.needs.updated))
        self.variables = self.variables | {c: after[c] for c in self.needs.updated if c in after}
        if mutable is False and not kwargs.get("capture_intermediates"):
            return output
        ours = [c for c in self.needs.updated if not in_filter(mutable, c)]
        return output, {c: found for c, found in after.items() if c not in ours}


def measuring(model: nn.Module, variables: Any, /, *args: Any, **kwargs: Any) -> Any:
    """`model.apply` with dropout off and running averages, unless the caller gives `rngs`."""
    try:
        with in_mode(training=kwargs.get("rngs") is not None, override=True):
            return type(model).apply(model, variables, *args, **kwargs)
    except (errors.InvalidRngError, errors.ModifyScopeVariableError) as error:
        raise InputError(
            f"a model that is being measured gets no keys and changes no variables "
            f"({str(error).partition(' (http')[0]}); give its __call__ an argument `train`, "
            "and do that only when it is true"
        ) from error


def in_mode(training: bool, override: bool = False) -> Any:
    """Fills in the flags that nobody has set. With `override`, measuring also sets the others."""

    def intercept(call: Callable[..., Any], args: tuple, kwargs: dict, context: Any) -> Any:
        module, signature = context.module, inspect.signature(context.orig_method)
        flags = [f for f in (*TRAINING_FLAGS, *MEASURING_FLAGS) if f in signature.parameters]
        # A caller who asks for new statistics gets the batch's own.
        forced = override and not training and not module.is_mutable_collection("batch_stats")
        for name in MEASURING_FLAGS:
            if forced and getattr(module, name, None) is False:
                object.__setattr__(module, name, True)  # `apply` works on a copy
        if not flags or (override and training):
            return call(*args, **kwargs)
        given = signature.bind_partial(*args, **kwargs)
        for name in flags:
            default, value = signature.parameters[name].default, given.arguments.get(name)
            open_ = value is None and getattr(module, name, None) is None
            if open_ and (not module.path or default in (None, inspect.Parameter.empty)):
                given.arguments[name] = training == (name in TRAINING_FLAGS)
            elif forced and name in MEASURING_FLAGS and value is False:
                given.arguments[name] = True
        return call(*given.args, **given.kwargs)

    def when_bound(call: Callable[..., Any], args: tuple, kwargs: dict, context: Any) -> Any:
        unbound = context.module.scope is None
        return call(*args, **kwargs) if unbound else intercept(call, args, kwargs, context)

    return nn.intercept_methods(when_bound)


def needs_of(model: nn.Module, task: Task, variables: Any) -> Needs:
    return traced_needs(model, *abstract((task, variables)))


@functools.lru_cache(maxsize=256)
def traced_needs(model: nn.Module, structure: Any, shapes: tuple) -> Needs:
    """Flax cannot list the streams that a model will ask for, so one trace notes them."""
    streams, updated = set(), set()

    def has_rng(module: Any, name: str) -> bool:
        streams.update([] if name in module.scope.rngs else [name])
        return True

    def make_rng(module: Any, name: str = "params") -> Array:
        has_rng(module, name)
        return jax.random.key(0)

    def predict(task: Task, variables: Any) -> None:
        others = tuple(name for name in variables if name != "params")
        training = Training(model, variables, Needs((), others), jax.random.key(0))
        task.predict(training, jax.vmap(task.sample)(jax.random.key(0)[None]))
        for name in others:
            before, after = variables[name], training.variables[name]
            same = map(lambda x, y: x is y, *map(jax.tree.leaves, (before, after)))
            # What `sow` appends to is a record, and no state.
            if abstract(before) == abstract(after) and not all(same):
                updated.add(name)

    with mock.patch.multiple(nn.Module, has_rng=has_rng, make_rng=make_rng):
        jax.eval_shape(predict, *jax.tree.unflatten(structure, shapes))
    return Needs(tuple(sorted(streams)), tuple(sorted(updated)))
