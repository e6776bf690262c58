"""Inputs on which chunked scans are known to go wrong."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from benchmarks.scans.cases import (
    EVERY,
    METHODS,
    assert_close,
    assert_documents_apart,
    by_token,
    check,
    compiled,
    cotangents_for,
    full,
    make,
    split,
)
from ssm_hybrid import scan
from ssm_hybrid.scan import delta_rule


@pytest.fixture(
    params=[{}, {"chunk_size": 64}, {"method": "associative", "chunk_size": 2}],
    ids=["default", "chunked", "parallel"],
)
def scalar_rule(request):
    """The delta rule with B = H = K = V = 1; q = k = v = 1 and β = 1/2 unless given.

    Returns the outputs, the final state, and the gradients of the last output.
    """

    def run(length, initial_state=0.0, **given):
        given = {"q": 1, "k": 1, "v": 1, "beta": 0.5} | given
        inputs = {"initial_state": np.full((1, 1, 1, 1), initial_state, np.float32)}
        for name, values in given.items():
            dtype = {"mask": bool, "segment_ids": np.int32}.get(name, np.float32)
            ndim = 4 if name in "qkv" else 2 + (dtype == np.float32)
            inputs[name] = np.full(length, values, dtype).reshape(1, -1, *[1] * (ndim - 2))
        cotangents = np.eye(length)[-1].reshape(1, -1, 1, 1), np.zeros((1, 1, 1, 1))
        results = compiled(delta_rule, **request.param)(inputs, cotangents)
        assert all(np.isfinite(x).all() for x in jax.tree.leaves(results))
        return jax.tree.map(lambda x: pytest.approx(x.ravel().tolist(), rel=1e-6), results)

    return run


def test_no_decay(scalar_rule):
    assert scalar_rule(4, log_decay=0)[0] == [0.5, 0.75, 0.875, 0.9375]


def test_strong_decay(scalar_rule):
    assert scalar_rule(4, log_decay=-100)[0] == [0.5] * 4


def test_gradient_without_a_gate(scalar_rule):
    assert scalar_rule(2)[2]["beta"] == [0.5, 0.5]


def test_decay_comes_before_the_write(scalar_rule):
    assert scalar_rule(1, 8, v=0, log_decay=np.log(0.5))[0] == [2]


def test_continuing_from_a_state(scalar_rule):
    assert scalar_rule(2, 8, v=0)[0] == [4, 2]


def test_chunk_remainder(scalar_rule):
    _, state, gradients = scalar_rule(65, 1, beta=2, v=0)
    assert state == [-1]
    assert gradients["initial_state"] == [-1]


def test_a_huge_gate_leaves_the_next_one_intact(scalar_rule):
    assert scalar_rule(2, log_decay=[-1e9, np.log(0.5)], v=[2, 0])[0] == [1, 0.25]


def test_repeated_reflections(scalar_rule):
    assert scalar_rule(64, beta=2)[0] == [2, 0] * 32


def test_padding_that_holds_nan(scalar_rule):
    real = {"q": 1, "k": 1, "v": 1, "beta": 0.5, "log_decay": 0}
    padded = {name: [np.nan] * 3 + [value] for name, value in real.items()}
    outputs, _, gradients = scalar_rule(4, mask=[0, 0, 0, 1], **padded)
    assert outputs == [0, 0, 0, 0.5]
    for name, at_real_token in {"q": 0.5, "k": 0.5, "v": 0.5, "beta": 1, "log_decay": 0}.items():
        assert gradients[name] == [0, 0, 0, at_real_token]


def test_packing_together_with_a_mask(scalar_rule):
    assert scalar_rule(4, v=[4, 0, 0, 0], segment_ids=[1, 1, 2, 2], mask=1)[0] == [2, 1, 0, 0]


def test_the_id_of_a_masked_token_is_ignored(scalar_rule):
    packed = {"segment_ids": [1, 0, 1, 0], "mask": [1, 0, 1, 0]}
    assert scalar_rule(4, v=[4, 0, 0, 0], **packed)[:2] == ([2, 0, 1, 0], [1])


@pytest.fixture(
    params=[{"jit": jax.jit}, {"method": "associative", "chunk_size": 64}],
    ids=["default", "parallel"],
)
def options(request):
    return request.param


long_inputs = functools.partial(make, "delta_rule", B=1, T=128, H=1, K=16, V=16, extras="state")


@pytest.mark.parametrize("decay", ["scalar", "channel"])
def test_one_extreme_gate(decay, options):
    for gate in (-0.1, -1e4, -1e9, -np.inf):
        inputs = long_inputs(decay=decay)
        inputs["log_decay"][:, 37] = gate
        check("delta_rule", inputs, **options)


def test_identical_keys_with_beta_two(options):
    for seed in range(5):
        inputs = long_inputs(decay="scalar", seed=seed)
        inputs["k"][:], inputs["beta"][:], inputs["log_decay"][:] = inputs["k"][:, :1], 2, 0
        check("delta_rule", inputs, tolerance=5e-4, **options)


def test_gate_gradients_stay_accurate_when_every_gate_is_strong(options):
    inputs = long_inputs(decay="scalar")
    inputs["log_decay"] -= 15
    check("delta_rule", inputs, **options)


@pytest.mark.parametrize("decay", ["scalar", "channel"])
def test_the_dplr_rule_takes_extreme_gates_and_reflections(decay, options):
    inputs = make("dplr_rule", B=1, T=128, H=1, K=16, V=16, decay=decay, extras="state")
    inputs["log_decay"][:, 37], inputs["log_decay"][:, 90] = -1e9, -np.inf
    check("dplr_rule", inputs, **options)
    inputs["a"][:], inputs["log_decay"][:] = inputs["a"][:, :1], 0
    check("dplr_rule", inputs | {"b": -2 * inputs["a"]}, tolerance=5e-4, **options)


@pytest.mark.parametrize("method", METHODS)
def test_the_selective_scan_takes_huge_steps(method):
    inputs = full("selective_scan", T=40)
    inputs["A"][0], inputs["dt"][:, 17] = -1e9, 1e4
    check("selective_scan", inputs, method=method)


def test_a_traced_scale_does_not_overflow_float16():
    q, v = jnp.full((1, 1, 1, 64), 16, jnp.float16), jnp.full((1, 1, 1, 1), 8, jnp.float16)
    assert jax.jit(scan.linear_attention)(q, q, v, scale=0.125)[0].item() == 16384


@pytest.mark.parametrize("name", EVERY)
def test_what_is_not_finite_stays_in_its_document(name):
    assert_documents_apart(name, full(name, T=20))


def test_a_state_that_overflows_stays_in_its_document():
    inputs = make("delta_rule", T=40)
    inputs["beta"][:, :20], inputs["segment_ids"] = 1e6, np.repeat([[0, 1]] * 2, 20, axis=1)
    outputs, _ = jax.jit(delta_rule)(**inputs)
    assert not np.isfinite(outputs[:, 19]).any()
    assert_close(outputs[:, 20:], delta_rule(**{k: x[:, 20:] for k, x in inputs.items()})[0])


@pytest.mark.parametrize("name", EVERY)
def test_nan_is_hidden_by_a_mask_and_by_nothing_else(name):
    inputs = full(name, T=20)
    inputs["mask"][:, 5:7] = False, True
    run = functools.partial(compiled(getattr(scan, name)), cotangents=cotangents_for(name, inputs))
    clean = run(inputs)
    for key in split(inputs)[0].keys() & by_token(name, inputs):
        spoiled = inputs | {key: inputs[key].copy()}
        spoiled[key][~inputs["mask"]] = np.nan
        assert_close(run(spoiled), clean, 0)
        spoiled[key][:, 6], spoiled["segment_ids"] = np.nan, 0 * inputs["segment_ids"]
        assert np.isnan(run(spoiled)[0][:, 6]).all(), key
