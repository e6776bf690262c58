import jax
import pytest


@pytest.fixture(scope="module", autouse=True)
def quick_compilation():
    """These tests compile many loops and run each briefly."""
    before = jax.config.values["jax_disable_most_optimizations"]
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", before)
