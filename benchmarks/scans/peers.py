"""Other projects' scans, each wrapped as a jitted forward-and-backward call ready to time."""

import ast
import functools
import importlib
import importlib.metadata
import types
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.timing import Job, forward_backward

CHUNK_SIZES = (8, 16, 32, 64, 128)


def installed(name: str) -> str | None:
    """The version of a distribution, or None where it is missing."""
    try:
        return importlib.metadata.version(name)
    except importlib.metadata.PackageNotFoundError:
        return None


def require_same_results(actual: Any, expected: Any, peer: str) -> None:
    for pair in zip(*map(jax.tree.leaves, (actual, expected)), strict=True):
        x, y = (np.asarray(z.float().cpu() if hasattr(z, "cpu") else z, np.float32) for z in pair)
        # Loose, because on accelerators peers multiply at reduced precision.
        if not np.linalg.norm(x - y) <= 5e-2 * np.linalg.norm(y):
            raise RuntimeError(f"{peer} computes something else, so its time would mean nothing")


def delta_jobs(inputs: dict[str, jax.Array], weights: jax.Array) -> Iterator[tuple[str, str, Job]]:
    """Yields (peer, setting, job) for every installed delta rule at every setting worth trying."""
    for unroll in (1, 4):
        rule = functools.partial(plain_delta_rule, unroll=unroll)
        yield "lax.scan", f"unroll {unroll}", forward_backward(rule, inputs, weights)
    length = weights.shape[1]
    # A chunk as long as the whole sequence can win, but a longer one only adds padding.
    for size in sorted({min(size, length) for size in CHUNK_SIZES}):
        if installed("maxtext"):
            for inverse in ("block_doubling", "solve"):
                rule = functools.partial(maxtext, chunk_size=size, chunk_inverse=inverse)
                yield "MaxText", f"{size}, {inverse}", forward_backward(rule, inputs, weights)
        if installed("transformers") and installed("torch"):
            yield "transformers", str(size), _transformers(inputs, weights, size)


def diagonal_jobs(
    inputs: dict[str, jax.Array], weights: jax.Array
) -> Iterator[tuple[str, str, Job]]:
    """Yields (peer, setting, job) for every installed diagonal scan."""
    yield "associative_scan", "", forward_backward(plain_associative_scan, inputs, weights)
    for unroll in (1, 4):
        rules: dict[str, Callable[..., jax.Array]] = {"lax.scan": _plain_diagonal_scan}
        if installed("recurrentgemma"):
            rules["recurrentgemma"] = _recurrentgemma
        for peer, rule in rules.items():
            rule = functools.partial(rule, unroll=unroll)
            yield peer, f"unroll {unroll}", forward_backward(rule, inputs, weights)


def plain_delta_step(state: jax.Array, token: tuple[Any, ...]) -> tuple[jax.Array, jax.Array]:
    """One token of the delta rule, as one would write it by hand."""
    q, k, v, beta, log_decay = token
    if log_decay is not None:
        state = state * jnp.exp(log_decay)[..., None, None]
    error = v - jnp.einsum("bhk,bhkv->bhv", k, state, precision="highest")
    state = state + k[..., None] * (beta[..., None] * error)[..., None, :]
    return state, jnp.einsum("bhk,bhkv->bhv", q * q.shape[-1] ** -0.5, state, precision="highest")


def plain_delta_rule(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    beta: jax.Array,
    log_decay: jax.Array | None = None,
    unroll: int = 1,
) -> jax.Array:
    """`plain_delta_step` under `lax.scan`."""
    tokens = jax.tree.map(lambda x: x.swapaxes(0, 1), (q, k, v, beta, log_decay))
    state = jnp.zeros((*k[:, 0].shape, v.shape[-1]))
    return jax.lax.scan(plain_delta_step, state, tokens, unroll=unroll)[1].swapaxes(0, 1)


def _plain_diagonal_scan(a: jax.Array, b: jax.Array, unroll: int) -> jax.Array:
    def step(h: jax.Array, token: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        h = token[0] * h + token[1]
        return h, h

    tokens = a.swapaxes(0, 1), b.swapaxes(0, 1)
    return jax.lax.scan(step, jnp.zeros_like(b[:, 0]), tokens, unroll=unroll)[1].swapaxes(0, 1)


def plain_associative_scan(a: jax.Array, b: jax.Array) -> jax.Array:
    return jax.lax.associative_scan(lambda x, y: (y[0] * x[0], y[0] * x[1] + y[1]), (a, b), axis=1)[
        1
    ]


def plain_selective_scan(
    x: jax.Array, dt: jax.Array, A: jax.Array, B: jax.Array, C: jax.Array, chunk: int = 64
) -> jax.Array:
    """Mamba-1 token by token, with a checkpoint for each chunk."""

    def step(h: jax.Array, token: tuple[jax.Array, ...]) -> tuple[jax.Array, jax.Array]:
        x, dt, B, C = token
        h = jnp.exp(dt[..., None] * A) * h + (dt * x)[..., None] * B[:, None]
        return h, (h * C[:, None]).sum(-1)

    chunks = tuple(y.swapaxes(0, 1).reshape(-1, chunk, len(y), y.shape[2]) for y in (x, dt, B, C))
    through = jax.checkpoint(functools.partial(jax.lax.scan, step))
    y = jax.lax.scan(through, jnp.zeros((len(x), *A.shape)), chunks)[1]
    return jax.lax.collapse(y, 0, 2).swapaxes(0, 1)


def _recurrentgemma(a: jax.Array, b: jax.Array, unroll: int) -> jax.Array:
    return importlib.import_module("recurrentgemma.jax.scan").linear_scan(b, a, unroll=unroll)[0]


@functools.cache
def _maxtext_rule() -> Callable[..., Any]:
    """MaxText's chunked rule, run from its installed source without its training stack."""
    scope: dict[str, Any] = {
        "functools": functools,
        "jax": jax,
        "jnp": jnp,
        "lax": jax.lax,
        "np": np,
    }
    scope["checkpoint_name"] = importlib.import_module("jax.ad_checkpoint").checkpoint_name
    for path, wanted in (
        ("kernels/attention/gdn_packing.py", "block_doubling_unit_lower_inverse"),
        ("models/qwen3.py", "def jax_chunk_gated_delta_rule"),
    ):
        source = importlib.metadata.distribution("maxtext").locate_file(f"maxtext/{path}")
        for statement in map(ast.unparse, ast.parse(source.read_text()).body):
            if wanted in statement:
                exec(f"from __future__ import annotations\n{statement}", scope)
        scope["gdn_packing"] = types.SimpleNamespace(**scope)
    return scope["jax_chunk_gated_delta_rule"]


def maxtext(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    beta: jax.Array,
    log_decay: jax.Array | None = None,
    **settings: Any,
) -> jax.Array:
    """MaxText's chunked rule, with the arguments of `delta_rule`."""
    # It has no ungated form; a constant gate lets XLA fold away what it can.
    gate = jnp.zeros_like(beta) if log_decay is None else log_decay
    return _maxtext_rule()(q, k, v, gate, beta, compute_dtype=v.dtype, **settings)[0]


def _transformers(inputs: dict[str, jax.Array], weights: jax.Array, chunk_size: int) -> Job:
    model = importlib.import_module("transformers.models.qwen3_next.modeling_qwen3_next")

    def rule(q: Any, k: Any, v: Any, beta: Any, log_decay: Any = None) -> Any:
        gate = beta.new_zeros(beta.shape) if log_decay is None else log_decay
        return model.torch_chunk_gated_delta_rule(q, k, v, gate, beta, chunk_size=chunk_size)[0]

    return torch_job(rule, inputs, weights)


def torch_job(
    function: Callable[..., Any], inputs: dict[str, jax.Array], weights: jax.Array
) -> Job:
    """`forward_backward` for a PyTorch function, on copies of the arrays in the same dtypes."""
    torch = importlib.import_module("torch")
    device = "cuda" if jax.default_backend() == "gpu" and torch.cuda.is_available() else "cpu"

    def copy(array: jax.Array) -> Any:
        dtype = getattr(torch, array.dtype.name)
        return torch.tensor(np.array(array, np.float32), dtype=dtype, device=device)

    x, cotangent = {n: copy(a).requires_grad_() for n, a in inputs.items()}, copy(weights)

    def job() -> tuple[Any, dict[str, Any]]:
        out = function(**x)
        gradients = torch.autograd.grad(out, list(x.values()), cotangent)
        if device == "cuda":
            torch.cuda.synchronize()
        return out.detach(), dict(zip(x, gradients, strict=True))

    return job
