"""The manual's layers against transformers' own, with its weights."""

import functools
import importlib
import re
from pathlib import Path

import jax
import numpy as np
import pytest

from benchmarks.scans.cases import assert_close, quick_jit

PAGE = (Path(__file__).parents[2] / "docs" / "layers.md").read_text()
LAYERS = {}
exec("".join(re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)), LAYERS)

QWEN = {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 6}
MAMBA2 = {"num_heads": 4, "head_dim": 8, "n_groups": 2, "state_size": 5, "chunk_size": 8}
# Its module, its class, its config, and the sizes that our function is told.
THEIRS = {
    "qwen3_next": (
        "Qwen3Next",
        "GatedDeltaNet",
        QWEN | {"linear_value_head_dim": 8},
        {"G": 2, "K": 6},
    ),
    "kimi_linear": (
        "KimiLinear",
        "DeltaAttention",
        {"linear_num_heads": 2, "linear_head_dim": 8},
        {},
    ),
    "mamba": ("Mamba", "Mixer", {"state_size": 5}, {}),
    "mamba2": ("Mamba2", "Mixer", MAMBA2, {"G": 2}),
    "recurrent_gemma": (
        "RecurrentGemma",
        "RecurrentBlock",
        {"lru_width": 16, "num_attention_heads": 2},
        {},
    ),
}


@pytest.fixture(scope="module", params=THEIRS)
def pair(request):
    """Our layer as a function of (x, state, positions, **packing), and theirs as one of x."""
    torch = pytest.importorskip("torch", reason="`make test` installs it")
    name, (family, kind, settings, sizes) = request.param, THEIRS[request.param]
    module = importlib.import_module(f"transformers.models.{name}.modeling_{name}")
    config = getattr(module, f"{family}Config")(hidden_size=16, **settings)
    layer, rng = getattr(module, family + kind)(config, 0).eval(), np.random.default_rng(0)
    p = {k: 0.4 * rng.standard_normal(w.shape, np.float32) for k, w in layer.state_dict().items()}
    layer.load_state_dict({k: torch.tensor(w) for k, w in p.items()})

    def ours(x, state, positions, **packing):
        extra = {"positions": positions} if name == "recurrent_gemma" else sizes
        return LAYERS[name](p, x, state, **extra, **packing)

    @torch.no_grad()
    def theirs(x):
        if name != "recurrent_gemma":
            return layer(torch.tensor(x)).numpy()
        return layer(torch.tensor(x), torch.arange(x.shape[1])[None], None, False)[0].numpy()

    return quick_jit(ours), theirs


X = np.random.default_rng(1).standard_normal((2, 24, 16), np.float32)
POSITIONS = np.tile(np.arange(24), (2, 1))
close = functools.partial(assert_close, tolerance=1e-4)


def test_prefill(pair):
    ours, theirs = pair
    close(ours(X, LAYERS["EMPTY"], POSITIONS)[0], theirs(X))


def test_decoding_after_right_padding(pair):
    ours, theirs = pair
    lengths, rows, wanted = np.array([2, 17]), np.arange(2), theirs(X)
    _, state = ours(X, LAYERS["EMPTY"], POSITIONS, mask=lengths[:, None] > POSITIONS)
    for at in lengths + np.arange(4)[:, None]:
        y, state = ours(X[rows, at, None], state, at[:, None])
        close(y[:, 0], wanted[rows, at])


def test_packed_documents(pair):
    ours, theirs = pair
    ids = (POSITIONS >= 9).astype(np.int32)
    y, _ = ours(X, LAYERS["EMPTY"], POSITIONS - 9 * ids, segment_ids=ids)
    close(y, np.concatenate([theirs(X[:, :9]), theirs(X[:, 9:])], axis=1))


def test_rwkv7_against_a_loop():
    r, k, v, w, kappa, alpha = np.random.default_rng(2).random((6, 1, 30, 1, 8), np.float32)
    state, wanted = np.zeros((8, 8)), []  # values × keys, as its paper has it
    for t in range(30):
        direction = kappa[0, t, 0] / np.linalg.norm(kappa[0, t, 0])
        transition = np.diag(w[0, t, 0]) - np.outer(direction, alpha[0, t, 0] * direction)
        state = state @ transition + np.outer(v[0, t, 0], k[0, t, 0])
        wanted.append(state @ r[0, t, 0])
    close(jax.jit(LAYERS["rwkv7"])(r, k, v, w, kappa, alpha)[0][0, :, 0], np.array(wanted))
    shifted, _ = LAYERS["token_shift"](X, np.full(16, 0.25, np.float32))
    close(shifted[:, 1:], X[:, 1:] + 0.25 * (X[:, :-1] - X[:, 1:]))
