"""The primitives under JAX's transformations, and what they compile to."""

import functools
import re

import jax
import jax.export
import jax.numpy as jnp
import numpy as np
import pytest

from benchmarks.scans import oracle
from benchmarks.scans.cases import (
    CHUNKED,
    EVERY,
    METHODS,
    assert_close,
    cotangents_for,
    full,
    make,
    pull_back,
    quick_jit,
    split,
)
from ssm_hybrid import scan
from ssm_hybrid.scan import reference

pytestmark = pytest.mark.usefixtures("unoptimised")


def looping(name):
    """The function, with chunks so small that short inputs still go round its loops."""
    return functools.partial(getattr(scan, name), **({"chunk_size": 2} if name in CHUNKED else {}))


@pytest.mark.parametrize("name", EVERY)
def test_jvp(name):
    inputs = full(name, T=5)
    moving, fixed = split(inputs)
    direction = split(full(name, T=5, seed=1))[0]
    actual = quick_jit(
        lambda x, dx: jax.jvp(lambda x: looping(name)(**x, **fixed), (x,), (dx,))[1]
    )(moving, direction)

    def shifted(step):
        x = {key: oracle.widen(moving[key]) + step * oracle.widen(direction[key]) for key in moving}
        return oracle.solve(name, x | fixed, *cotangents_for(name, inputs))[:2]

    assert_close(actual, jax.tree.map(lambda a, b: (a - b) / 2e-6, shifted(1e-6), shifted(-1e-6)))


@pytest.mark.parametrize("name", EVERY)
def test_vmap_over_gradients_of_a_checkpoint(name):
    seeds = [full(name, T=5, seed=seed) for seed in range(2)]
    cotangents = cotangents_for(name, seeds[0])
    run = jax.vmap(lambda x: pull_back(jax.checkpoint(looping(name)), x, cotangents))
    actual = quick_jit(run)(jax.tree.map(lambda *x: np.stack(x), *seeds))
    expected = [oracle.solve(name, inputs, *cotangents) for inputs in seeds]
    assert_close(actual, jax.tree.map(lambda *x: np.stack(x), *expected))


def _loss(function, inputs):
    """A scalar function of (k, log_decay) alone; the other inputs have no tangents."""

    def loss(k, log_decay):
        outputs, state = function(**inputs | {"k": k, "log_decay": log_decay})
        return jnp.sin(outputs).sum() + jnp.sin(state).sum()

    return loss


TRANSFORMATIONS = {
    "grad of vmap": lambda f: jax.grad(
        lambda k, g: jax.vmap(f, (1, None))(jnp.stack([k, -k], 1), g).sum(), (0, 1)
    ),
    "grad of scan": lambda f: jax.grad(
        lambda k, g: jax.lax.map(lambda k: f(k, g), jnp.stack([k, -k])).sum(), (0, 1)
    ),
    "jacfwd": lambda f: jax.jacfwd(f, 1),
    "linearize": lambda f: lambda k, g: jax.linearize(f, k, g)[1](k, g),
    "forward over reverse": lambda f: lambda k, g: jax.jvp(jax.grad(f), (k, g), (k, g))[1],
    "reverse over reverse": lambda f: jax.grad(lambda k, g: (jax.grad(f)(k, g) ** 2).sum()),
    "reverse over forward": lambda f: jax.grad(lambda k, g: jax.jvp(f, (k, g), (k, g))[1]),
}


@pytest.mark.parametrize("transformation", TRANSFORMATIONS)
def test_compositions(transformation):
    inputs = full("delta_rule", T=5)
    actual, expected = (
        quick_jit(TRANSFORMATIONS[transformation](_loss(f, inputs)))(
            inputs["k"], inputs["log_decay"]
        )
        for f in (looping("delta_rule"), reference.delta_rule)
    )
    assert_close(actual, expected)


def test_gradients_without_jit_reach_a_learned_scale():
    inputs = make("delta_rule", T=4)
    gradient = jax.grad(lambda s: looping("delta_rule")(**inputs, scale=s)[0].sum())(0.3)
    assert_close(gradient, reference.delta_rule(**inputs, scale=1.0)[0].sum())


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("name", [name for name in EVERY if name != "causal_conv"])
def test_lowers_for_accelerators_at_full_precision(name, method):
    inputs = full(name, T=5)
    function = functools.partial(looping(name), method=method)
    both = jax.jit(lambda x: pull_back(function, x, cotangents_for(name, inputs)))
    module = jax.export.export(both, platforms=["tpu", "cuda"])(inputs).mlir_module()
    assert "custom_call" not in module
    products = re.findall(r"stablehlo\.dot_general.*", module)
    assert products or name not in (*CHUNKED, "matrix_scan")
    assert all("precision = [HIGHEST, HIGHEST]" in product for product in products)


@pytest.mark.parametrize("name", EVERY)
def test_strict_promotion(name):
    inputs = full(name, T=5)
    inputs |= {key: inputs[key].astype(jnp.bfloat16) for key in inputs.keys() & set("qkvabx")}
    moving, fixed = split(inputs)

    def loss(moving):
        scale = {"scale": jnp.float32(0.5)} if name in CHUNKED else {}
        return sum(x.sum(dtype=float) for x in looping(name)(**moving, **fixed, **scale))

    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        for derivative in jax.grad(loss), lambda x: jax.jvp(loss, (x,), (x,)):
            assert jax.jit(derivative).lower(moving).as_text()


def test_under_vmap_only_a_nan_takes_the_slow_way():
    inputs = jax.tree.map(lambda x: np.stack([x, x]), full("delta_rule"))
    assert "cond[" in str(jax.make_jaxpr(jax.vmap(lambda x: scan.delta_rule(**x)))(inputs))


def test_a_caller_can_lower_the_precision():
    lowered = jax.jit(lambda x: scan.delta_rule(**x, precision="default")).lower(make("delta_rule"))
    assert "precision = [DEFAULT, DEFAULT]" in lowered.as_text()


@pytest.mark.parametrize("name", CHUNKED)
def test_long_sequences_need_no_more_code_and_no_state_per_token(name):
    def lower(length):
        inputs = make(name, B=1, T=1, H=1, K=64, V=64, decay="scalar")
        stretched = {
            key: jax.ShapeDtypeStruct((1, length, *x.shape[2:]), x.dtype)
            for key, x in inputs.items()
        }
        loss = jax.grad(lambda x: (getattr(scan, name)(**x)[0] ** 2).sum())
        return quick_jit(loss).lower(stretched)

    short, long = lower(1024), lower(65536)
    assert long.as_text().count("\n") == short.as_text().count("\n")
    one_state_per_token = 65536 * 64 * 64 * 4
    assert long.compile().memory_analysis().temp_size_in_bytes < one_state_per_token / 4
