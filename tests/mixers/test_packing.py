"""Padding, packed documents, bfloat16 and recomputation, for every mixer."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from ssm_hybrid.mixers import Attention, Delta, caches
from ssm_hybrid.model import Backbone
from tests.mixers.test_contract import MIXERS

pytestmark = pytest.mark.usefixtures("unoptimised")

BUILT_IN = {name: mixer for name, mixer in MIXERS.items() if name != "user's own"}
each_mixer = pytest.mark.parametrize("mixer", BUILT_IN.values(), ids=BUILT_IN)
TOKENS = np.random.default_rng(0).integers(0, 20, (5, 24))
PROMPT = 20


def rows_of(*patterns):
    """A digit is a token of that document, and a dot is padding."""
    marks = np.array([list(pattern) for pattern in patterns])
    return marks != ".", np.where(marks == ".", "9", marks).astype(int)


MASK, DOCUMENTS = rows_of(
    "00000000000.........0000",
    "......000000000000000000",
    "00.000..0111.11111.11111",
    "000000000111111111222222",
    "....................0000",
)


def alone(apply, variables):
    """Each real token's logits, from its document as the start of a row with no mask."""
    picks = [(row, MASK[row] & (DOCUMENTS[row] == d)) for row in range(5) for d in range(3)]
    rows = [np.pad(TOKENS[row, at], (0, 24 - at.sum())) for row, at in picks]
    logits, want = np.asarray(apply(variables, np.stack(rows))[0]), np.zeros((5, 24, 20))
    for found, (row, at) in zip(logits, picks, strict=True):
        want[row, at] = found[: at.sum()]
    return want


@each_mixer
def test_padded_and_packed_rows_give_each_documents_own_logits_and_decode_on(mixer):
    model = Backbone(20, 8, [mixer])
    variables = jax.jit(model.init)(jax.random.key(1), TOKENS)
    want, tokens = alone(jax.jit(model.apply), variables), np.where(MASK, TOKENS, -100)

    @jax.jit
    def run(variables):
        states = model.empty(5, 24) if isinstance(mixer, Attention) and mixer.recency else None
        pieces = []
        for at in slice(5), slice(5, PROMPT):
            packing = {"mask": MASK[:, at], "segment_ids": DOCUMENTS[:, at]}
            logits, states = model.apply(variables, tokens[:, at], states, **packing)
            pieces.append(logits)
        return jnp.concatenate([*pieces, model.apply(variables, tokens[:, PROMPT:], states)[0]], 1)

    np.testing.assert_allclose(run(variables)[MASK], want[MASK], atol=2e-5)


def test_keep_gives_each_rows_last_real_tokens():
    model = Backbone(20, 8, [Delta(1, 4, 4), Attention(2)])
    tokens, mask = TOKENS[:2, :PROMPT], MASK[:2, :PROMPT]
    (whole, _), variables = jax.jit(model.init_with_output)(jax.random.key(1), tokens, mask=mask)
    kept, _ = jax.jit(lambda v: model.apply(v, tokens, mask=mask, keep=2))(variables)
    np.testing.assert_allclose(kept, [whole[0, 9:11], whole[1, -2:]], atol=1e-5)
    with pytest.raises((TypeError, ValueError), match="mask"):
        model.apply(variables, tokens, mask=mask.astype(float))


@each_mixer
def test_bfloat16_computes_in_bfloat16_with_float32_weights_and_state(mixer):
    exact = Backbone(20, 16, [mixer])
    model = exact.clone(dtype="bfloat16")

    @jax.jit
    def run():
        variables = model.init(jax.random.key(1), TOKENS)
        found = model.apply(variables, TOKENS, model.empty(5, 24), mutable="intermediates")
        return variables, found, exact.apply(variables, TOKENS)[0]

    variables, ((logits, (state,)), seen), want = run()
    assert {x.dtype for x in jax.tree.leaves(variables)} == {np.dtype("float32")}
    assert seen["intermediates"]["mixed"][0].dtype == jnp.bfloat16
    chex.assert_trees_all_equal_shapes_and_dtypes(state, model.empty(5, 24)[0])
    narrow = {name for name, x in state.items() if jax.tree.leaves(x)[0].dtype == jnp.bfloat16}
    assert narrow == set(mixer.caches)
    assert 1e-4 < np.sqrt(np.mean((logits - want) ** 2)) < 0.02


def kept_for_the_gradient(model, length):
    tokens = jnp.zeros((1, length), int)
    variables = jax.eval_shape(model.init, jax.random.key(0), tokens)
    kept = jax.eval_shape(lambda v: jax.vjp(lambda v: model.apply(v, tokens)[0], v)[1], variables)
    return sum(x.size for x in jax.tree.leaves(kept))


def test_remat_keeps_less_and_changes_no_parameter_or_gradient():
    plain = Backbone(20, 8, [Delta(1, 4, 4), Attention(2)])

    def gradient(model):
        variables = model.init(jax.random.key(1), TOKENS)
        return variables, jax.grad(lambda v: model.apply(v, TOKENS, mask=MASK)[0].var())(variables)

    models = plain, plain.clone(remat=True)
    chex.assert_trees_all_close(
        *(jax.jit(gradient, static_argnums=0)(m) for m in models), atol=1e-6
    )
    assert kept_for_the_gradient(models[0], 512) > 8 * kept_for_the_gradient(models[1], 512)


def test_attentions_memory_grows_linearly_with_length():
    def scratch(length):
        mixer, x = Attention(2), jax.ShapeDtypeStruct((1, length, 8), np.float32)
        variables = jax.eval_shape(mixer.init, jax.random.key(0), x)
        gradient = jax.jit(jax.grad(lambda v, x: mixer.apply(v, x)[0].var()))
        return gradient.lower(variables, x).compile().memory_analysis().temp_size_in_bytes

    assert scratch(32_768) < 4.4 * scratch(8192)


def test_attention_in_recomputed_blocks_equals_attention_at_once(monkeypatch):
    mixer, x = Attention(2), np.random.default_rng(0).normal(size=(5, 24, 8)).astype("f")
    variables = mixer.init(jax.random.key(0), x[:, :1])

    def gradient():
        def loss(variables):
            return mixer.apply(variables, x, mask=MASK, segment_ids=DOCUMENTS)[0][MASK].var()

        return jax.jit(jax.value_and_grad(loss))(variables)

    want = gradient()
    for name, size in {"KEPT_LENGTH": 4, "QUERY_BLOCK": 11, "LONGEST_BLOCK": 3}.items():
        monkeypatch.setattr(caches, name, size)
    chex.assert_trees_all_close(gradient(), want, atol=1e-6)


@pytest.mark.parametrize("tied", [False, True])
def test_factors_multiply_to_the_logits(tied):
    model = Backbone(20, 8, [Attention(2)], tied=tied)
    start = jax.jit(lambda key: model.init_with_output(key, TOKENS, method="factors"))
    (hidden, head), variables = start(jax.random.key(0))
    np.testing.assert_allclose(hidden @ head, jax.jit(model.apply)(variables, TOKENS)[0], atol=1e-5)
