"""The three suites: each one's task, curriculum and measurements."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from ml_collections import ConfigDict

from ssm_hybrid.access import from_model
from statelab.launch.studies import s5, text
from statelab.launch.studies.sequence import on_fixed_examples
from statelab.launch.study import Row, Trained, rows_of
from statelab.tasks.mqar import MQAR
from statelab.tasks.s5 import S5


class Suite(NamedTuple):
    """`stages` gives the share of the steps at which each task ends; the last is the task."""

    stages: Callable[[ConfigDict], Sequence[tuple[float, Any]]]
    measure: Callable[[Trained], Iterator[Row]]
    tied: bool  # with one embedding for inputs and answers, recall needs only to copy


def _tracking(config: ConfigDict) -> list[tuple[float, S5]]:
    task = S5(config.tracking.T, smoothing=0.1)
    short = dataclasses.replace(task, T=min(task.T, 8))
    return [(0.25, dataclasses.replace(short, scored=4.0)), (0.75, short), (1, task)]


def _tracked(trained: Trained) -> Iterator[Row]:
    config = trained.config
    return s5.by_length(on_fixed_examples(trained), config.tracking.lengths, config.eval.examples)


def _recall(config: ConfigDict) -> list[tuple[float, MQAR]]:
    """Without short and quiet streams first, most mixers stay on the plateau of 1/pairs."""
    asked = config.recall
    task = MQAR(asked.vocabulary, asked.T, tuple(asked.loads))
    short = MQAR(asked.vocabulary, 4 * min(*asked.loads, 4), (min(*asked.loads, 4),))
    return [(0.2, dataclasses.replace(short, noise=0.0)), (0.5, short), (1, task)]


def _recalled(trained: Trained) -> Iterator[Row]:
    asked, fixed = trained.config.recall, on_fixed_examples(trained)
    for pairs in sorted(asked.loads):
        # Loads that differ only in a number share one compilation.
        task = MQAR(asked.vocabulary, asked.T, (max(asked.loads),), most=float(pairs))
        yield from rows_of(fixed.evaluate(task, trained.config.eval.examples), pairs=pairs)
    yield from rows_of({"recall_bytes": from_model(trained.model).cache_bytes(asked.T)})


def _text(config: ConfigDict) -> list[tuple[float, Any]]:
    return [(1, text.task_of(config.text))]


def _predicted(trained: Trained) -> Iterator[Row]:
    return rows_of(text.held_out_bits(trained, trained.config.eval.examples))


SUITES = {
    "tracking": Suite(_tracking, _tracked, tied=False),
    "recall": Suite(_recall, _recalled, tied=True),
    "text": Suite(_text, _predicted, tied=False),
}
COSTS = "costs"  # in place of a suite's name, for the cell that trains nothing
