"""The defaults that an accelerator gets, run on the CPU against the float64 loops."""

import re

import jax
import jax.export
import pytest

from ssm_hybrid import scan
from tests.scan.cases import AFFINE, CHUNKED, check, cotangents_for, full, make, pull_back

pytestmark = pytest.mark.usefixtures("accelerator_plans")


@pytest.mark.parametrize("name", AFFINE + CHUNKED)
def test_every_option_at_once(name):
    check(name, full(name, T=131))


@pytest.mark.parametrize("name", CHUNKED)
def test_a_short_sequence_with_no_state(name):
    check(name, make(name, T=13, decay="channel"))


@pytest.mark.parametrize("name", AFFINE + CHUNKED)
def test_they_lower_at_full_precision(name):
    inputs = full(name, T=131)
    both = jax.jit(lambda x: pull_back(getattr(scan, name), x, cotangents_for(name, inputs)))
    module = jax.export.export(both, platforms=["tpu", "cuda"])(inputs).mlir_module()
    assert "custom_call" not in module and "optimization_barrier" not in module
    products = re.findall(r"stablehlo\.dot_general.*", module)
    assert products or name == "linear_scan"
    assert all("precision = [HIGHEST, HIGHEST]" in product for product in products)
