"""What a study is: a config turned into cells, measurements and claims."""

import abc
import dataclasses
import functools
import types
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import flax.linen as nn
import jax
import numpy as np
from etils import epath
from jax import Array
from ml_collections import ConfigDict

from ssm_hybrid.access import Access, from_model
from statelab.data.files import read_json
from statelab.launch.analysis.claims import Claim
from statelab.launch.errors import InputError
from statelab.launch.recipe import Recipe
from statelab.launch.settings import Settings, flatten, unflatten
from statelab.launch.training import precision
from statelab.launch.training.keys import derive_key
from statelab.launch.training.step import State, as_arrays, state_shapes
from statelab.launch.workdir import checkpoints, seals
from statelab.launch.workdir.store import SUMMARY
from statelab.tasks.base import Task

if TYPE_CHECKING:
    from statelab.launch.analysis.results import Figure, Results

Row = dict[str, Any]
"""One measurement: its `metric`, a numeric `value`, and any conditions, such as `h`."""


def rows_of(metrics: Mapping[str, Any], **conditions: Any) -> Iterator[Row]:
    return ({"metric": name, "value": value, **conditions} for name, value in metrics.items())


@dataclasses.dataclass(frozen=True)
class Cell:
    """One arm under one set of conditions. Without a recipe, nothing is trained."""

    arm: str
    model: nn.Module | None = None
    task: Task | None = None
    recipe: Recipe | None = None
    seeds: Sequence[int] = (0, 1, 2)
    conditions: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    # Stages before `task`: the share of the steps at which each ends, and its task.
    curriculum: Sequence[tuple[float, Task]] = ()
    snapshots: Sequence[int] = ()  # steps whose parameters are kept, for `Trained.at`
    optional: bool = False  # whether it runs only when its arm is asked for by name
    measured_on: Sequence[Task] = ()  # larger tasks that `measure` runs, which must fit in memory


@dataclasses.dataclass(frozen=True)
class Trained:
    """One seed of a cell, after training. Calling it applies the model."""

    cell: Cell
    config: ConfigDict
    seed: int
    variables: Any = dataclasses.field(repr=False)
    folder: epath.Path

    @functools.cached_property
    def model(self) -> nn.Module:
        """Its `apply` multiplies in full float32, on every backend."""
        if self.cell.model is None:
            raise TypeError(f"arm {self.cell.arm!r} has no model")
        return precision.exact(self.cell.model)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.model.apply(self.variables, *args, **kwargs)

    def at(self, step: int) -> "Trained":
        """The same seed as it was at one of the cell's `snapshots`."""
        if step not in self.cell.snapshots:
            raise InputError(f"step {step} is not among the snapshots {list(self.cell.snapshots)}")
        variables = checkpoints.restore_snapshot(self.folder, step, self.variables)
        return dataclasses.replace(self, variables=variables)

    def key(self, purpose: str, step: int = 0) -> Array:
        return derive_key(self.seed, purpose, step)

    def generator(self, purpose: str) -> np.random.Generator:
        return np.random.default_rng(jax.random.key_data(self.key(purpose)).tolist())

    def losses(self) -> list[tuple[int, float]]:
        """The training curve, as (step, loss)."""
        return read_json(self.folder / SUMMARY)["loss"]

    @functools.cached_property
    def fingerprint(self) -> str:
        return seals.fingerprint(self.variables)

    def sealed(self) -> Any:
        """The prediction that was sealed for these very parameters, or else a SealError."""
        return seals.unseal(self.folder / "seal.json", subject=self.fingerprint)


def restored(cell: Cell, folder: epath.Path) -> State:
    """A seed's state at the end of training."""
    assert cell.model and cell.recipe
    like = state_shapes(cell.model, *as_arrays((cell.task, cell.recipe)))
    return checkpoints.restore_step(folder, cell.recipe.steps, like)


def open_seed(cell: Cell, config: ConfigDict, seed: int, folder: epath.Path) -> Trained:
    variables = restored(cell, folder).variables if cell.recipe else None
    return Trained(cell, config, seed, variables, folder)


class Study(abc.ABC):
    name: str
    title: str = ""
    claims: Sequence[Claim] = ()
    compared: Sequence[str] = ()  # cells' conditions that `figures` gets together, not one by one
    # Values that the paper also ran, beside those of the `paper` preset.
    also_published: Mapping[str, Sequence[Any]] = types.MappingProxyType({})
    data_keys: Sequence[str] = ()  # settings that may name a file or folder, which a launch ships

    @abc.abstractmethod
    def config(self, preset: str) -> ConfigDict:
        """The settings of `smoke`, `cpu` or `paper`.

        Keys under `train` and `model` are hyperparameters: where a sweep varies them, the report
        picks the best on validation data. Other keys are conditions, and are judged apart.
        """

    def derived(self, preset: str) -> Mapping[str, Callable[[ConfigDict], Any]]:
        """Keys whose default follows other settings. They are worked out in order, unless given."""
        return {}

    @abc.abstractmethod
    def cells(self, config: ConfigDict) -> Sequence[Cell]:
        """What to train. Raise ValueError for a bad config, and touch no device."""

    def with_data(self, cells: Sequence[Cell], config: ConfigDict) -> Sequence[Cell]:
        """Check any outside data before a run. A report needs only `cells`, and so no data."""
        return cells

    def extras(self, config: ConfigDict) -> Sequence[str]:
        """The extras of statelab that a run needs, such as "tfds". A launch installs them."""
        return ()

    def predict(self, trained: Trained) -> Any:
        """A JSON prediction to seal before `measure` runs, or None."""
        return None

    @abc.abstractmethod
    def measure(self, trained: Trained) -> Iterable[Row]:
        """The result rows of one seed."""

    def figures(self, results: "Results") -> Iterable["Figure"]:
        return ()

    def access(self, cell: Cell) -> Access | None:
        """What the cell's model can consult at query time, for the report's table."""
        return from_model(cell.model) if hasattr(cell.model, "empty") else None


def preset_settings(study: Study, preset: str) -> Settings:
    """The study's own settings, and the one that the trainer adds to every study's."""
    own = flatten(study.config(preset))
    return own | {precision.SETTING: own.get(precision.SETTING, precision.EXACT)}


def config_for(study: Study, preset: str, settings: Settings) -> ConfigDict:
    """A study sees only keys that it knows, since it may pass a whole section to a constructor."""
    known = precision.SETTING in flatten(study.config(preset))
    return unflatten({k: v for k, v in settings.items() if known or k != precision.SETTING})
