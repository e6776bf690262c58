"""A user's study with a neighbouring module and data files, for tests to copy and edit."""

from pathlib import Path

import jax
import nets
import optax
from flax import struct
from ml_collections import ConfigDict

import statelab

HERE = Path(__file__).parent


@struct.dataclass
class Parity:
    density: float = 0.5

    def sample(self, key):
        x = jax.random.bernoulli(key, self.density, (int((HERE / "bits.txt").read_text()),))
        return 2.0 * x[:2] - 1, x.sum() % 2

    def predict(self, model, batch):
        return model(batch[0])[:, 0]

    def loss(self, logits, batch):
        return optax.sigmoid_binary_cross_entropy(logits, batch[1]).mean()

    def scores(self, logits, batch):
        return {"accuracy": ((logits > 0) == batch[1]).mean()}


class ParityStudy(statelab.Study):
    name = "parity"
    claims = ()

    def config(self, preset):
        return ConfigDict({"train": {"steps": 40, "lr": 0.05}, "eval": {"examples": 64}})

    def cells(self, config):
        models = {"mlp": nets.MLP(), "twin": nets.MLP()}
        recipe = statelab.Recipe(**config.train)
        return [statelab.Cell(arm, m, Parity(), recipe, seeds=[0]) for arm, m in models.items()]

    def measure(self, trained):
        task = trained.cell.task
        keys = jax.random.split(trained.key("evaluate"), trained.config.eval.examples)
        batch = jax.vmap(task.sample)(keys)
        logits = task.predict(trained, batch)
        yield {"metric": "accuracy", "value": task.scores(logits, batch)["accuracy"]}
        yield {"metric": "confidence", "value": trained.model.confidence(logits)}
        yield {"metric": "bonus", "value": float((HERE / "bonus.txt").read_text())}


STUDY = ParityStudy()
