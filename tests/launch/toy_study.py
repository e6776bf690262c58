"""A study from outside the package, small enough to train in a second."""

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import struct
from ml_collections import ConfigDict

import statelab
from statelab.launch.analysis.claims import by_seed, median


@struct.dataclass
class Regression:
    n: int = struct.field(pytree_node=False)
    slope: float = 1.0

    def sample(self, key):
        x = jax.random.normal(key, (self.n,))
        return x, jnp.sin(self.slope * x.sum())

    def predict(self, model, batch):
        return model(batch[0])

    def loss(self, prediction, batch):
        return jnp.mean((prediction - batch[1]) ** 2)

    def scores(self, prediction, batch):
        return {"error": self.loss(prediction, batch)}

    chance = property(lambda self: {"error": 0.5})


class MLP(nn.Module):
    width: int
    fragile: bool = False  # about half of the seeds then compute NaN

    @nn.compact
    def __call__(self, x):
        y = nn.Dense(1)(nn.tanh(nn.Dense(self.width)(x)))[..., 0]
        if self.fragile:
            y += 0 * jnp.sqrt(self.param("luck", nn.initializers.normal(1.0), ()))
        return y


def learns(rows):
    error = median(by_seed(rows, rows["arm"].iloc[0], "error"), dead=float("inf"))
    return statelab.Verdict("PASS" if error < 0.2 else "FAIL", f"median error {error:.4f}")


class Toy(statelab.Study):
    name = "toy"
    claims = (statelab.Claim("Learns", learns, per=["n"]),)

    def config(self, preset):
        return ConfigDict(
            {
                "task": {"n": 2, "slope": 1.0},
                "model": {"width": 8, "fragile": False},
                "train": {"steps": 60, "lr": 0.02, "batch": 24},
                "name": "narrow",
            }
        )

    def cells(self, config):
        task = Regression(**config.task)
        return [
            statelab.Cell(
                arm,
                MLP(config.model.width * factor, config.model.fragile),
                task,
                statelab.Recipe(**config.train, warmup=5, decay=0.5),
                conditions={"n": task.n},
                curriculum=[(0.25, task.replace(slope=task.slope / 2))],
            )
            for arm, factor in [(config.name, 1), ("wide", 2)]
        ]

    def predict(self, trained):
        return {"error below": 0.2}

    def measure(self, trained):
        task = trained.cell.task
        batch = jax.vmap(task.sample)(jax.random.split(trained.key("evaluate"), 256))
        for metric, value in task.scores(task.predict(trained, batch), batch).items():
            yield {"metric": metric, "value": value}


STUDY = Toy()
