"""Outputs, final states and all gradients against float64 loops."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from benchmarks.scans import oracle
from benchmarks.scans.cases import (
    AFFINE,
    CHUNKED,
    EVERY,
    METHODS,
    check,
    cotangents_for,
    full,
    make,
    split,
)
from ssm_hybrid import scan
from ssm_hybrid.scan import reference


@pytest.mark.parametrize("name", EVERY)
def test_the_oracles_gradients_match_its_own_finite_differences(name):
    inputs = full(name, G=1, decay="complex" if name in AFFINE else "channel")
    cotangents = cotangents_for(name, inputs)
    gradients = oracle.solve(name, inputs, *cotangents)[2]

    def loss(**changed):
        results = oracle.solve(name, inputs | changed, *cotangents)[:2]
        return sum((r * c).sum() for r, c in zip(results, cotangents, strict=True))

    for key, x in split(inputs)[0].items():
        step = 1e-6 * np.random.default_rng(0).standard_normal(x.shape)
        difference = (loss(**{key: x + step}) - loss(**{key: x - step})) / 2
        assert difference == pytest.approx((gradients[key] * step).sum(), rel=1e-6)


@pytest.mark.parametrize("name", EVERY)
def test_references(name):
    inputs = full(name, G=1, decay="complex" if name in AFFINE else "channel")
    check(name, inputs, getattr(reference, name))


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("kind", [None, "complex"])
@pytest.mark.parametrize("name", AFFINE)
def test_affine_scans(name, kind, method):
    check(name, full(name, decay=kind), method=method)


@pytest.mark.parametrize("real", ["a", "b"])
def test_real_and_complex_inputs_mix(real):
    inputs = make("linear_scan", decay="complex", extras="state")
    inputs[real] = inputs[real].real
    assert check("linear_scan", inputs)[0].dtype == jnp.complex64


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("decay", [None, "scalar", "channel"])
@pytest.mark.parametrize("name", CHUNKED)
def test_chunked_scans(name, decay, method):
    extras = "state mask segments" if decay else "state"
    inputs = make(name, H=4, G=2, decay=decay, extras=extras)
    check(name, inputs, method=method, chunk_size=3)


@pytest.mark.parametrize("decay", [None, "channel"])
@pytest.mark.parametrize("name", CHUNKED)
def test_tiny_heads(name, decay):
    check(name, full(name, T=37, G=1, K=3, V=2, decay=decay))


@pytest.mark.parametrize("decay", [None, "channel"])
@pytest.mark.parametrize("name", CHUNKED)
def test_short_sequences_from_no_state(name, decay):
    check(name, make(name, T=7, G=1, decay=decay, extras="mask segments" if decay else ""))


@pytest.mark.parametrize("method", METHODS)
def test_the_selective_scan(method):
    check("selective_scan", full("selective_scan", T=50), method=method, chunk_size=21)


@pytest.mark.parametrize("extras", ["", "mask", "segments", "state mask segments"])
@pytest.mark.parametrize(("taps", "length"), [(1, 5), (4, 2), (4, 11)])
def test_the_convolution(taps, length, extras):
    check("causal_conv", make("causal_conv", T=length, n=taps - 2, extras=extras))


def test_a_chunk_too_long_for_pairwise_decays():
    check("linear_attention", make("linear_attention", T=300, decay="scalar"), chunk_size=256)


@pytest.mark.parametrize("name", CHUNKED)
def test_documents_reset_a_state_that_has_no_gate(name):
    check(name, make(name, extras="state segments"), chunk_size=3)


@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("delta_rule", {"B": 48, "T": 40, "H": 4, "K": 32, "V": 32, "decay": "scalar"}),
        ("delta_rule", {"B": 1, "T": 1000, "H": 1, "K": 128, "V": 128}),
        ("delta_rule", {"B": 1, "T": 100, "H": 1, "K": 32, "V": 64, "decay": "channel"}),
        ("delta_product", {"T": 50, "n": 4, "K": 16, "V": 16, "decay": "scalar"}),
        ("linear_attention", {"T": 300, "K": 16, "V": 64, "decay": "scalar"}),
        ("delta_rule", {"B": 4, "T": 35, "H": 4, "K": 96, "V": 96, "extras": "state mask"}),
        ("linear_scan", {"T": 2000}),
        ("linear_scan", {"T": 201, "K": 32, "extras": "state"}),
        ("matrix_scan", {"T": 51, "K": 8, "extras": "state"}),
    ],
)
def test_defaults_at_realistic_sizes(name, sizes):
    check(name, make(name, **sizes), jit=jax.jit)


@pytest.mark.parametrize("name", EVERY)
def test_one_token(name):
    check(name, full(name, B=8, T=1, G=1))


@pytest.mark.parametrize("name", EVERY)
def test_bfloat16_inputs_keep_a_float32_state(name):
    inputs = full(name, T=40)
    for key in inputs.keys() & {"a", "A", "b", "q", "k", "v", "beta", "x"}:
        inputs[key] = inputs[key].astype(jnp.bfloat16)
    outputs, state, _ = check(name, inputs, tolerance=1e-2)
    assert (outputs.dtype, state.dtype) == (jnp.bfloat16, jnp.float32)
    if name in CHUNKED:
        _, state, _ = check(name, inputs, tolerance=1e-2, precision="highest")
    exact = oracle.solve(name, inputs, *cotangents_for(name, inputs))[1]
    assert np.linalg.norm(state - exact) < 1e-5 * np.linalg.norm(exact)


def test_scale_may_be_a_number_or_an_array():
    inputs = make("delta_rule", T=2)
    default = scan.delta_rule(**inputs)[0]
    for scale in (1.5, jnp.asarray(1.5)):
        np.testing.assert_allclose(scan.delta_rule(**inputs, scale=scale)[0], 3 * default, 1e-5)
