"""Each token task against a solver that sees only the tokens."""

import collections
import itertools

import jax
import numpy as np
import pytest
from scipy.special import log_softmax

from statelab.tasks.bindings import Bindings
from statelab.tasks.conjunction import Conjunction
from statelab.tasks.long_stream import LongStream
from statelab.tasks.recall import Answers, Recall
from statelab.tasks.s5 import S5

pytestmark = pytest.mark.usefixtures("unoptimised")

PAD, SEP, QUERY = range(3)
GROUP = list(itertools.permutations(range(5)))
SWAPS = [p for p in GROUP if sum(i != at for at, i in enumerate(p)) == 2]


@jax.jit
def draw(task):
    return jax.vmap(task.sample)(jax.random.split(jax.random.key(0), 200))


def examples(task):
    return zip(*(field.tolist() for field in draw(task)), strict=True)


def products(permutations):
    composed = itertools.accumulate(permutations, lambda a, b: tuple(a[i] for i in b))
    return [GROUP.index(p) for p in composed]


@pytest.mark.parametrize(("stream", "alphabet"), [("swap", SWAPS), ("general", GROUP)])
def test_s5(stream, alphabet):
    seen = set()
    for tokens, labels in examples(S5(20, stream)):
        assert labels == products(GROUP[token] for token in tokens)
        seen |= {GROUP[token] for token in tokens}
    assert seen == set(alphabet)


def parse_bindings(tokens):
    """The bindings in order, the distractors, the keys asked for, and whether it is late."""
    pads, first_query = tokens.count(PAD), tokens.index(QUERY)
    assert pads <= 1 and tokens[:pads] == [PAD] * pads
    separator = tokens.index(SEP)
    parts = [tokens[pads:separator], tokens[separator + 1 : first_query]]
    late = max(parts[1], default=0) >= 75
    bound, loose = parts[::-1] if late else parts
    bindings, distractors = np.reshape(bound, (-1, 3)), np.reshape(loose, (-1, 2))
    for column, low, high in [(0, 3, 67), (1, 67, 75)]:
        assert set(bindings[:, column]) | set(distractors[:, column]) <= set(range(low, high))
    assert set(bindings[:, 2]) <= set(range(75, 331))
    asked = np.reshape(tokens[first_query:], (-1, 3))
    assert first_query == len(tokens) - asked.size and (asked[:, 0] == QUERY).all()
    return bindings.tolist(), distractors.tolist(), asked[:, 1:].tolist(), late


def test_bindings_with_every_variant_mixed():
    task, loads, kinds = (
        Bindings(64, (1, 4, 20), queries=3, high_overlap=0.5, late=0.5),
        set(),
        set(),
    )
    for tokens, answers in examples(task):
        bindings, distractors, asked, late = parse_bindings(tokens)
        table = {(cluster, id_): value for cluster, id_, value in bindings}
        assert len(tokens) == 64 + 6 and len(table) == len(bindings)
        assert len(distractors) == (64 - 3 * len(table) - 4) // 2
        assert answers == [table[tuple(key)] for key in asked]
        assert max(cluster for cluster, _ in table) < 3 + 48
        low = all(cluster >= 3 + 48 for cluster, _ in distractors)
        assert low or all(
            any(c == cluster and i != id_ for c, i in table) for cluster, id_ in distractors
        )
        loads.add(len(table))
        kinds |= {(low, late)} if distractors else set()
    assert loads == {1, 4, 20} and len(kinds) == 4

    for tokens, _ in examples(task.at_load(20).replace(block=4)):
        values = np.reshape([value for *_, value in parse_bindings(tokens)[0]], (5, 4))
        assert (values == values[:, :1]).all() and len(set(values[:, 0])) > 1


def test_collisions_leave_no_way_to_beat_the_floor():
    places, mixed = collections.Counter(), 0
    for tokens, answers in examples(Bindings(64, (2, 4), queries=8, collisions=3)):
        bindings, _, asked, _ = parse_bindings(tokens)
        mixed += bindings[0][:2] != bindings[1][:2]
        for key, answer in zip(asked, answers, strict=True):
            values = [value for *other, value in bindings if other == key]
            assert len(set(values)) == len(values) == 4
            places[values.index(answer)] += 1
    assert mixed > 100
    np.testing.assert_allclose([places[i] / 1600 for i in range(4)], 0.25, atol=0.04)


@pytest.mark.parametrize(
    ("task", "sizes"),
    [
        (Conjunction(9, (5,), visited=1.0), {(9, 5)}),
        (
            Conjunction(5, (2, 60), least_T=3, padded_to=130),
            set(itertools.product([3, 4, 5], [2, 60])),
        ),
    ],
)
def test_conjunction(task, sizes):
    seen, places = set(), set()
    for tokens, running, answer in examples(task):
        pads, separator = tokens.count(PAD), tokens.index(SEP)
        assert tokens[:pads] == [PAD] * pads and tokens[-1] == QUERY
        assert len(tokens) == task.padded_to or not pads
        table = dict(np.reshape(tokens[pads:separator], (-1, 2)).tolist())
        assert 2 * len(table) == separator - pads and min(table.values()) >= 133
        addresses = [3 + p for p in products(SWAPS[t - 123] for t in tokens[separator + 1 : -1])]
        assert running == [PAD] * (task.T - len(addresses)) + [table.get(a, a) for a in addresses]
        assert answer == table[addresses[-1]]
        seen.add((len(addresses), len(table)))
        places.add(list(table).index(addresses[-1]))
    assert seen == sizes and len(places) >= 5


def test_the_published_conjunction_loss():
    task = Conjunction(5, (2, 3), least_T=3, padded_to=16, next_token=True)
    batch = draw(task)
    logits = np.random.default_rng(0).normal(size=(200, 16, 389)).astype(np.float32)
    losses = []
    for cost, (tokens, running, answer) in zip(
        -log_softmax(logits, axis=2), examples(task), strict=True
    ):
        following = [cost[t, tokens[t + 1]] for t in range(15) if tokens[t] != PAD]
        so_far = [cost[10 + t, label] for t, label in enumerate(running) if label != PAD]
        losses.append(np.mean(following) + np.mean(so_far) + 4 * cost[-1, answer])
    assert task.loss(logits, batch) == pytest.approx(np.mean(losses), rel=1e-5)


@pytest.mark.parametrize("filler", ["buffer", "clauses", "text"])
def test_recall(filler):
    BUF, ASK, text = 384, 385, b"one fish two fish "
    task = Recall(6, 4, most_hops=4).filled(70, filler, np.frombuffer(text, np.uint8))
    hop_counts = set()
    for tokens, queries, answers, names in examples(task):
        clauses, rest = np.reshape(tokens[:42], (6, 7)), tokens[42:]
        assert (clauses[:, :3] == BUF).all() and len({tuple(c) for c in clauses[:, [4, 6]]}) == 1
        successor = dict(clauses[:, [3, 5]].tolist())
        orbit = list(itertools.accumulate(range(6), lambda at, _: successor[at], initial=names[0]))  # noqa: B023
        assert sorted(orbit[1:]) == sorted(names)
        for query, answer in zip(queries, answers, strict=True):
            hops = query.count(ASK)
            assert query == [BUF] * (4 - hops) + [query[4 - hops], clauses[0, 4]] + [ASK] * hops
            assert answer == orbit[(orbit.index(query[4 - hops]) + hops) % 6]
            hop_counts.add(hops)
        assert len(rest) == 28 and not set(rest) & set(names)
        if filler == "text":
            assert bytes(rest) in 3 * text
        else:
            assert rest[4::7] == [BUF if filler == "buffer" else clauses[0, 4]] * 4
    assert hop_counts == {1, 2, 3, 4}


def test_recall_is_scored_among_the_episodes_names_and_nan_is_wrong():
    task = Recall(6, 4)
    batch = draw(task)
    logits = jax.nn.one_hot(batch.answers, 386).at[..., 0].set(9)
    assert task.scores(Answers(logits, None, None), batch)["accuracy"] == 1
    assert task.scores(Answers(logits * np.nan, None, None), batch)["accuracy"] == 0


def test_distractors_are_one_bit_from_a_planted_key_and_never_equal_one():
    task = LongStream(1024)
    planted = task.plant(jax.random.key(0))
    keys = np.unique(planted.keys)
    assert (
        len(set(zip(planted.keys.tolist(), planted.addresses.tolist(), strict=True))) == 1024 * 120
    )
    _, distractors = task.noise(jax.random.key(1), planted, 500)
    assert (np.bitwise_count(np.array(distractors.keys)[:, None] ^ keys).min(axis=1) == 1).all()


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: S5(stream="swaps"), "swap, general"),
        (lambda: Bindings(512, (128,), collisions=1), "from 1 to 84"),
        (lambda: Conjunction(loads=(121,)), "between 1 and 120"),
        (lambda: Recall(length=100), "cannot hold"),
    ],
)
def test_impossible_tasks_are_refused(make, words):
    with pytest.raises(ValueError, match=words):
        make()
