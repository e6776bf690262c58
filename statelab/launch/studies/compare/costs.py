"""What a model costs: parameters, bytes kept, and tokens a second."""

import functools
from typing import Any

import jax
import numpy as np
from jax import Array
from ml_collections import ConfigDict

from ssm_hybrid.access import from_model
from ssm_hybrid.model import Backbone
from ssm_hybrid.stream import Stream
from statelab.launch.studies.timing import seconds
from statelab.tasks.tokens import cross_entropy

BUDGET = 0.2  # seconds, for each timing
DECODED = 64  # tokens in a call


def costs(model: Backbone, speed: ConfigDict) -> dict[str, float]:
    """Neither speed depends on the parameters' values, so those need not be trained or drawn."""
    random, key = np.random.default_rng(0), jax.random.key(0)
    tokens = random.integers(0, model.vocabulary, (speed.batch, speed.length + 1), np.int32)
    variables = jax.tree.map(
        lambda x: jax.device_put(random.normal(0, 0.1, x.shape).astype(x.dtype)),
        variable_shapes(model),
    )
    inner = {k: v for k, v in variables["params"].items() if k not in ("embedding", "head")}
    access = from_model(model)

    stream = Stream(model, variables, speed.batch, block=DECODED)
    # A cache with room for `length` tokens costs the same to read, however many it holds.
    stream.reserve(speed.length)

    def decode() -> Any:
        stream.position, stream.states = 1, model.empty(speed.batch, stream.room)
        return stream.sample(key, DECODED)

    calls: dict[str, tuple[Any, int]] = {
        "training": (functools.partial(_gradient, model, variables, tokens), speed.length),
        "decoding": (decode, DECODED),
    }
    found = {
        "non_embedding_parameters": sum(leaf.size for leaf in jax.tree.leaves(inner)),
        "state_bytes": access.state_bytes + access.window_bytes,
        "cache_bytes_per_token": access.kv_bytes_per_token,
    }
    for name, (call, count) in calls.items():
        jax.block_until_ready(call())
        found[f"{name}_tokens_per_second"] = speed.batch * count / seconds(call, BUDGET)
    return found


def variable_shapes(model: Backbone) -> Any:
    return _start.eval_shape(model)


@functools.partial(jax.jit, static_argnums=0)
def _start(model: Backbone) -> Any:
    return model.init(jax.random.key(0), np.zeros((1, 1), np.int32))


@functools.partial(jax.jit, static_argnums=0)
def _gradient(model: Backbone, variables: Any, tokens: Array) -> Any:
    def loss(params: Any) -> Array:
        logits, _ = model.apply(variables | {"params": params}, tokens[:, :-1])
        return cross_entropy(logits, tokens[:, 1:]).mean()

    return jax.grad(loss, allow_int=True)(variables["params"])
