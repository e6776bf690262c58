"""Study `ncr-bank`: one encoder writes an operator for each of three relations."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax import Array
from ml_collections import ConfigDict

from ncr.bank import Bank
from ssm_hybrid.access import Access, Layer, Size
from statelab.launch.analysis.claims import Claim, Incomplete, Vacuous, Verdict, by_seed
from statelab.launch.analysis.results import Figure, Results
from statelab.launch.studies.ncr import NCRStudy, figures
from statelab.launch.studies.ncr.claims import RECOVERED, SOURCE
from statelab.launch.studies.ncr.depths import HOLDS, Grid
from statelab.launch.studies.ncr.instruments import over_episodes
from statelab.launch.study import Cell, Row, Study, Trained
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


class BankStudy(Study):
    name = "ncr-bank"
    title = "NCR: a bank of operators"
    claims = (
        Claim(
            "Bank",
            functools.partial(_holds, metric=RECOVERED),
            "Every ncr seed recovers 0.9 or more at h* on its worst relation",
            SOURCE,
            per=["K"],
            published={(8,): "2 of 9"},
        ),
        Claim(
            "Chains",
            functools.partial(_holds, metric="chain"),
            "The same for h* hops of one relation and then h* of the next",
            "Not registered",
            per=["K"],
        ),
        Claim(
            "Wrong relation",
            wrong_relation,
            "Another relation's operator scores within 0.05 of the cycles' agreement by chance",
            "Not registered",
            per=["K"],
        ),
    )
    single = NCRStudy()

    def config(self, preset: str) -> ConfigDict:
        config = self.single.config(preset)
        config.task.relations = 3
        if preset == "cpu":
            config.model.heads = 2  # a head must match a relation's tag as well as a row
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
        read = functools.partial(_read, trained.model, dataclasses.replace(task, cycle=cycle))
        scores = over_episodes(trained, functools.partial(read, trained.variables))[0]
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


@functools.partial(jax.jit, static_argnums=0)
def _read(bank: Bank, task: CycleBank, variables: Any, keys: Array) -> tuple[dict, dict]:
    batch = jax.vmap(task.sample)(keys)
    cycles, depths = batch.cycles, task.cycle.depths
    operators = bank.apply(variables, batch.keys, batch.values, batch.tags, method="write")
    next_operators, next_cycles = jax.tree.map(lambda x: jnp.roll(x, -1, 1), (operators, cycles))
    read = functools.partial(bank.apply, variables, method="read")
    reads: Any = read(operators, cycles.queries, depths)

    onward = [read(next_operators, reads[:, :, i], (h,)) for i, h in enumerate(depths)]
    ends = [follow(next_cycles, cycles.targets[:, :, i], h) for i, h in enumerate(depths)]
    chained = batch._replace(cycles=cycles._replace(targets=jnp.stack(ends, axis=2)))
    controls = {
        "wrong_relation": task.scores(read(next_operators, cycles.queries, depths), batch),  # type: ignore[arg-type]
        "chain": task.scores(jnp.concatenate(onward, axis=2), chained),  # type: ignore[arg-type]
    }
    return task.scores(reads, batch) | {name: of[RECOVERED] for name, of in controls.items()}, {}


STUDY = BankStudy()
