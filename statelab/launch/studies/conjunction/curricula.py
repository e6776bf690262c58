"""Two orders in which to teach the conjunction. A stage ends at a share of the steps."""

import dataclasses

from statelab.tasks.conjunction import Conjunction

Stages = list[tuple[float, Conjunction]]


def tracking_first(task: Conjunction) -> Stages:
    """Tracking, then recall of two bindings, then of twelve in turns with the full task."""
    short, medium = _smaller(task, 12, 2), _smaller(task, 40, 12)
    tracking = dataclasses.replace(short, answer_weight=0.0, visited=0.0)
    # Taking turns keeps the arms that cannot learn the full load good at a small one.
    turns = [(round(0.87 + 0.02 * turn, 2), (task, medium)[turn % 2]) for turn in range(6)]
    return [
        (0.07, dataclasses.replace(tracking, scored=4.0)),
        (0.2, dataclasses.replace(tracking, scored=8.0)),
        (0.68, short),
        (0.84, medium),
        *turns,
    ]


def recall_first(task: Conjunction) -> Stages:
    """Slower, but fair: a pure state that first learns to track never learns to recall too."""
    short, medium = _smaller(task, 8, 4), _smaller(task, 40, 8)
    recall = dataclasses.replace(short, answer_weight=0.0)
    return [
        (0.13, dataclasses.replace(recall, scored=2.0)),
        (0.21, dataclasses.replace(recall, scored=4.0)),
        (0.46, short),
        *zip((0.53, 0.56, 0.61, 0.64, 0.995), (medium, task, medium, task, medium), strict=True),
    ]


def _smaller(task: Conjunction, T: int, N: int) -> Conjunction:
    T, N = min(T, task.T), min(N, max(task.loads))
    return dataclasses.replace(task, T=T, loads=(N,), least_T=0, visited=1.0)


CURRICULA = {"tracking": tracking_first, "recall": recall_first}
