import functools

import jax
import numpy as np
import pytest
from scipy import special

from ncr.arms import CMLP, FWM, NCR, DeltaNCR, LoopedNCR, LoopedVec
from ncr.bank import Bank
from ncr.bottleneck import bottleneck_leak
from ncr.encoder import Attention, EncoderConfig, SetEncoder

pytestmark = pytest.mark.usefixtures("unoptimised")

SMALL = EncoderConfig(width=8, layers=1, heads=2)
KEYS, VALUES, QUERIES = np.random.default_rng(0).normal(size=(3, 2, 5, 6)).astype(np.float32)


@functools.cache
def written(arm_class):
    arm = arm_class(6, SMALL)
    shapes = jax.eval_shape(lambda: arm.init(jax.random.key(0), KEYS, VALUES, QUERIES, (1,)))
    rng = np.random.default_rng(1)
    variables = jax.tree.map(lambda x: np.float32(0.3 * rng.normal(size=x.shape)), shapes)
    write = jax.jit(functools.partial(arm.apply, method="write"))
    return arm, variables, np.asarray(write(variables, KEYS, VALUES, QUERIES), np.float64)


def dense(layer, x):
    return x @ layer["kernel"] + layer["bias"]


def norm(layer, x):
    centred = x - x.mean(-1, keepdims=True)
    return centred / np.sqrt(x.var(-1, keepdims=True) + 1e-5) * layer["scale"] + layer["bias"]


def gelu(x):
    return x * special.ndtr(x)


def matrix_power(params, Z, h):
    x = QUERIES @ np.linalg.matrix_power(Z, h).mT
    return x / np.linalg.norm(x, axis=-1, keepdims=True)


def fast_weights(params, Z, h):
    return functools.reduce(lambda x, _: norm(params["norm"], x @ Z.mT), range(h), QUERIES)


def looped_vector(params, x, h):
    for _ in range(h):
        x = x + dense(params["down"], gelu(dense(params["up"], norm(params["norm"], x))))
    return dense(params["decode"], x)


def mlp(params, Z, h):
    one_hot = np.broadcast_to(np.arange(1, 4) == h, (2, 5, 3))
    x = np.concatenate([np.repeat(Z.reshape(2, 1, -1), 5, axis=1), QUERIES, one_hot], axis=-1)
    return dense(params["out"], gelu(dense(params["second"], gelu(dense(params["first"], x)))))


@pytest.mark.parametrize(
    ("arm", "count"), [(NCR, 170_896), (FWM, 170_928), (LoopedVec, 170_881), (CMLP, 311_456)]
)
def test_published_parameter_counts(arm, count):
    x = np.zeros((1, 8, 16), np.float32)
    shapes = jax.eval_shape(lambda: arm().init(jax.random.key(0), x, x, x, (1, 2, 3)))
    assert sum(leaf.size for leaf in jax.tree.leaves(shapes)) == count


@pytest.mark.parametrize(
    ("arm_class", "reference"),
    [
        (NCR, matrix_power),
        (LoopedNCR, matrix_power),
        (FWM, fast_weights),
        (LoopedVec, looped_vector),
        (CMLP, mlp),
    ],
)
def test_reads_match_their_equations(arm_class, reference):
    arm, variables, state = written(arm_class)
    depths = (9, 1, 2, 5)
    reads = jax.jit(arm.apply, static_argnums=4)(variables, KEYS, VALUES, QUERIES, depths)
    want = np.stack([reference(variables["params"], state, h) for h in depths], axis=1)
    np.testing.assert_allclose(reads, want, atol=2e-4)


def test_the_encoder_sees_a_set_of_pairs_and_no_query():
    arm, variables, state = written(NCR)
    write = jax.jit(functools.partial(arm.apply, variables, method="write"))
    np.testing.assert_allclose(write(KEYS[:, ::-1], VALUES[:, ::-1], -QUERIES), state, atol=1e-5)
    assert np.abs(write(KEYS[:, ::-1], VALUES, QUERIES) - state).max() > 1e-5


def test_the_delta_write_is_the_delta_rule_on_mapped_keys():
    _, variables, state = written(DeltaNCR)
    W, rates = (np.float64(variables["params"][name]) for name in ("features", "rates"))
    memory = np.zeros((6, 6))
    for rate in 2 * special.expit(rates):
        for key, value in zip(KEYS[0] @ W.T, VALUES[0], strict=True):
            memory += rate * np.outer(value - memory @ key, key) / (key @ key)
    np.testing.assert_allclose(state[0], memory @ W, atol=1e-3)


def test_a_bank_reads_each_relations_own_operator_and_sees_the_tags():
    bank, tags = Bank(NCR(6, SMALL), 2), np.array([[0, 1, 1, 0, 1]] * 2)
    inputs = KEYS, VALUES, tags, np.stack([QUERIES] * 2, axis=1)
    reads, variables = jax.jit(lambda: bank.init_with_output(jax.random.key(0), *inputs, (3,)))()
    write = jax.jit(functools.partial(bank.apply, variables, KEYS, VALUES, method="write"))
    operators = np.float64(write(tags))
    for tag in range(2):
        want = matrix_power(None, operators[:, tag], 3)
        np.testing.assert_allclose(reads[:, tag, 0], want, atol=2e-4)
    assert np.abs(write(1 - tags) - operators).max() > 1e-4


@pytest.mark.parametrize("torch_init", [False, True])
def test_silent_layers_start_as_the_embedding_alone(torch_init):
    encoder = SetEncoder(EncoderConfig(8, 2, 2, torch_init=torch_init, silent_layers=True))
    encoded, variables = jax.jit(encoder.init_with_output)(jax.random.key(0), KEYS)
    np.testing.assert_allclose(encoded, dense(variables["params"]["embed"], KEYS), atol=1e-6)


class Peeking(NCR):
    def __call__(self, keys, values, queries, depths):
        return super().__call__(keys, values, queries, depths) + values[:, None]


def test_the_bottleneck_check_catches_a_read_that_sees_the_episode():
    arm, variables, state = written(NCR)
    leak = jax.jit(bottleneck_leak, static_argnums=0)
    assert leak(arm, variables, state, KEYS, VALUES, QUERIES) == 0
    assert leak(Peeking(6, SMALL), variables, state, KEYS, VALUES, QUERIES) > 0.1


@pytest.mark.parametrize("heads", [2, 3, 4])
def test_mirrored_heads_start_odd_in_their_queries(heads):
    """So the softmax's even terms cancel. A third head has no partner, and is silenced here."""
    x, context = jax.random.normal(jax.random.key(0), (2, 5, 24))
    for mirrored in False, True:
        attention = Attention(EncoderConfig(24, 1, heads, torch_init=False), 1.0, mirrored)
        variables = attention.init(jax.random.key(1), x, context)
        out = variables["params"]["out"]
        out["kernel"] = out["kernel"].at[24 // heads * (heads - heads % 2) :].set(0)
        forth, back = (attention.apply(variables, sign * x, context) for sign in (1, -1))
        assert np.abs(forth).max() > 0.1
        assert np.allclose(forth, -back, atol=1e-5) == mirrored
