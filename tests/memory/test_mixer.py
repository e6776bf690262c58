import jax
import numpy as np
import optax
import pytest

from ssm_hybrid.memory import Gated, Titans
from ssm_hybrid.mixers.memory import Memory
from ssm_hybrid.model import Backbone
from statelab.tasks.s5 import S5


def test_it_trains_on_s5_and_its_step_lowers_without_lapack():
    task, optimizer = S5(T=6), optax.adam(2e-2)
    model = Backbone(task.vocabulary, 8, [Memory(1, 4, 4, Gated(Titans(), rank=2, sharpness=2.0))])
    batch = jax.jit(jax.vmap(task.sample))(jax.random.split(jax.random.key(0), 4))
    rng, shapes = np.random.default_rng(0), jax.eval_shape(model.init, jax.random.key(0), batch[0])
    variables = jax.tree.map(lambda x: rng.normal(0, 0.5, x.shape).astype("f"), shapes)

    @jax.jit
    def gradient(variables):
        return jax.value_and_grad(lambda v: task.loss(model.apply(v, batch[0])[0], batch))(
            variables
        )

    @jax.jit
    def update(variables, grads, state):
        updates, state = optimizer.update(grads, state)
        return optax.apply_updates(variables, updates), state

    state, losses = jax.jit(optimizer.init)(variables), []
    for _ in range(40):
        loss, grads = gradient(variables)
        assert all(np.isfinite(g).all() and np.any(g) for g in jax.tree.leaves(grads))
        variables, state = update(variables, grads, state)
        losses.append(loss)
    assert losses[-1] < losses[0] / 2
    assert grads["params"]["mixer0"]["bias"][-1] != 0  # the threshold's
    exported = jax.export.export(gradient, platforms=["cpu", "cuda", "tpu"])(variables)
    assert "custom_call" not in exported.mlir_module()


def test_a_rank_above_the_heads_size_is_refused():
    with pytest.raises(ValueError, match="rank must be a whole number from 1 to 3"):
        Memory(key_size=3)
