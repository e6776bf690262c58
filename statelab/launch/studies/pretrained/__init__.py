"""Study `pretrained` (Experiment A): retrieval by each model, and alignment between them."""

import importlib.util
from collections.abc import Iterable, Sequence

from ml_collections import ConfigDict

from statelab.data.corpus import documents
from statelab.launch.analysis.results import Figure, Results
from statelab.launch.errors import InputError
from statelab.launch.settings import Setting
from statelab.launch.studies.pretrained import claims, figures
from statelab.launch.study import Cell, Row, Study, Trained
from statelab.tasks.facts import NAMES, fits

PAIRS = "alignment"  # the arm that compares the models; each of the others is a model
PYTHIA = [f"EleutherAI/pythia-{size}" for size in ("70m", "160m", "410m", "1b", "1.4b", "2.8b")]
MAMBA = [f"state-spaces/mamba-{size}-hf" for size in ("130m", "370m", "790m", "1.4b", "2.8b")]
RWKV = [f"RWKV/rwkv-4-{size}-pile" for size in ("169m", "430m", "1b5", "3b")]
DTYPES = ("float32", "bfloat16", "float16")


TWO = "two or more models", lambda c: len(_model_names(c)) > 1
ARM_MEANINGS = {
    "alignment": "the comparison of each pair of models",
}
SETTINGS = {
    "models": Setting("Hub names or folders, with commas"),
    "corpus": Setting("A file or folder of text; by default, Python's standard library"),
    "dtype": Setting("float32, bfloat16 or float16"),
    "retrieval.loads": Setting("Numbers of facts, N", 1, len(NAMES)),
    "retrieval.depths": Setting("Shares of the filler that come before the facts", 0.0, 1.0),
    "retrieval.lengths": Setting("Tokens in a prompt", 1, 10**6),
    "retrieval.instances": Setting("Prompts for each of those", 1, 10**6),
    "alignment.snippets": Setting(
        "Pieces of text on which models are compared", 2, 8192, needs=TWO
    ),
    "alignment.tokens": Setting("Tokens in each", 1, 10**6, needs=TWO),
    "alignment.layers": Setting("The most layers of a model that are compared", 2, 1000, needs=TWO),
    "alignment.k": Setting(
        "Nearest neighbours that count", 1, lambda c: c.alignment.snippets - 1, needs=TWO
    ),
}


class PretrainedStudy(Study):
    name = "pretrained"
    title = "Retrieval and alignment in pretrained models"
    question = (
        "Each pretrained language model is asked for one of N facts planted in a long text. Each "
        "pair of models is also compared by how many nearest neighbours their features share."
    )
    arm_meanings = ARM_MEANINGS
    settings_help = SETTINGS
    claims = claims.CLAIMS
    data_keys = ("models", "corpus")

    def config(self, preset: str) -> ConfigDict:
        config = ConfigDict(
            {
                "models": ",".join(PYTHIA + MAMBA + RWKV),
                "corpus": "",
                "dtype": "bfloat16",
                "retrieval": {
                    "loads": (4, 8, 16, 32, 64),
                    "depths": (0.1, 0.5, 0.9),
                    "lengths": (896, 1900),
                    "instances": 200,
                },
                "alignment": {"snippets": 1024, "tokens": 128, "layers": 16, "k": 10},
            }
        )
        if preset != "paper":
            config.update(models=",".join(PYTHIA[:2]), dtype="float32")
            config.retrieval.update(loads=(4, 16, 32), lengths=(896,), instances=24)
            config.alignment.snippets = 256
        if preset == "smoke":
            config.retrieval.update(loads=(2,), depths=(0.1, 0.9), lengths=(64,), instances=2)
            config.alignment.update(snippets=16, tokens=8, k=3)
        return config

    def cells(self, config: ConfigDict) -> list[Cell]:
        _check(config)
        names = _model_names(config)
        return [Cell(arm, seeds=[0]) for arm in [*names, *[PAIRS] * (len(names) > 1)]]

    def with_data(self, cells: Sequence[Cell], config: ConfigDict) -> Sequence[Cell]:
        if config.corpus:
            documents(config.corpus)
        if _has_extra():  # the machine that launches a run need not have it
            from statelab.launch.studies.pretrained import models

            for name in _model_names(config):
                models.read_config(name)
        return cells

    def extras(self, config: ConfigDict) -> list[str]:
        return ["pretrained"]

    def measure(self, trained: Trained) -> Iterable[Row]:
        if not _has_extra():
            raise InputError('this study needs its extra: pip install ".[pretrained]" in a clone')
        from statelab.launch.studies.pretrained import instruments

        names = _model_names(trained.config)
        if trained.cell.arm == PAIRS:
            return instruments.alignment(names, trained.config)
        return instruments.retrieval(trained.cell.arm, trained.config, trained.seed)

    def figures(self, results: Results) -> Iterable[Figure]:
        return figures.draw(results.rows)


def _has_extra() -> bool:
    return all(map(importlib.util.find_spec, ("torch", "transformers")))


def _model_names(config: ConfigDict) -> list[str]:
    return list(dict.fromkeys(filter(None, map(str.strip, config.models.split(",")))))


def _check(config: ConfigDict) -> None:
    retrieval = config.retrieval
    if not _model_names(config):
        raise ValueError("models must name at least one, as in models=EleutherAI/pythia-70m")
    if config.dtype not in DTYPES:
        raise ValueError(f"dtype must be one of {', '.join(DTYPES)}, not {config.dtype!r}")
    if not fits(min(retrieval.loads), max(retrieval.lengths)):
        raise ValueError("no load fits any length: 13 × load may be 85% of the length at most")


STUDY = PretrainedStudy()
