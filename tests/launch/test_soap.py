import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from statelab.launch.recipe import Recipe
from statelab.launch.training.soap import scale_by_soap

pytestmark = pytest.mark.usefixtures("unoptimised")

RNG = np.random.default_rng(0)
LEFT, RIGHT = (np.linalg.qr(RNG.normal(size=(n, n)))[0] for n in (12, 5))


def last_update(grads, b2=0.99):
    def step(state, item):
        update, state = scale_by_soap(item[0], 0.9, b2).update(item[1], state)
        return state, update

    start = scale_by_soap(0, 0.9, b2).init(jax.tree.map(lambda x: x[0], grads))
    steps = jnp.arange(len(jax.tree.leaves(grads)[0]))
    state, updates = jax.jit(lambda: jax.lax.scan(step, start, (steps, grads)))()
    return jax.tree.map(lambda x: x[-1], updates), state


def test_what_is_not_a_matrix_gets_adam_and_leaves_keep_their_places():
    rng = np.random.default_rng(2)
    shapes = {"a": (3,), "b": (), "c": (3,), "d": (2, 1, 2)}
    grads = {name: np.float32(rng.normal(size=(25, *shape))) for name, shape in shapes.items()}
    adam = optax.scale_by_adam(0.9, 0.99, eps=1e-12)
    start = adam.init(jax.tree.map(lambda x: x[0], grads))
    _, want = jax.lax.scan(lambda state, g: adam.update(g, state)[::-1], start, grads)
    for name, got in last_update(grads)[0].items():
        np.testing.assert_allclose(got, want[name][-1], rtol=1e-3)


def test_the_bases_become_the_eigenvectors_and_a_dead_matrix_stays_finite():
    rng = np.random.default_rng(3)
    scales = np.outer(2.0 ** -np.arange(12), 3.0 ** -np.arange(5))
    grads = np.float32(LEFT @ (scales * rng.normal(size=(401, 12, 5))) @ RIGHT.T)
    updates, state = last_update({"dead": 0 * grads, "live": grads})
    assert not updates["dead"].any()
    for side, want in {"rows": LEFT[:, :6], "columns": RIGHT}.items():
        basis = np.asarray(state["12x5"].bases[side][1])
        np.testing.assert_allclose(basis.T @ basis, np.eye(len(basis)), atol=1e-4)
        assert np.abs(want.T @ basis).max(axis=1).min() > 0.98


def test_it_solves_an_ill_conditioned_problem_that_adam_does_not():
    left, right = (Q * np.geomspace(1, 0.1, len(Q)) @ Q.T for Q in (LEFT, RIGHT))
    target = np.random.default_rng(1).normal(size=(12, 5))

    def distance(optimizer):
        recipe = Recipe(optimizer, steps=600, lr=0.1, decay=1.0, decay_power=2.0, b2=0.98)

        def step(index, carry):
            grads = jax.grad(lambda w: jnp.sum((left @ (w - target) @ right) ** 2))(carry[0])
            updates, state = recipe.transformation(index).update(grads, carry[1], carry[0])
            return carry[0] + updates, state

        zero = jnp.zeros((12, 5))
        end, _ = jax.lax.fori_loop(0, 600, step, (zero, recipe.transformation(0).init(zero)))
        return np.linalg.norm(end - target)

    assert distance("soap") < 0.5 * distance("adam")


def test_the_decay_is_a_power_of_what_is_left():
    recipe = Recipe(steps=100, lr=2.0, decay=0.5, decay_power=3.0)
    np.testing.assert_allclose(recipe.rate(np.array([0, 50, 75, 90])), [2, 2, 0.25, 0.016], 1e-5)
