import pytest


@pytest.fixture(autouse=True)
def quick_compilation(unoptimised):
    """These tests compile many loops and run each briefly."""
