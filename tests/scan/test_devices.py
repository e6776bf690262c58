"""Inputs split over devices give one device's results."""

import functools

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from benchmarks.scans import oracle
from benchmarks.scans.cases import (
    AFFINE,
    CHUNKED,
    EVERY,
    assert_close,
    assert_documents_apart,
    by_token,
    check,
    cotangents_for,
    full,
    make,
    pull_back,
    quick_jit,
)
from ssm_hybrid import scan

pytestmark = pytest.mark.usefixtures("unoptimised")

broken_in_old_jax = pytest.mark.xfail(
    jax.__version_info__ < (0, 8),
    reason="JAX 0.7 cannot vmap a sharded axis over any shard_map or associative_scan gradient",
    raises=(ValueError, AssertionError),
)


def mesh_of(kind):
    return jax.make_mesh((2, 4), ("data", "time"), axis_types=(kind, kind))


def small_chunks(name):
    return {"chunk_size": 2} if name in CHUNKED else {}


def place(inputs, mesh, specs):
    return {key: jax.device_put(x, NamedSharding(mesh, specs[key])) for key, x in inputs.items()}


def over_batch_and_time(name, inputs):
    specs = {key: P("data") if key == "initial_state" else P() for key in inputs}
    return specs | dict.fromkeys(by_token(name, inputs), P("data", "time"))


@pytest.mark.parametrize("name", EVERY)
def test_explicit_sharding_of_batch_and_time(name):
    inputs = full(name, T=20)
    # A device with no real token must hand on both the state and the document's id.
    inputs["mask"][0, 5:10] = False
    mesh = mesh_of(AxisType.Explicit)
    with jax.set_mesh(mesh):
        sharded = place(inputs, mesh, over_batch_and_time(name, inputs))
        outputs, _, _ = check(name, sharded, **small_chunks(name))
    assert outputs.sharding.spec[:2] == ("data", "time")


@pytest.mark.parametrize("name", ["linear_scan", "delta_rule", "selective_scan", "causal_conv"])
def test_a_nan_stays_in_its_document_across_devices(name):
    inputs, mesh = full(name, T=20), mesh_of(AxisType.Explicit)
    with jax.set_mesh(mesh):
        sharded = lambda x: place(x, mesh, over_batch_and_time(name, x))  # noqa: E731
        assert_documents_apart(name, inputs, sharded, **small_chunks(name))


@pytest.mark.parametrize("key_heads", [1, 2, 4])
def test_explicit_sharding_of_heads(key_heads):
    inputs = make("delta_rule", T=4, H=8, G=key_heads)
    mesh = mesh_of(AxisType.Explicit)
    specs = {key: P("data", None, "time") if key == "v" else P() for key in inputs}
    with jax.set_mesh(mesh):
        check("delta_rule", place(inputs, mesh, specs), chunk_size=2)


def test_explicit_sharding_of_channels_without_a_current_mesh():
    inputs = make("linear_scan", K=4)
    sharded = place(
        inputs, mesh_of(AxisType.Explicit), dict.fromkeys("ab", P(None, None, "data", "time"))
    )
    assert_close(scan.linear_scan(**sharded), scan.linear_scan(**inputs))


@pytest.mark.parametrize(
    ("spec", "options"),
    [
        (P("time"), {}),
        pytest.param(P("time", "data"), {"chunk_size": 2}, marks=broken_in_old_jax),
        pytest.param(
            P("time"), {"method": "associative", "chunk_size": 2}, marks=broken_in_old_jax
        ),
    ],
)
def test_vmap_over_explicitly_sharded_seeds(spec, options):
    seeds = [make("delta_rule", T=5, decay="scalar", extras="mask", seed=seed) for seed in range(4)]
    cotangents = cotangents_for("delta_rule", seeds[0])
    rule, mesh = functools.partial(scan.delta_rule, **options), mesh_of(AxisType.Explicit)
    stacked = jax.tree.map(lambda *x: np.stack(x), *seeds)
    with jax.set_mesh(mesh):
        run = quick_jit(jax.vmap(lambda x: pull_back(rule, x, cotangents)))
        actual = run(place(stacked, mesh, dict.fromkeys(stacked, spec)))
    expected = [oracle.solve("delta_rule", inputs, *cotangents) for inputs in seeds]
    assert_close(actual, jax.tree.map(lambda *x: np.stack(x), *expected))


@pytest.mark.parametrize(
    ("name", "options"),
    [(name, small_chunks(name)) for name in EVERY]
    + [("delta_rule", {"method": "associative", "chunk_size": 2})],
)
def test_shard_map_over_batch_and_time(name, options):
    inputs = make(name, T=16, decay="complex" if name in AFFINE else "channel")
    function = jax.shard_map(
        lambda x: getattr(scan, name)(**x, **options, axis_name="time"),
        mesh=mesh_of(AxisType.Auto),
        in_specs=(over_batch_and_time(name, inputs),),
        out_specs=(P("data", "time"), P("data")),
    )
    check(name, inputs, lambda **x: function(x))


def test_shard_map_where_only_one_input_is_split():
    inputs = full("delta_rule", T=5, V=4)
    columns = P(None, None, None, "time")
    del inputs["initial_state"]
    function = jax.shard_map(
        lambda x: scan.delta_rule(**x, chunk_size=2),
        mesh=mesh_of(AxisType.Auto),
        in_specs=({key: columns if key == "v" else P() for key in inputs},),
        out_specs=columns,
    )
    check("delta_rule", inputs, lambda **x: function(x))


@pytest.mark.parametrize("name", AFFINE + CHUNKED)
def test_pmap_over_time(name):
    inputs = make(name, T=8)
    cotangents = cotangents_for(name, inputs)
    function = functools.partial(getattr(scan, name), axis_name="time", **small_chunks(name))
    halves = jax.tree.map(lambda x: np.stack(np.split(x, 2, axis=1)), (inputs, cotangents[0]))
    # Both devices return the final state, so each takes half of its cotangent.
    run = jax.pmap(lambda x, d: pull_back(function, x, (d, cotangents[1] / 2)), axis_name="time")
    outputs, states, gradients = jax.device_get(run(*halves))
    outputs, gradients = jax.tree.map(lambda x: np.concatenate(x, axis=1), (outputs, gradients))
    for state in states:
        assert_close((outputs, state, gradients), oracle.solve(name, inputs, *cotangents))


@pytest.mark.parametrize("sizes", [{"B": 512, "K": 16, "V": 16}, {"B": 8, "K": 128, "V": 128}])
def test_an_automatically_sharded_batch_needs_no_communication(sizes):
    inputs = make("delta_rule", T=128, H=4, **sizes)
    sharded = place(inputs, mesh_of(AxisType.Auto), dict.fromkeys(inputs, P("time")))
    gradient = quick_jit(jax.grad(lambda x: (scan.delta_rule(**x)[0] ** 2).sum()))
    program = gradient.lower(sharded).compile().as_text()
    assert not any(op in program for op in ("all-gather", "all-reduce", "all-to-all", "permute"))
