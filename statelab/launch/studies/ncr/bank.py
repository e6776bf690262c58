"""Study `ncr-bank`: one encoder writes an operator for each of three relations."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from ml_collections import ConfigDict

from ncr.bank import Bank
from ssm_hybrid.access import Access, Layer, Size
from statelab.launch.analysis.claims import Claim, Incomplete, Vacuous, Verdict, by_seed
from statelab.launch.analysis.results import Figure, Results
from statelab.launch.settings import Setting
from statelab.launch.studies.ncr import NCRStudy, figures
from statelab.launch.studies.ncr.claims import RECOVERED, SOURCE
from statelab.launch.studies.ncr.depths import HOLDS, Grid
from statelab.launch.studies.ncr.instruments import over_episodes
from statelab.launch.study import Cell, Row, Study, Trained
from statelab.launch.training.evaluation import Bound, mean_of
from statelab.tasks.bank import CycleBank, follow

SEEDS = 9
SEEDS_OF = {"ncr": SEEDS, "fwm": 3}


def _at_star(rows: pd.DataFrame, metric: str) -> pd.Series:
    return by_seed(rows, "ncr", metric, h=Grid(int(rows["K"].iloc[0])).star)


def _holds(rows: pd.DataFrame, metric: str) -> Verdict:
    found = _at_star(rows, metric)
    held = (found >= HOLDS).sum()
    detail = f"{held} of {len(found)} seeds hold; least {found.min(skipna=False):.3f}"
    if len(found) < SEEDS:
        raise Incomplete(f"{len(found)} of {SEEDS} seeds, so far {detail}")
    return Verdict("PASS" if held == len(found) else "FAIL", detail)


def wrong_relation(rows: pd.DataFrame) -> Verdict:
    """Two random cycles agree on a novel depth's answer one time in K − 1."""
    if not (_at_star(rows, RECOVERED) >= HOLDS).any():
        raise Vacuous("no seed holds with the right relation")
    most, chance = _at_star(rows, "wrong_relation").max(), 1 / (rows["K"].iloc[0] - 1)
    detail = f"at most {most:.3f}, where two cycles agree on {chance:.3f}"
    return Verdict("PASS" if most <= chance + 0.05 else "FAIL", detail)


ARM_MEANINGS = NCRStudy.arm_meanings
SETTINGS = dict(NCRStudy.settings_help) | {
    "task.relations": Setting("Cycles over the same entities", 2, 64),
}


class BankStudy(Study):
    name = "ncr-bank"
    title = "NCR: a matrix for each of several relations"
    question = (
        "The same entities are linked in several cycles, one for each relation. A model writes a "
        "matrix for each, and is asked where h links of one relation lead, or h of one and then h"
        " of the next."
    )
    arm_meanings = ARM_MEANINGS
    settings_help = SETTINGS
    claims = (
        Claim(
            "Bank",
            functools.partial(_holds, metric=RECOVERED),
            "Every ncr seed recovers 0.9 or more at h* on its worst relation",
            SOURCE,
            per=["K"],
            published={(8,): "2 of 9"},
            title="Each seed holds on its worst relation",
        ),
        Claim(
            "Chains",
            functools.partial(_holds, metric="chain"),
            "The same for h* hops of one relation and then h* of the next",
            "Not registered",
            per=["K"],
            title="Each seed holds through two relations in turn",
        ),
        Claim(
            "Wrong relation",
            wrong_relation,
            "Another relation's operator scores within 0.05 of the cycles' agreement by chance",
            "Not registered",
            per=["K"],
            title="Another relation's matrix does not give the answer",
        ),
    )
    single = NCRStudy()

    def config(self, preset: str) -> ConfigDict:
        config = self.single.config(preset)
        config.task.relations = 3
        if preset == "cpu":
            config.model.heads = 2  # a head must match a relation's tag as well as a row
            config.model.mirrored_heads = True
            config.train.update(batch=16, steps=2000, lr=2e-2, warmup=500)
        return config

    def derived(self, preset: str) -> dict[str, Callable[[ConfigDict], Any]]:
        return {"task.d": self.single.derived(preset)["task.d"]}

    def cells(self, config: ConfigDict) -> list[Cell]:
        bank = functools.partial(CycleBank, relations=config.task.relations)
        return [
            dataclasses.replace(
                cell,
                model=Bank(cell.model, config.task.relations),  # type: ignore[arg-type]
                task=bank(cell.task),  # type: ignore[arg-type]
                curriculum=[(end, bank(task)) for end, task in cell.curriculum],  # type: ignore[arg-type]
                seeds=range(SEEDS_OF[cell.arm]),
            )
            for cell in self.single.cells(config)
            if cell.arm in SEEDS_OF
        ]

    def measure(self, trained: Trained) -> Iterator[Row]:
        """Each score is that of the worst relation; the control's is that of the best."""
        task = cast(CycleBank, trained.cell.task)
        grid = Grid(task.cycle.K)
        depths = tuple(
            sorted({1, 2, 3, *grid.ladder, grid.star, *trained.config.eval.extra_depths})
        )
        cycle = dataclasses.replace(task.cycle, depths=depths, exhaustive=False)
        deep, count = dataclasses.replace(task, cycle=cycle), trained.config.eval.episodes
        scores = mean_of(over_episodes(trained, _read, deep, count))
        for metric, values in scores.items():
            worst = np.max if metric == "wrong_relation" else np.min
            for h, value in zip(depths, worst(values, axis=0), strict=True):
                yield {"metric": metric, "value": value, "h": h, "residue": grid.residue(h)}

    def figures(self, results: Results) -> Iterator[Figure]:
        yield figures.recovery(results.rows)

    def access(self, cell: Cell) -> Access:
        bank = cast(Bank, cell.model)
        pair, tag = np.zeros((1, 1, bank.arm.d), np.float32), np.zeros((1, 1), int)
        write = functools.partial(bank.init_with_output, method="write")
        held, _ = jax.eval_shape(write, jax.eval_shape(jax.random.key, 0), pair, pair, tag)
        return Access("Bank", [Layer({"operator": Size(held.size, held.dtype.itemsize)})])


def _read(model: Bound, task: CycleBank, batch: Any) -> dict:
    cycles, depths = batch.cycles, task.cycle.depths
    operators = model(batch.keys, batch.values, batch.tags, method="write")
    next_operators, next_cycles = jax.tree.map(lambda x: jnp.roll(x, -1, 1), (operators, cycles))
    read = functools.partial(model, method="read")
    reads: Any = read(operators, cycles.queries, depths)

    onward = [read(next_operators, reads[:, :, i], (h,)) for i, h in enumerate(depths)]
    ends = [follow(next_cycles, cycles.targets[:, :, i], h) for i, h in enumerate(depths)]
    chained = batch._replace(cycles=cycles._replace(targets=jnp.stack(ends, axis=2)))
    controls = {
        "wrong_relation": task.scores(read(next_operators, cycles.queries, depths), batch),
        "chain": task.scores(jnp.concatenate(onward, axis=2), chained),
    }
    return task.scores(reads, batch) | {name: of[RECOVERED] for name, of in controls.items()}


STUDY = BankStudy()
