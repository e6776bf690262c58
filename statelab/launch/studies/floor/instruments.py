"""What is measured of each seed: recall at each load, and a hybrid's alignment."""

import dataclasses
from collections.abc import Iterator
from typing import cast

import jax
import numpy as np
from jax import Array

from ssm_hybrid.alignment import linear_cka, mutual_knn
from ssm_hybrid.model import Backbone
from ssm_hybrid.stream import state_bytes
from statelab.launch.study import Row, Trained, rows_of
from statelab.launch.training.evaluation import joined
from statelab.tasks.base import Model
from statelab.tasks.bindings import Bindings, Stream

ALIGNED_SEQUENCES, ALIGNED_POSITIONS, ALIGNED_LOAD = 64, 1024, 32


def recall(trained: Trained) -> Iterator[Row]:
    """With mixed training, `error` is for early bindings and high overlap."""
    trained_on, sequences = cast(Bindings, trained.cell.task), trained.config.eval.sequences
    task = dataclasses.replace(
        trained_on,
        queries=1,
        next_token=False,
        late=float(trained_on.late == 1),
        high_overlap=float(trained_on.high_overlap > 0),
    )
    contrasts = {}
    if trained_on.late != task.late:
        contrasts["error_late"] = dataclasses.replace(task, late=1.0)
    if trained_on.high_overlap != task.high_overlap:
        contrasts["error_low_overlap"] = dataclasses.replace(task, high_overlap=0.0)

    for N in task.loads:
        scores = trained.evaluate(task.at_load(N), sequences)
        for metric, contrast in contrasts.items():
            scores[metric] = trained.evaluate(contrast.at_load(N), sequences)["error"]
        yield from rows_of(scores, N=N)
    layers = jax.eval_shape(lambda: cast(Backbone, trained.model).empty(1, task.length))
    matrices = (state["matrix"].size for state in layers if "matrix" in state)
    yield {"metric": "state_scalars", "value": sum(matrices)}
    yield {"metric": "state_bytes", "value": sum(state_bytes(layers).values())}


def alignment(trained: Trained) -> Iterator[Row]:
    """Between the outputs of the two blocks, at the same positions for each checkpoint."""
    like = cast(Bindings, trained.cell.task)
    load = min(ALIGNED_LOAD, max(like.loads))
    task = Bindings(like.length, (load,), collisions=like.collisions, block=like.block)
    count = ALIGNED_SEQUENCES * task.length
    rows = np.random.default_rng(trained.seed).permutation(count)[:ALIGNED_POSITIONS]
    first, early = trained.cell.snapshots
    checkpoints = {"initial": trained.at(first), "early": trained.at(early), "final": trained}
    for name, checkpoint in checkpoints.items():
        blocks = joined(checkpoint.observe(_blocks, task, ALIGNED_SEQUENCES))
        x, y = (block.reshape(count, -1)[rows] for block in blocks)
        for metric in (mutual_knn, linear_cka):
            yield {"metric": metric.__name__, "value": metric(x, y), "checkpoint": name}


def _blocks(model: Model, task: Bindings, batch: Stream) -> tuple[Array, ...]:
    return model(batch.tokens, mutable="intermediates")[1]["intermediates"]["block"]
