"""The examples in the manual run, and print what they say."""

import doctest
from pathlib import Path


def test_manual():
    page = Path(__file__).parents[2] / "docs" / "primitives.md"
    failed, attempted = doctest.testfile(str(page), module_relative=False, encoding="utf-8")
    assert attempted and not failed
