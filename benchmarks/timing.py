"""Fair timing: every job is compiled first, and rivals take turns so that drift hits them alike."""

import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

import jax

Job = Callable[[], Any]


def with_gradients(function: Callable[..., jax.Array]) -> Any:
    """Jits (inputs, cotangent) -> (output, the gradient of every input)."""

    def both(inputs: dict[str, jax.Array], cotangent: jax.Array) -> tuple[jax.Array, Any]:
        out, pullback = jax.vjp(lambda x: function(**x), inputs)
        return out, pullback(cotangent)[0]

    return jax.jit(both)


def forward_backward(
    function: Callable[..., jax.Array], inputs: dict[str, jax.Array], cotangent: jax.Array
) -> Job:
    """A job that computes `function(**inputs)` and all its gradients."""
    both = with_gradients(function)
    return lambda: both(inputs, cotangent)


def median_ms[Name](
    jobs: Mapping[Name, Job], rounds: int, turn_s: float = 0.25
) -> dict[Name, float]:
    """Each job's median time. In every round it gets one untimed call, then `turn_s` of timed ones.

    A turn is long enough for the allocator to settle, as it would in a training loop.
    """
    times: dict[Name, list[float]] = {name: [] for name in jobs}
    for _ in range(rounds):
        for name, job in jobs.items():
            jax.block_until_ready(job())
            start = now = time.perf_counter()
            while now - start <= turn_s:
                jax.block_until_ready(job())
                before, now = now, time.perf_counter()
                times[name].append(1e3 * (now - before))
    return {name: statistics.median(samples) for name, samples in times.items()}
