"""Whether programs are planned for a CPU or for an accelerator. Either plan runs on either."""

import contextlib
import contextvars
from collections.abc import Iterator

import jax

_chosen = contextvars.ContextVar[str | None]("backend", default=None)


def on_cpu() -> bool:
    return (_chosen.get() or jax.default_backend()) == "cpu"


@contextlib.contextmanager
def planned_for(backend: str) -> Iterator[None]:
    """Trace as on `backend` ("cpu", "gpu" or "tpu"), whatever this machine has.

    It empties JAX's caches on the way in and out, since they would mix the two plans.
    """
    token = _chosen.set(backend)
    jax.clear_caches()
    try:
        yield
    finally:
        _chosen.reset(token)
        jax.clear_caches()
