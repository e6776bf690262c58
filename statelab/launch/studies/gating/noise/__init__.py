"""Study `gating-noise` (E2): recall under distractors, for every write rule."""

from collections.abc import Iterator

import jax
import numpy as np
from ml_collections import ConfigDict

from ssm_hybrid.memory import Gated, spectral_gap
from statelab.launch.analysis.results import Figure, Results
from statelab.launch.settings import Setting
from statelab.launch.studies.gating import IMMUNE_BELOW
from statelab.launch.studies.gating.noise import claims, figures
from statelab.launch.studies.gating.noise.arms import ARMS, SHUFFLED, draw, run, tune
from statelab.launch.studies.gating.noise.stream import KINDS, Stream
from statelab.launch.study import Cell, Row, Study, Trained, rows_of

ARM_MEANINGS = {
    "delta": "the delta rule",
    "titans": "with momentum and decay, as in Titans",
    "yaad": "with Yaad's robust loss",
    "huber": "with a Huber loss",
    "gate": "writes if μΔ is large",
    "gate-smooth": "the same with a soft threshold",
    "gate-adaptive": "the same with a threshold that adapts",
    "gate-huber": "the gate and a Huber loss together",
    "gate-reverse": "writes if μΔ is small",
    "size-reverse": "writes if the update is small",
    "never": "never writes",
    "random": "writes as often as gate, at random",
    "random-reverse": "writes as often as gate-reverse, at random",
}
SETTINGS = {
    "task.d": Setting("Dimensions of a key or value", 2, 512),
    "task.pairs": Setting("Pairs that are stored", 2, lambda c: c.task.d),
    "task.changes": Setting("Pairs whose value changes in an episode", 2, lambda c: c.task.pairs),
    "task.looks": Setting("Times that recall is measured", lambda c: c.task.changes + 1, 1000),
    "task.length": Setting("Tokens in an episode", lambda c: c.task.looks, 100_000),
    "task.distractor_share": Setting("The share of them that are distractors", 0.0, 1.0),
    "eval.amplitudes": Setting("Lengths of the distractors' values", 1e-6, 1e6),
    "eval.episodes": Setting("For each seed and amplitude", 1, 100),
    "tune.candidates": Setting("Settings tried for each arm, on other seeds", 2, 10_000),
}


class NoiseStudy(Study):
    name = "gating-noise"
    title = "Subspace gating: recall under distractors"
    question = (
        "A test-time memory is a matrix that learns as it reads. The note proposes to write only "
        "when an update turns the memory's leading subspace, by an angle μΔ. Does such a gate "
        "protect stored pairs from loud distractors as well as a robust loss does?"
    )
    arm_meanings = ARM_MEANINGS
    settings_help = SETTINGS
    claims = claims.CLAIMS

    def config(self, preset: str) -> ConfigDict:
        task = {"d": 32, "pairs": 8, "changes": 4, "length": 500, "looks": 20}
        config = ConfigDict(
            {
                "task": task | {"distractor_share": 0.5},
                "eval": {"amplitudes": (0.1, 0.3, 1.0, 3.0, 10.0), "episodes": 3},
                "tune": {"candidates": 32},
            }
        )
        if preset == "smoke":
            config.task.update(d=8, pairs=3, changes=2, length=40, looks=4)
            config.eval.update(amplitudes=(0.1, 10.0), episodes=1)
            config.tune.candidates = 2
        return config

    def cells(self, config: ConfigDict) -> list[Cell]:
        task = config.task
        if task.length % task.looks:
            raise ValueError(f"task.length must be a multiple of task.looks, which is {task.looks}")
        return [Cell(arm, seeds=range(10)) for arm in (*ARMS, *SHUFFLED)]

    def measure(self, trained: Trained) -> Iterator[Row]:
        config, arm = trained.config, SHUFFLED.get(trained.cell.arm, trained.cell.arm)
        stream, amplitudes = Stream(**config.task), tuple(map(float, config.eval.amplitudes))
        setting = tune(arm, stream, amplitudes, config.eval.episodes, config.tune.candidates)
        rule = ARMS[arm].rule(setting, stream.pairs)
        keys = jax.random.split(trained.key("evaluate"), config.eval.episodes)
        episodes = draw(stream, amplitudes, keys)
        opens = np.zeros(episodes.kinds.shape, "f") if arm == "never" else None
        outcome = run(stream, rule, episodes, opens)
        if trained.cell.arm in SHUFFLED and isinstance(rule, Gated):
            opens = trained.generator("shuffle").permuted(outcome.writes.gate, axis=-1)
            outcome = run(stream, rule.rule, episodes, opens)
        found = jax.device_get((*outcome, episodes.kinds))

        yield from rows_of({f"tuned_{name}": value for name, value in setting.items()})
        yield from rows_of({"mean_recall": outcome.scores["recall"].mean()})
        for index, amplitude in enumerate(amplitudes):
            scores, seen, writes, kinds = jax.tree.map(lambda x, at=index: x[at], found)
            metrics = {name: score.mean() for name, score in scores.items()}
            metrics["write_rate"] = writes.gate.mean()
            for kind in np.unique(kinds):
                metrics[f"write_rate_{KINDS[kind]}"] = writes.gate[kinds == kind].mean()
                if isinstance(rule, Gated) and arm == trained.cell.arm:
                    metrics[f"turn_{KINDS[kind]}"] = np.median(writes.signal[kinds == kind])
            # A diverged memory has no gap, and LAPACK refuses it.
            spectra = np.linalg.svdvals(np.nan_to_num(seen, posinf=0, neginf=0).astype(float))
            gaps = spectral_gap(spectra, stream.pairs)
            if setting:
                metrics["immune_share"] = np.mean(setting["step"] * amplitude < IMMUNE_BELOW * gaps)
            yield from rows_of(metrics, amplitude=amplitude)
            for step, gap in zip(stream.look_steps.tolist(), gaps.mean(axis=0), strict=True):
                yield from rows_of({"gap": gap}, amplitude=amplitude, step=step)

    def figures(self, results: Results) -> Iterator[Figure]:
        return figures.draw(results.rows)


STUDY = NoiseStudy()
