"""What a run shows as it trains, and what it says of a seed that fails."""

import itertools
import time

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from click.testing import CliRunner
from flax import struct
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import statelab
from statelab import cli
from statelab.launch.errors import Preempted
from statelab.launch.training import loop, watching
from statelab.launch.training.compilation import CompiledCell
from statelab.launch.training.keys import derive_key
from tests.launch.helpers import interrupt_after, run_toy
from tests.launch.test_any_model import OneCell
from tests.launch.toy_study import MLP, Regression

pytestmark = pytest.mark.usefixtures("unoptimised")


def test_readings_have_true_values_and_times_across_a_resume(tmp_path, monkeypatch, capsys):
    advance, calls = CompiledCell.advance, {}

    def slowly(cell, states, task, first, stop):
        states, _ = advance(cell, states, task, first, stop)
        began = time.time()
        time.sleep(0.1)
        calls[stop] = began, time.time()
        return states, 0.1

    monkeypatch.setattr(CompiledCell, "advance", slowly)
    monkeypatch.setattr(loop, "PUBLISH_SECONDS", 0)
    monkeypatch.setattr(watching, "TRAINED_PER_WATCHED", 0)
    with monkeypatch.context() as patch, pytest.raises(Preempted):
        interrupt_after(patch, 15)
        run_toy(tmp_path, seeds=[0])
    run_toy(tmp_path, seeds=[0])

    (file,) = tmp_path.glob("cells/*/seed-0/events.out.tfevents.*")
    events = EventAccumulator(str(file)).Reload()
    losses = events.Scalars("loss")
    assert [e.step for e in losses] == list(range(1, 61))
    assert all(a.wall_time < b.wall_time for a, b in itertools.pairwise(losses))
    for (stop, (_, ended)), (_, (next_began, _)) in itertools.pairwise(calls.items()):
        assert ended <= losses[stop - 1].wall_time <= next_began
    for event in events.Scalars("rate"):
        assert event.value == pytest.approx(0.02 * min(event.step / 5, 1, (61 - event.step) / 30))

    trained = statelab.load(tmp_path, "narrow")
    task, model = trained.cell.task, trained.cell.model
    x, y = jax.vmap(task.sample)(jax.random.split(derive_key(0, "validate"), 1024)[:64])
    validation = events.Scalars("validation_loss")
    assert len(validation) > 3
    assert validation[-1].value == pytest.approx(float(np.mean((trained(x) - y) ** 2)), rel=1e-4)
    x, y = jax.vmap(task.replace(slope=0.5).sample)(jax.random.split(derive_key(0, "train"), 24))
    start = model.init(derive_key(0, "init"), x)
    norm = optax.tree.norm(jax.grad(lambda v: jnp.mean((model.apply(v, x) - y) ** 2))(start))
    assert events.Scalars("gradient_norm")[0].value == pytest.approx(float(norm), rel=1e-4)
    assert events.Scalars("examples_per_second")[0].value <= 24 / 0.1

    (seed,) = statelab.status(tmp_path)
    assert seed.validation_loss == pytest.approx(validation[-1].value)
    line = capsys.readouterr().err
    table = CliRunner().invoke(cli.statelab, ["status", str(tmp_path)]).output.lower()
    for word in "validation", "rate", "gradient", "examples/s":
        assert word in line and word in table


class Root(nn.Module):
    """Its parameter falls by 0.1 a step from `start`."""

    start: float

    @nn.compact
    def __call__(self, x):
        return x * jnp.sqrt(self.param("square", lambda _: self.start))


class Rooted(nn.Module):
    start: float

    @nn.compact
    def __call__(self, x):
        return nn.Dense(1, name="after")(Root(self.start, name="root")(nn.Dense(2)(x)))[..., 0]


@struct.dataclass
class Holed(Regression):
    def sample(self, key):
        x, y = super().sample(key)
        return x, jnp.nan * y


FALLING = optax.stateless(lambda grads, _: jax.tree.map(lambda g: jnp.full_like(g, -0.1), grads))


@pytest.mark.parametrize(
    ("model", "task", "cause"),
    [
        (Rooted(0.65), None, "at step 8, the output of root was not finite"),
        (Rooted(0.0), None, "at step 1, the gradient of root/square was not finite"),
        (MLP(2), Holed(2), "at step 1, the examples' array 1 was not finite"),
    ],
)
def test_a_failing_seed_is_stopped_and_explained(tmp_path, monkeypatch, capsys, model, task, cause):
    advance, stops = CompiledCell.advance, []
    monkeypatch.setattr(CompiledCell, "advance", lambda *a: stops.append(a[-1]) or advance(*a))
    recipe = statelab.Recipe(FALLING, 8, 10**6)
    report = statelab.run(OneCell(model, task, recipe), workdir=tmp_path, seeds=[0])
    assert max(stops) < 100
    assert report.diverged == [f"seed 0 of arm: {cause}"]
    assert [(s.state, s.failure) for s in statelab.status(tmp_path)] == [("diverged", cause)]
    assert cause in " ".join(capsys.readouterr().err.split())
