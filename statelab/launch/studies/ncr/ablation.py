"""Study `ncr-ablation`: which of the recipe's changes remove the plateau, and which add depth."""

import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pandas as pd
from ml_collections import ConfigDict

from statelab.launch.analysis.claims import Claim, Vacuous, Verdict, by_seed, median, met_if, select
from statelab.launch.analysis.plots import canvas, log_axis
from statelab.launch.analysis.results import Figure, Results
from statelab.launch.settings import flatten, unflatten
from statelab.launch.studies.ncr import NCRStudy
from statelab.launch.study import Cell, Row, Trained

# Each change, and the settings that make it.
CHANGES = {
    "input_gain": ["model.input_gain"],
    "row_queries": ["model.row_query_sd"],
    "flax_init": ["model.torch_init"],
    "silent_layers": ["model.silent_layers"],
    "readout_gain": ["model.readout_gain"],
    "soap": ["train.optimizer", "train.b2"],
    "high_rate": ["train.lr", "train.warmup"],
    "rate_decay": ["train.decay"],
    "weight_decay": ["train.weight_decay"],
    "exhaustive": ["train.exhaustive"],
    "first_hop": ["train.first_hop_share"],
}
PLATEAU_LOSS = 0.1  # a model at chance has a loss near 1


def _leaves(rows: pd.DataFrame, arm: str) -> bool:
    return math.isfinite(median(by_seed(rows, arm, "plateau_steps"), dead=math.inf))


def plateau(rows: pd.DataFrame) -> Verdict:
    if _leaves(rows, "none") or not _leaves(rows, "all"):
        raise Vacuous("the plateau must be there with no change, and gone with all of them")
    enough = [change for change in CHANGES if _leaves(rows, f"only_{change}")]
    needed = [change for change in CHANGES if not _leaves(rows, f"without_{change}")]
    detail = f"enough alone: {', '.join(enough) or 'none'}; needed: {', '.join(needed) or 'none'}"
    return met_if(enough, ("ONE CHANGE", "SEVERAL"), detail)


ARM_MEANINGS = {"all": "every change", "none": "the published recipe, at this budget"} | {
    f"{kind}_{change}": f"{words} {' and '.join(keys)}"
    for change, keys in CHANGES.items()
    for kind, words in [("without", "every change but"), ("only", "no change but")]
}


class AblationStudy(NCRStudy):
    name = "ncr-ablation"
    title = "NCR: the recipe, one change at a time"
    question = (
        "The published recipe sits at chance for tens of thousands of steps, and ours does not. "
        "This undoes each of our changes, and makes each alone, to find which of them matter."
    )
    arm_meanings = ARM_MEANINGS
    claims = (
        Claim(
            "Plateau",
            plateau,
            f"A recipe leaves the plateau if its median seed's loss falls under {PLATEAU_LOSS}",
            "Not registered",
            per=["K"],
            title="One change alone ends the wait at chance",
        ),
    )

    def config(self, preset: str) -> ConfigDict:
        """Every arm has this batch size and budget. `paper` has the changes of `cpu` too."""
        config = super().config("smoke" if preset == "smoke" else "cpu")
        if preset == "paper":
            published = super().config(preset).train
            config.train.update(batch=published.batch, steps=published.steps)
        if preset == "smoke":
            config.train.optimizer = "adam"  # SOAP would double the compilation of twelve arms
        config.eval.episodes = min(config.eval.episodes, 256)
        return config

    def derived(self, preset: str) -> dict[str, Callable[[ConfigDict], Any]]:
        return super().derived("smoke" if preset == "smoke" else "cpu")

    def cells(self, config: ConfigDict) -> list[Cell]:
        published = flatten(super().config("paper"))
        undone = {"all": [], "none": list(CHANGES)}
        for change in CHANGES:
            undone[f"without_{change}"] = [change]
            undone[f"only_{change}"] = [other for other in CHANGES if other != change]
        cells = []
        for arm, changes in undone.items():
            reverted = {key: published[key] for change in changes for key in CHANGES[change]}
            ncr, *_ = super().cells(unflatten(flatten(config) | reverted))
            cells.append(dataclasses.replace(ncr, arm=arm, seeds=range(3)))
        return cells

    def measure(self, trained: Trained) -> Iterator[Row]:
        yield from super().measure(trained)
        below = (step for step, loss in trained.losses() if loss < PLATEAU_LOSS)
        yield {"metric": "plateau_steps", "value": next(below, math.inf)}

    def figures(self, results: Results) -> Iterator[Figure]:
        arms = sorted(set(results.rows["arm"]))
        drawing, panels = canvas(2, width=10, height=1 + 0.22 * len(arms))
        labels = {"plateau_steps": "steps on the plateau", "validation_loss": "final loss"}
        for axes, (metric, label) in zip(panels, labels.items(), strict=True):
            rows = select(results.rows, metric=metric)
            axes.plot(
                rows["value"].replace(np.inf, np.nan),
                rows["arm"].map(arms.index),
                "o",
                ms=4,
                color="0.3",
                mfc="none",
            )
            axes.set_yticks(range(len(arms)), arms)
            axes.set(xlabel=label, ylim=(len(arms), -1))
        log_axis(panels[1].xaxis)
        caption = "A dot for each seed. On the left, one that never left the plateau has none."
        yield Figure("ablation", caption, drawing)


STUDY = AblationStudy()
