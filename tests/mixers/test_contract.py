"""One contract for every mixer, a user's own among them."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from ssm_hybrid.mixers import (
    GLA,
    KDA,
    LSTM,
    RWKV7,
    Attention,
    Delta,
    Diagonal,
    FastVector,
    FastWeight,
    GatedDeltaNet,
    Mamba2,
    Memory,
    Mixer,
)
from ssm_hybrid.model import Backbone
from ssm_hybrid.stream import Stream, state_bytes

pytestmark = pytest.mark.usefixtures("unoptimised")


class RunningSum(Mixer):
    @nn.nowrap
    def empty(self, batch, width, length):
        return {"sum": jnp.zeros((batch, width))}

    @nn.compact
    def __call__(self, x, state=None):
        sums = jnp.cumsum(nn.Dense(x.shape[-1])(x), axis=1) + (
            state["sum"][:, None] if state else 0
        )
        return jnp.tanh(sums / 4), {"sum": sums[:, -1]}


MIXERS = {
    "delta": Delta(2, 8, 6),
    "gated product": Delta(1, 8, 8, factors=2, gated=True),
    "gated deltanet": GatedDeltaNet(2, 4, 6, factors=2),
    "kda": KDA(2, 4, 6),
    "gla": GLA(2, 4, 6),
    "mamba2": Mamba2(2, 4, 6),
    "rwkv7": RWKV7(2, 4),
    "diagonal": Diagonal(12),
    "lstm": LSTM(12),
    "attention": Attention(2),
    "convolved attention": Attention(2, rotary=False, convolution=True),
    "recent attention": Attention(2, recency=1.0),
    "window": Attention(2, window=5),
    "sinks and window": Attention(2, window=4, sinks=3),
    "fast weight": FastWeight(8, anchor=0.5),
    "fast vector": FastVector(8),
    "memory": Memory(2, 6, 5),
    "user's own": RunningSum(),
}
TOKENS = np.random.default_rng(0).integers(0, 20, (2, 23))


@pytest.mark.parametrize("mixer", MIXERS.values(), ids=MIXERS)
def test_pieces_and_streams_give_the_logits_of_the_whole(mixer):
    model = Backbone(20, 8, [mixer])
    (whole, after), variables = jax.jit(model.init_with_output)(jax.random.key(1), TOKENS)

    @jax.jit
    def in_two(variables):
        first, states = model.apply(variables, TOKENS[:, :2])
        return first, model.apply(variables, TOKENS[:, 2:], states, keep=9)[0]

    first, last = in_two(variables)
    np.testing.assert_allclose(first, whole[:, :2], atol=2e-5)
    np.testing.assert_allclose(last, whole[:, -9:], atol=2e-5)

    stream = Stream(model, variables, batch=2, block=11)
    streamed = [stream.feed(piece, every=True) for piece in np.split(TOKENS, [1, 12], axis=1)]
    np.testing.assert_allclose(np.concatenate(streamed, axis=1), whole, atol=2e-5)

    # The state matters: without it, the last logits differ.
    forgetful = Stream(model, variables, batch=2, block=11)
    assert np.abs(forgetful.feed(TOKENS[:, -1:], every=True) - whole[:, -1:]).max() > 1e-3
    assert state_bytes(after).items() <= state_bytes(model.empty(2, 23)).items()
