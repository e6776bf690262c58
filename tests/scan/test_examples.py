"""The examples in the docstrings and the manual run, and print what they say."""

import doctest
from pathlib import Path

import pytest

from ssm_hybrid.scan import affine, attention


@pytest.mark.parametrize("module", [affine, attention])
def test_docstrings(module):
    failed, attempted = doctest.testmod(module)
    assert attempted and not failed


def test_manual():
    page = Path(__file__).parents[2] / "docs" / "primitives.md"
    failed, attempted = doctest.testfile(str(page), module_relative=False, encoding="utf-8")
    assert attempted and not failed
