"""Each write rule against a float64 loop that uses a full SVD."""

import jax
import numpy as np
import pytest
from scipy.linalg import subspace_angles

from ssm_hybrid.memory import Delta, Gated, MatrixMemory, MLPMemory, Titans, Yaad

K, V, T = 6, 5, 30
rng = np.random.default_rng(0)
KEYS, VALUES = rng.standard_normal((T, K)), rng.standard_normal((T, V))
KEYS /= np.linalg.norm(KEYS, axis=1, keepdims=True)


@jax.jit
def run(rule, keys=KEYS, values=VALUES):
    memory = MatrixMemory(rule)
    return memory.scan(memory.empty(K, V), keys, values, keys)


@pytest.mark.parametrize(
    ("rule", "influence"),
    [
        (Delta(0.7, 0.1), lambda e: e),
        (Titans(0.2, 0.05, 0.6), lambda e: 2 * e),
        (Yaad(0.5, 0.1, 2.0), lambda e: e if np.linalg.norm(e) <= 2 else 2 * np.sign(e)),
        (Yaad(0.5, 0.1, 2.0, "norm"), lambda e: e * min(1, 2 / np.linalg.norm(e))),
        (Yaad(0.5, 0.1, 0.5, "coordinate"), lambda e: np.clip(e, -0.5, 0.5)),
    ],
)
def test_ungated_rules(rule, influence):
    matrix, surprise, reads = np.zeros((V, K)), 0, []
    for key, value in zip(KEYS, VALUES, strict=True):
        slope = np.outer(influence(matrix @ key - value), key)
        surprise = getattr(rule, "momentum", 0) * surprise - rule.step * slope
        matrix = (1 - rule.forget) * matrix + surprise
        reads.append(matrix @ key)
    np.testing.assert_allclose(run(rule)[1], reads, atol=1e-5)


def kept(matrix, rule):
    _, spectrum, rows = np.linalg.svd(matrix)
    widest = np.argmax(-np.diff(spectrum[: rule.rank + 1])) + 1
    return rows[: widest if rule.adaptive else rule.rank].T


@pytest.mark.parametrize(
    "options", [{}, {"sharpness": 2.0, "reverse": True, "adaptive": True}], ids=str
)
def test_the_gate_fills_an_empty_memory_and_then_follows_its_definition(options):
    rule = Gated(Titans(0.25, 0.01, 0.3), rank=2, threshold=0.3, spare=3, **options)
    matrix, surprise, gates = np.zeros((V, K)), np.zeros((V, K)), []
    for step, (key, value) in enumerate(zip(KEYS, VALUES, strict=True)):
        pushed = 0.3 * surprise - 0.5 * np.outer(matrix @ key - value, key)
        proposed, gate = 0.99 * matrix + pushed, 1
        if step >= 2:
            a, b = kept(matrix, rule), kept(proposed, rule)
            turn = np.linalg.norm([*subspace_angles(a, b), *[np.pi / 2] * abs(len(a.T) - len(b.T))])
            gate = 0.09 / (turn**2 + 0.09) if options else turn >= 0.3
        matrix, surprise = (
            matrix + gate * (proposed - matrix),
            surprise + gate * (pushed - surprise),
        )
        gates.append(gate)
    state, _, writes = run(rule)
    assert 0.2 < np.mean(gates) < 0.9
    np.testing.assert_allclose(writes.gate, gates, atol=1e-4)
    np.testing.assert_allclose(state["weights"], matrix, atol=1e-4)

    # A zero memory, then one of rank 1 whose only value keeps changing.
    assert not any(np.any(x) for x in jax.tree.leaves(run(rule, 0 * KEYS, 0 * VALUES)[:2]))
    state, _, writes = run(rule, KEYS[[0] * T], VALUES)
    assert np.count_nonzero(state["spectrum"]) == 1
    np.testing.assert_allclose(writes.signal, [np.pi / 2] + [0] * (T - 1), atol=1e-5)


def test_an_mlps_jacobians_write_and_turn_match_their_formulas():
    first, second = rng.standard_normal((9, K)), rng.standard_normal((V, 9))
    key, value, probes = KEYS[0], VALUES[0], KEYS[1:8]

    def subspace(first, second):
        jacobians = [second * (1 - np.tanh(first @ p) ** 2) @ first for p in probes]
        return np.linalg.svd(np.vstack(jacobians)).Vh[:2].T

    hidden = np.tanh(first @ key)
    error = second @ hidden - value
    after = (
        first - 0.1 * np.outer(second.T @ error * (1 - hidden**2), key),
        second - 0.1 * np.outer(error, hidden),
    )
    memory = MLPMemory(Gated(Delta(0.1), rank=2, threshold=1e-3, spare=3), probes, jax.nn.tanh)
    state, write = jax.jit(lambda: memory.write(memory.start((first, second)), key, value))()
    np.testing.assert_allclose(state["weights"][0], after[0], atol=1e-5)
    np.testing.assert_allclose(state["weights"][1], after[1], atol=1e-5)
    turn = np.linalg.norm(subspace_angles(subspace(first, second), subspace(*after)))
    assert write.signal == pytest.approx(turn, abs=1e-4)


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: Gated(rank=0), "rank must be"),
        (lambda: Gated(rank=V + 1), "rank must be a whole number from 1 to 5"),
        (lambda: Gated(threshold=0), "threshold"),
        (lambda: Gated(sharpness=-1), "sharpness"),
        (lambda: Gated(Gated()), "another gate"),
        (lambda: Gated(Delta(step=-1)), "step"),
        (lambda: Delta(step=np.nan), "step"),
        (lambda: Titans(momentum=2), "momentum"),
        (lambda: Yaad(form="square"), "form"),
    ],
)
def test_bad_rules_are_refused(make, words):
    with pytest.raises(ValueError, match=words):
        MatrixMemory(make()).empty(K, V)


@pytest.mark.parametrize(("key", "value"), [(1, V), (K, 1)])
def test_a_pair_of_the_wrong_size_is_not_broadcast(key, value):
    memory = MatrixMemory(Delta())
    with pytest.raises(ValueError, match="size"):
        memory.write(memory.empty(K, V), np.ones(key), np.ones(value))
