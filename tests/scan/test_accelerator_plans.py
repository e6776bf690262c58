"""The defaults that an accelerator gets, run on the CPU against the float64 loops."""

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
    assert_close,
    assert_documents_apart,
    check,
    compiled,
    cotangents_for,
    full,
    make,
    pull_back,
)
from ssm_hybrid import scan
from ssm_hybrid.scan import plan
from ssm_hybrid.scan.plan import attention_plan

pytestmark = pytest.mark.usefixtures("accelerator_plans")


@pytest.mark.parametrize("name", EVERY)
def test_every_option_at_once(name):
    check(name, full(name, T=131))


@pytest.mark.parametrize("name", CHUNKED)
def test_a_short_sequence_with_no_state(name):
    check(name, make(name, T=13, decay="channel"))


@pytest.mark.parametrize("name", EVERY)
def test_they_lower_at_full_precision(name):
    inputs = full(name, T=131)
    both = jax.jit(lambda x: pull_back(getattr(scan, name), x, cotangents_for(name, inputs)))
    module = jax.export.export(both, platforms=["tpu", "cuda"])(inputs).mlir_module()
    assert "custom_call" not in module
    products = re.findall(r"stablehlo\.dot_general.*", module)
    assert products or name not in (*CHUNKED, "matrix_scan")
    assert all("precision = [HIGHEST, HIGHEST]" in product for product in products)


@pytest.mark.parametrize(
    ("name", "decay"),
    [("delta_rule", "scalar"), ("dplr_rule", "channel"), ("linear_attention", None)],
)
def test_a_long_sequence_of_few_heads_runs_in_pieces(name, decay):
    assert attention_plan((1, 2, 4, 9), 163, 1, None, 2).pieces == 6
    check(name, make(name, B=1, T=163, G=1, decay=decay, extras="state"), chunk_size=2)


def test_a_large_problem_runs_in_several_tiles(monkeypatch):
    monkeypatch.setitem(plan._TILE_ENTRIES, True, 400)
    assert attention_plan((2, 2, 4, 9), 45, 1, None, 4, by_channel=True).span == 16
    check("dplr_rule", full("dplr_rule", T=45, decay="channel"), chunk_size=4)


@pytest.mark.parametrize("name", ["linear_scan", "matrix_scan", "delta_rule", "selective_scan"])
def test_what_is_not_finite_stays_in_its_document(name):
    assert_documents_apart(name, full(name, T=20))


def long_inputs(decay, seed=0):
    return make("delta_rule", B=1, T=128, H=1, K=16, V=16, extras="state", decay=decay, seed=seed)


def in_bfloat16(inputs):
    return inputs | {key: inputs[key].astype(jnp.bfloat16) for key in "qkv"}


@pytest.mark.parametrize("decay", ["scalar", "channel"])
def test_hard_gates(decay):
    for where, gate in (37, -0.1), (37, -1e4), (37, -1e9), (37, -np.inf), (slice(None), -15):
        inputs = long_inputs(decay)
        inputs["log_decay"][:, where] = gate
        check("delta_rule", inputs, chunk_size=128)
        check("delta_rule", in_bfloat16(inputs), tolerance=1e-2, chunk_size=128)


def test_identical_keys_with_beta_two():
    for seed in range(5):
        inputs = long_inputs("scalar", seed)
        inputs["k"][:], inputs["beta"][:], inputs["log_decay"][:] = inputs["k"][:, :1], 2, 0
        check("delta_rule", inputs, tolerance=5e-4, chunk_size=128)
        inputs, cotangents = in_bfloat16(inputs), cotangents_for("delta_rule", inputs)
        got = compiled(scan.delta_rule, chunk_size=128)(inputs, cotangents)
        wanted = oracle.solve("delta_rule", inputs, *cotangents)
        for key in "beta", "log_decay":  # each is a small difference of large sums
            assert_close(got[2].pop(key), wanted[2].pop(key), 0.2)
        assert_close(got, wanted, 5e-2)


def test_bfloat16_inputs_get_bfloat16_products_unless_told_otherwise():
    def operands(**options):
        inputs = in_bfloat16(make("linear_attention", T=128))
        loss = jax.grad(lambda x: scan.linear_attention(**x, **options)[0].sum(dtype=float))
        text = jax.jit(loss).lower(inputs).as_text()
        return set(re.findall(r"dot_general.* : \(tensor<\S*x(\w+)>, tensor<\S*x(\w+)>\)", text))

    assert (operands(), operands(precision="highest")) == ({("bf16", "bf16")}, {("f32", "f32")})
