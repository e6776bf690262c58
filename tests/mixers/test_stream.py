import jax
import numpy as np
import pytest

from ssm_hybrid.mixers import Attention, Delta, FastWeight
from ssm_hybrid.model import Backbone
from ssm_hybrid.stream import Stream, state_bytes

pytestmark = pytest.mark.usefixtures("unoptimised")

MODEL = Backbone(20, 8, [Delta(1, 8, 8), Attention(2)])
PROMPT = np.random.default_rng(0).integers(0, 20, (2, 9))


@pytest.fixture(scope="module")
def variables():
    return jax.jit(MODEL.init)(jax.random.key(0), PROMPT)


def primed(variables):
    stream = Stream(MODEL, variables, batch=2, block=8)
    stream.feed(PROMPT)
    return stream


@pytest.mark.xdist_group("stream")
def test_greedy_decoding_follows_the_parallel_logits_as_the_cache_grows(variables):
    stream = primed(variables)
    drawn = np.hstack([stream.sample(jax.random.key(0), count, 0) for count in (3, 10)])
    logits, _ = jax.jit(MODEL.apply)(variables, np.hstack([PROMPT, drawn]))
    np.testing.assert_array_equal(drawn, logits.argmax(axis=2)[:, 8:-1])
    assert stream.bytes()["keys"] == 2 * 32 * 8 * 4


@pytest.mark.xdist_group("stream")
def test_samples_follow_the_softmax(variables, tmp_path):
    stream = primed(variables)
    want = jax.nn.softmax(stream.logits[0] / 0.5)
    stream.save(tmp_path / "state")
    draws = []
    for seed in range(600):
        stream.restore(tmp_path / "state")
        draws.append(stream.sample(jax.random.key(seed), 1, temperature=0.5)[0, 0])
    assert np.abs(np.bincount(draws, minlength=20) / 600 - want).max() < 0.05
    assert want.max() > 0.15


@pytest.mark.xdist_group("stream")
def test_a_restored_stream_goes_on_the_same_and_others_are_refused(variables, tmp_path):
    stream, key, file = primed(variables), jax.random.key(3), tmp_path / "state"
    stream.save(file)
    other = Stream(MODEL, variables, batch=2, block=8)
    other.restore(file)
    in_parts = np.hstack([other.sample(key, 2), other.sample(key, 10)])
    np.testing.assert_array_equal(in_parts, stream.sample(key, 12))

    with pytest.raises(ValueError, match="another model"):
        Stream(MODEL, jax.tree.map(lambda x: x + 1, variables), batch=2).restore(file)
    file.write_bytes(file.read_bytes()[:-20])
    with pytest.raises(ValueError, match="damaged"):
        other.restore(file)
    assert other.position == 21


@pytest.mark.parametrize("tokens", [[[20], [0]], [[-1], [0]], [[0.5], [1]], [1, 2], [[], []]])
def test_bad_tokens_are_refused(tokens):
    with pytest.raises(ValueError, match="tokens must be"):
        Stream(MODEL, {}, batch=2).feed(tokens)


def test_measured_bytes_are_the_published_ones():
    def held(mixer, length):
        return state_bytes(jax.eval_shape(lambda: Backbone(5, 256, [mixer] * 2).empty(1, length)))

    assert held(FastWeight(), 10**6) == {"matrix": 32_768, "tail": 2 * 3 * 192 * 4}
    assert held(Attention(), 10)["keys"] == 10 * 4096 // 2
    assert held(Attention(window=4, sinks=4), 10**6)["keys"] == 32_768 // 2
