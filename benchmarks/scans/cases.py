"""Seeded inputs for the functions, and their comparison with the float64 loops."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.scans import oracle
from ssm_hybrid import scan

AFFINE = ("linear_scan", "matrix_scan")
CHUNKED = ("linear_attention", "delta_rule", "delta_product", "dplr_rule")
EVERY = (*AFFINE, *CHUNKED, "selective_scan", "causal_conv")
WHOLE = {"causal_conv": ("weight", "bias"), "selective_scan": ("A",)}  # with no batch or time
METHODS = ("sequential", "associative")


def make(name, *, B=2, T=11, H=2, G=None, K=4, V=9, n=2, decay=None, extras="", seed=0):
    """`decay` is "scalar", "channel" or "complex"; `extras` may name state, mask and segments."""
    rng = np.random.default_rng(seed)

    def normal(*shape):
        x = rng.standard_normal(shape, np.float32)
        return x + 1j * rng.standard_normal(shape, np.float32) if decay == "complex" else x

    if name == "linear_scan":
        a = normal(B, T, H, K)
        x = {"a": a / (0.1 + abs(a)), "b": normal(B, T, H, K)}
    elif name == "matrix_scan":
        x = {"A": 0.98 * np.linalg.qr(normal(B, T, H, K, K))[0], "b": normal(B, T, H, K)}
    elif name == "causal_conv":
        x = {"x": normal(B, T, H * K), "weight": normal(n + 2, H * K), "bias": normal(H * K)}
    elif name == "selective_scan":
        x = {"x": normal(B, T, H * K), "dt": 0.2 * abs(normal(B, T, H * K))}
        x |= {"A": -abs(normal(H * K, V)), "B": normal(B, T, V), "C": normal(B, T, V)}
    else:
        factors = (n,) if name == "delta_product" else ()
        k = normal(B, T, *factors, G or H, K)
        x = {"q": normal(B, T, G or H, K), "k": k / np.linalg.norm(k, axis=-1, keepdims=True)}
        x["v"] = normal(B, T, *factors, H, V)
        if name == "dplr_rule":  # as in RWKV-7
            x["a"] = np.roll(x["k"], 1, axis=-1)
            x["b"] = -x["a"] * rng.random(k.shape, np.float32)
        elif name != "linear_attention":
            x["beta"] = np.clip(1 + normal(B, T, *factors, H), 0, 2)
        if decay:
            x["log_decay"] = -0.2 * abs(normal(B, T, H, *([K] if decay == "channel" else [])))
    if "state" in extras:
        x["initial_state"] = normal(*_result_shapes(name, x)[1])
    if "mask" in extras:
        x["mask"] = rng.random((B, T)) < 0.7
    if "segments" in extras:
        x["segment_ids"] = (np.cumsum(rng.random((B, T)) < 0.15, axis=1) % 2).astype(np.int32)
    return x


def full(name, **sizes):
    """Inputs that use every option at once."""
    decay = None if name in AFFINE else "scalar"
    return make(name, **{"decay": decay, "extras": "state mask segments"} | sizes)


def split(inputs):
    """(the differentiable inputs, the rest)."""
    fixed = {name: inputs[name] for name in ("mask", "segment_ids") if name in inputs}
    return {name: x for name, x in inputs.items() if name not in fixed}, fixed


def _result_shapes(name, inputs):
    if name in AFFINE:
        B, T, *channels = inputs["b"].shape
        return (B, T, *channels), (B, *channels)
    if name in CHUNKED:
        (B, T, _, K), (H, V) = inputs["q"].shape, inputs["v"].shape[-2:]
        return (B, T, H, V), (B, H, K, V)
    B, T, D = inputs["x"].shape
    return (B, T, D), (B, *inputs["A"].shape) if "A" in inputs else (
        B,
        len(inputs["weight"]) - 1,
        D,
    )


def by_token(name, inputs):
    """The names of the inputs whose first axes are the batch and time."""
    return inputs.keys() - {"initial_state", *WHOLE.get(name, ())}


def cotangents_for(name, inputs):
    """Random, and exactly representable in the dtypes of the results."""
    rng = np.random.default_rng(1)
    phase = 0.5 + 1j if any(map(jnp.iscomplexobj, inputs.values())) else 1
    return tuple(
        phase * rng.integers(-64, 65, shape) / 32 for shape in _result_shapes(name, inputs)
    )


def pull_back(function, inputs, cotangents):
    """(outputs, final state, gradients) of `function(**inputs)`."""
    moving, fixed = split(inputs)
    results, pullback = jax.vjp(lambda x: function(**x, **fixed), moving)
    cotangents = tuple(
        jnp.zeros_like(r) + c.astype(r.dtype) for r, c in zip(results, cotangents, strict=True)
    )
    return *results, pullback(cotangents)[0]


def quick_jit(function):
    """`jax.jit` with less effort on machine code, which is most of the time these tests take."""
    return jax.jit(function, compiler_options={"xla_backend_optimization_level": 0})


@functools.cache
def compiled(function, jit=quick_jit, **options):
    return jit(functools.partial(pull_back, functools.partial(function, **options)))


def check(name, inputs, function=None, tolerance=1e-5, **options):
    """Compares outputs, state and every gradient with the float64 loop; returns the three."""
    cotangents = cotangents_for(name, inputs)
    actual = compiled(function or getattr(scan, name), **options)(inputs, cotangents)
    assert_close(actual, oracle.solve(name, inputs, *cotangents), tolerance)
    return actual


def assert_close(actual, expected, tolerance=1e-5):
    """Each array's error is within `tolerance` of its norm."""

    def compare(path, got, wanted):
        got, wanted, where = oracle.widen(got), oracle.widen(wanted), jax.tree_util.keystr(path)
        assert got.shape == wanted.shape, where
        error, norm = np.linalg.norm(got - wanted), np.linalg.norm(wanted)
        # The floor is where float32 underflows.
        assert error <= tolerance * norm + 1e-30, f"{where}: error {error:.2e}, norm {norm:.2e}"

    jax.tree_util.tree_map_with_path(compare, actual, expected)


def assert_documents_apart(name, inputs, place=lambda x: x, **options):
    """Spoils each input of the middle one of three documents, whose loss is then NaN too."""
    ids = np.broadcast_to(np.repeat([0, 1, 2], [7, 6, 7]), inputs["mask"].shape)
    inputs = inputs | {"segment_ids": ids.astype(np.int32)}
    inputs["mask"][:, [0, 9, 13, 19]] = True
    others, (d_outputs, d_state) = ids != 1, cotangents_for(name, inputs)
    run, tokens = compiled(getattr(scan, name), **options), split(inputs)[0].keys()
    tokens &= by_token(name, inputs)

    def outside(results):
        outputs, state, gradients = jax.device_get(results)
        by_name = {key: gradients[key][others] for key in tokens}
        return outputs[others], state, by_name, gradients["initial_state"]

    clean = outside(oracle.solve(name, inputs, d_outputs, d_state))
    d_outputs[:, 9] = np.nan
    for key in tokens:
        for value in np.nan, np.inf:
            spoiled = inputs | {key: inputs[key].copy()}
            spoiled[key][:, 9] = value
            results = run(place(spoiled), (d_outputs, d_state))
            assert not np.isfinite(np.asarray(results[0])[:, 9]).any(), key
            assert_close(outside(results), clean)
