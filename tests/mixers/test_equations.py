"""Each mixer against its equations, written as a float64 loop over tokens."""

import jax
import numpy as np
import pytest
from scipy.special import erf, expit, softmax

from ssm_hybrid.mixers import (
    GLA,
    KDA,
    RWKV7,
    Attention,
    Delta,
    Diagonal,
    FastVector,
    FastWeight,
    GatedDeltaNet,
    Mamba2,
)
from ssm_hybrid.model import Backbone

pytestmark = pytest.mark.usefixtures("unoptimised")


def run(mixer, length=19, state=None, noise=0, **extra):
    x = np.random.default_rng(0).normal(size=(1, length, 8)).astype(np.float32)
    (y, _), variables = jax.jit(mixer.init_with_output)(jax.random.key(0), x, state, **extra)
    if noise:  # for terms that start at zero
        random = np.random.default_rng(1)
        variables = jax.tree.map(lambda p: p + noise * random.normal(size=p.shape), variables)
        y, _ = jax.jit(mixer.apply)(variables, x)
    return x[0].astype(float), y[0], jax.tree.map(np.float64, variables["params"])


def silu(x):
    return x * expit(x)


def unit(x):
    return x / np.linalg.norm(x, axis=-1, keepdims=True)


def convolved(x, p):
    columns = [
        np.convolve(column, taps[::-1])[: len(x)]
        for column, taps in zip(x.T, p["kernel"][:, 0].T, strict=True)
    ]
    return silu(np.transpose(columns) + p.get("bias", 0))


def test_gated_delta_product():
    x, y, p = run(Delta(2, 3, 5, beta_max=2.0, factors=2, gated=True, beta_gain=3.0))
    states, outputs = np.zeros((2, 3, 5)), []
    for row in convolved(x, p["convolution"]) @ p["projections"]["kernel"]:
        q, k, v, gate, rates = np.split(row, np.cumsum([6, 12, 20, 10]))
        q, k, v = unit(q.reshape(2, 3)), unit(k.reshape(2, 2, 3)), v.reshape(2, 2, 5)
        rates = (rates + p["bias"]).reshape(3, 2)
        for head, S in enumerate(states):
            S *= expit(5 + rates[2, head])
            for i in range(2):
                beta = 2 * expit(3 * rates[i, head])
                S += beta * np.outer(k[i, head], v[i, head] - k[i, head] @ S)
        outputs.append(np.einsum("hk,hkv->hv", q, states).ravel() * silu(gate))
    np.testing.assert_allclose(y, outputs @ p["output"]["kernel"], atol=1e-6)


def affine(x, p):
    return x @ p["kernel"] + p.get("bias", 0)


def rms(x):
    return x / np.sqrt(np.mean(x * x, axis=-1, keepdims=True) + 1e-5)


@pytest.mark.parametrize("kind", [GatedDeltaNet, KDA, GLA])
def test_the_gated_family(kind):
    n = 2 if kind is GatedDeltaNet else 1
    x, y, p = run(kind(2, 3, 5, factors=n) if n > 1 else kind(2, 3, 5))
    qkv, gates = np.split(affine(x, p["projections"]), [-10], axis=1)
    states, reads = np.zeros((2, 3, 5)), []
    for token, row in zip(x, convolved(qkv, p["convolution"]), strict=True):
        if kind is GatedDeltaNet:
            rates = 4 * affine(token, p["rates"]).reshape(3, 2)
            alpha, beta = expit(5 + rates[2])[:, None], 2 * expit(rates[:2])
        else:
            logits = affine(affine(token, p["decay_in"]), p["decay"]).reshape(2, 3)
            alpha = expit(logits) ** (1 / 16) if kind is GLA else expit(5 + logits)
            beta = None if kind is GLA else expit(affine(token, p["rates"]))[None]
        for head, S in enumerate(states):
            q, k, v = np.split(row.reshape(2, -1)[head], [3, 3 + 3 * n])
            S *= alpha[head][:, None]
            for i, (key, value) in enumerate(zip(k.reshape(n, 3), v.reshape(n, 5), strict=True)):
                if kind is GLA:
                    S += np.outer(key, value)
                else:
                    S += beta[i, head] * np.outer(unit(key), value - unit(key) @ S)
            reads.append(rms((q if kind is GLA else unit(q)) @ S / 3**0.5))
    want = affine(np.reshape(reads, gates.shape) * silu(gates), p["output"])
    np.testing.assert_allclose(y, want, atol=1e-5)


def test_mamba2():
    x, y, p = run(Mamba2(2, 3, 5))
    gates, inputs, steps = np.split(affine(x, p["projections"]), [10, 26], axis=1)
    steps, h, reads = np.logaddexp(0, steps + p["bias"]), np.zeros((2, 5, 3)), []
    np.testing.assert_allclose(np.logaddexp(0, p["bias"]), [1e-3, 1e-1], rtol=1e-5)
    for row, step in zip(convolved(inputs, p["convolution"]), steps, strict=True):
        B, C, u, step = row[:3], row[3:6], row[6:].reshape(2, 5), step[:, None, None]
        h = np.exp(-step) * h + step * u[..., None] * B
        reads.append((h @ C + u).ravel())
    np.testing.assert_allclose(y, affine(rms(reads * silu(gates)), p["output"]), atol=1e-5)


def test_rwkv7():
    x, y, p = run(RWKV7(2, 3), noise=0.3)
    last = np.vstack([np.zeros(8), x[:-1]])
    r, k, v, w, a, g = (affine(x + p[f"{n}_shift"] * (last - x), p[n]) for n in "rkvwag")
    w = np.exp(-np.exp(-0.5) * expit(affine(np.tanh(w), p["decay"]) + p["decay_bias"]))
    a = expit(affine(a, p["rate"]))
    kappa, k = k * p["removal"], k * (1 + (a - 1) * p["replacement"])
    states, reads = np.zeros((2, 3, 3)), []  # the paper's layout: values by keys
    for t in range(len(x)):
        for head, at in enumerate([slice(3), slice(3, 6)]):
            removed = unit(kappa[t, at])
            states[head] @= np.diag(w[t, at]) - np.outer(removed, a[t, at] * removed)
            states[head] += np.outer(v[t, at], k[t, at])
            read = states[head] @ r[t, at]
            read = (read - read.mean()) / np.sqrt(read.var() + 64e-5)
            read = read * p["norm"]["scale"][head] + p["norm"]["bias"][head]
            reads.append(read + (r[t, at] * p["bonus"][at]) @ k[t, at] * v[t, at])
    want = affine(np.reshape(reads, r.shape) * affine(expit(g), p["gate"]), p["output"])
    np.testing.assert_allclose(y, want, atol=2e-5)


def test_diagonal():
    x, y, p = run(Diagonal(6))
    h, outputs = 0, []
    for u, decay, gate in (convolved(x, p["convolution"]) @ p["projections"]["kernel"]).reshape(
        -1, 3, 6
    ):
        h = expit(decay + 2) * h + expit(-decay - 2) * u
        outputs.append(h * silu(gate))
    np.testing.assert_allclose(y, outputs @ p["output"]["kernel"], atol=1e-6)


def normalised_output(reads, p):
    return (
        reads
        / np.sqrt(np.mean(np.square(reads), axis=1, keepdims=True) + 1e-5)
        @ p["output"]["kernel"]
    )


def test_fast_weight():
    x, y, p = run(FastWeight(4), tokens=np.zeros((1, 19), int))
    projected, S, reads = x @ p["projections"]["kernel"], np.zeros((4, 4)), []
    qkv = convolved(projected[:, :12], p["convolution"]).reshape(-1, 3, 4)
    for (q, k, v), beta in zip(qkv, expit(projected[:, 12]), strict=True):
        S += beta * np.outer(v - S @ unit(k), unit(k))
        reads.append(S @ unit(q) / 2)
    np.testing.assert_allclose(y, normalised_output(reads, p), atol=1e-4)


def test_fast_vector():
    x, y, p = run(FastVector(4))
    projected, s, reads = x @ p["projections"]["kernel"], 0, []
    qv = convolved(projected[:, :8], p["convolution"]).reshape(-1, 2, 4)
    for (q, v), gate in zip(qv, expit(projected[:, 8:]), strict=True):
        s = gate * s + v
        reads.append(s * q)
    np.testing.assert_allclose(y, normalised_output(reads, p), atol=1e-4)


def attended(x, p, visible):
    q, k, v = (x @ p["projections"]["kernel"]).reshape(len(x), 3, 2, 4).transpose(1, 2, 0, 3)
    turn = np.exp(1j * np.arange(len(x))[:, None] * [1, 0.01])
    q, k = ((z[..., :2] + 1j * z[..., 2:]) * turn for z in (q, k))
    scores = np.where(visible(*np.ogrid[: len(x), : len(x)]), (q @ k.conj().mT).real / 2, -np.inf)
    return np.hstack(softmax(scores, axis=-1) @ v) @ p["output"]["kernel"]


@pytest.mark.parametrize(
    ("window", "sinks", "length"), [(None, 0, 300), (5, 0, 19), (4, 3, 19), (32, 4, 19), (1, 2, 3)]
)
def test_attention(window, sinks, length):
    x, y, p = run(Attention(2, window, sinks), length)
    want = attended(x, p, lambda i, j: (j <= i) & ((j < sinks) | (j > i - (window or length))))
    np.testing.assert_allclose(y, want, atol=1e-5)


def test_recency_starts_attention_on_the_last_few_tokens():
    x = np.float32(np.random.default_rng(0).normal(size=(1, 64, 48)))

    def share_of_last_four(recency):
        mixer = Attention(2, recency=recency)
        variables = mixer.init(jax.random.key(0), x)
        pull = jax.grad(lambda x: mixer.apply(variables, x)[0][0, -1].sum())
        sizes = np.linalg.norm(jax.jit(pull)(x)[0], axis=-1)
        return sizes[-4:].sum() / sizes.sum()

    assert share_of_last_four(2.0) > 0.7 > 0.3 > share_of_last_four(0.0)


def test_rotation_is_as_accurate_a_billion_tokens_in():
    mixer = Attention(2, window=5)
    x, y, p = run(mixer, state=mixer.empty(1, 8, 0) | {"position": np.int32(10**9)})
    want = attended(x, p, lambda i, j: (j <= i) & (j > i - 5))
    np.testing.assert_allclose(y[5:], want[5:], atol=5e-5)


def test_outputs_past_a_reserved_caches_room_are_nan():
    _, y, _ = run(Attention(2), state=Attention(2).empty(1, 8, 10))
    assert list(np.isnan(y).any(axis=1)) == [False] * 10 + [True] * 9


def test_a_silenced_layer_is_its_mlp_and_layers_share_nothing():
    model, tokens = Backbone(11, 8, [Diagonal(4)] * 2), np.arange(6)[None]
    variables = jax.jit(model.init)(jax.random.key(0), tokens)
    p = jax.tree.map(np.float64, variables["params"])
    assert np.abs(p["mixer0"]["output"]["kernel"] - p["mixer1"]["output"]["kernel"]).max() > 0.1

    def norm(x):
        return (x - x.mean(axis=1, keepdims=True)) / np.sqrt(x.var(axis=1, keepdims=True) + 1e-5)

    x = p["embedding"]["embedding"][:6]
    for first, second in ((p[f"mlp_in{i}"], p[f"mlp_out{i}"]) for i in range(2)):
        h = norm(x) @ first["kernel"] + first["bias"]
        x = x + h * (1 + erf(h / 2**0.5)) / 2 @ second["kernel"] + second["bias"]
    logits, _ = jax.jit(lambda v: model.apply(v, tokens, silenced=(0, 1)))(variables)
    np.testing.assert_allclose(logits[0], norm(x) @ p["head"]["kernel"], atol=1e-5)


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: Delta(beta_max=2.5), "beta_max"),
        (lambda: Delta(heads=0), "heads"),
        (lambda: Attention(window=0), "window"),
        (lambda: Attention(sinks=4), "with a window"),
        (lambda: Backbone(5, 8, []), "number of mixers"),
        (lambda: Backbone(5, 12, [Attention(4)]), "divisible by 8"),
    ],
)
def test_bad_sizes_are_refused(make, words):
    with pytest.raises(ValueError, match=words):
        make()
