"""What is measured of each seed: the grid of cells, and the hybrid's lesions and probes."""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import cast

import numpy as np
from jax import Array

from ssm_hybrid.mixers import Attention
from ssm_hybrid.model import Backbone
from ssm_hybrid.probes import linear_probe
from statelab.launch.study import Row, Trained, rows_of
from statelab.launch.training.evaluation import joined
from statelab.tasks.base import Model
from statelab.tasks.conjunction import FIRST_ADDRESS, FIRST_VALUE, Conjunction, Example
from statelab.tasks.permutations import ORDER
from statelab.tasks.tokens import VALUES


def grid(trained: Trained) -> Iterator[Row]:
    asked = trained.config.eval
    for T, N in itertools.product(sorted(set(asked.lengths)), sorted(set(asked.loads))):
        scores = trained.evaluate(_at(trained, T, N), asked.sequences)
        yield from rows_of(scores, T=T, N=N)


def far(trained: Trained) -> Iterator[Row]:
    for T, N in dict.fromkeys(trained.config.eval.far):
        scores = trained.evaluate(_at(trained, T, N), trained.config.eval.sequences)
        yield {"metric": "far_accuracy", "value": scores["accuracy"], "T": T, "N": N}


def lesions(trained: Trained) -> Iterator[Row]:
    """With no retraining, a channel's mixers add nothing; the residual stream and MLPs stay."""
    asked, cells = trained.config.eval, dict.fromkeys(trained.config.eval.lesioned)
    for (T, N), (channel, layers) in itertools.product(cells, _channels(trained).items()):
        scores = trained.evaluate(_at(trained, T, N), asked.sequences, silenced=layers)
        yield {"metric": f"accuracy_without_{channel}", "value": scores["accuracy"], "T": T, "N": N}


def probes(trained: Trained) -> Iterator[Row]:
    """Can a channel's last mixer tell the address where nothing is bound, or the final value?"""
    asked, last = trained.config.eval, [layers[-1] for layers in _channels(trained).values()]
    task = _at(trained, trained.config.task.T, max(trained.config.task.loads))
    features, running = joined(
        trained.observe(_mixed, task, asked.probe_sequences, layers=tuple(last))
    )
    running = running.reshape(-1, task.T)
    unbound = running < FIRST_VALUE
    for channel, mixed in zip(_channels(trained), features, strict=True):
        mixed = mixed.reshape(len(running), task.T + 1, -1)
        targets = {
            "referent": (mixed[:, :-1][unbound], running[unbound] - FIRST_ADDRESS, ORDER),
            "value": (mixed[:, -1], running[:, -1] - FIRST_VALUE, VALUES),
        }
        for target, (x, labels, classes) in targets.items():
            value = linear_probe(trained.key("probe"), x, labels, classes) if len(x) > 1 else np.nan
            yield {"metric": f"probe_{target}", "value": value, "channel": channel}


def _at(trained: Trained, T: int, N: int) -> Conjunction:
    task = cast(Conjunction, trained.cell.task)
    return dataclasses.replace(task, T=T, loads=(N,), least_T=0, next_token=False)


def _channels(trained: Trained) -> dict[str, tuple[int, ...]]:
    indexed = [isinstance(mixer, Attention) for mixer in cast(Backbone, trained.model).mixers]
    return {
        channel: tuple(layer for layer, found in enumerate(indexed) if found == wanted)
        for channel, wanted in [("state", False), ("attention", True)]
    }


def _mixed(
    model: Model, task: Conjunction, batch: Example, layers: tuple[int, ...]
) -> tuple[list[Array], Array]:
    _, seen = model(batch.tokens, keep=task.T + 1, mutable="intermediates")
    return [
        seen["intermediates"]["mixed"][layer][:, -task.T - 1 :] for layer in layers
    ], batch.running
