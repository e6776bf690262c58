"""Study `gating-separation` (E1): whether an update's size says how far it turns the subspace."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
from ml_collections import ConfigDict
from scipy import stats

from ssm_hybrid.memory import grassmann_distance, top_subspace, wedin_bound
from statelab.launch.analysis.claims import Claim, Verdict, by_seed, met_if, select
from statelab.launch.analysis.plots import canvas, log_axis
from statelab.launch.analysis.results import Figure, Results
from statelab.launch.settings import Setting
from statelab.launch.studies.gating import IMMUNE_BELOW, NOTE
from statelab.launch.study import Cell, Row, Study, Trained, rows_of

ARM = "ensemble"
# The last kept singular value, and the first dropped.
SPECTRA = {"wide": (6, 1), "medium": (4, 3), "near-degenerate": (4, 3.999)}
BUCKETS = {"<0.01": 0, "0.01-0.1": 0.01, "0.1-1": 0.1, "1-10": 1, ">10": 10}  # of ‖E‖/gap
PUBLISHED = {"pearson": -0.083, "spearman": -0.347}


def updates(
    rng: np.random.Generator, u: np.ndarray, spectrum: np.ndarray, v: np.ndarray, r: int
) -> Iterator[tuple[str, np.ndarray]]:
    """The 18 updates to the matrix u·diag(spectrum)·vᵀ, with their families."""
    d, scaled, kept = len(u), u[:, :r] * spectrum[:r], v[:, :r]
    turned = kept @ np.linalg.qr(rng.standard_normal((r, r))).Q
    for gain in (1, 10, 100, 1000):
        yield "A strict", scaled @ (gain * turned - kept).T
    for c in (0.1, 1, 10, 100):
        yield "A naive", c * rng.standard_normal((d, r)) @ kept.T
    for epsilon in (0.001, 0.01, 0.1):
        yield "B", epsilon * spectrum[0] * np.outer(u[:, r - 1], v[:, r])
    for c in (0.003, 0.01, 0.03, 0.1, 0.3, 1, 3):
        yield "noise", c * rng.standard_normal((d, d)) / np.sqrt(d)


def ensemble(rng: np.random.Generator, d: int, r: int, matrices: int) -> Iterator[Row]:
    for name, (last, first) in SPECTRA.items():
        spectrum = np.r_[np.linspace(10, last, r), np.linspace(first, 0.05, d - r)]
        for _ in range(matrices):
            u, v = np.linalg.qr(rng.standard_normal((2, d, d))).Q
            matrix = u * spectrum @ v.T
            for family, update in updates(rng, u, spectrum, v, r):
                after = top_subspace(matrix + update, r).basis
                yield {
                    "spectrum": name,
                    "family": family,
                    "size": np.linalg.norm(update),
                    "gap": spectrum[r - 1] - spectrum[r],
                    "value": grassmann_distance(v[:, :r], after),
                }


def band_spread(size: pd.Series, turn: pd.Series) -> float:
    """The widest range of μΔ within one of eight logarithmic bands of size."""
    edges = np.geomspace(1.001 * size.min(), 0.999 * size.max(), 9)
    bands = turn.groupby(pd.cut(size, edges, right=False), observed=True)
    return (bands.max() - bands.min())[bands.size() >= 8].max()


def summarise(table: pd.DataFrame) -> Iterator[Row]:
    size, turn, noise = table["size"], table["value"], select(table, family="noise")
    ratio, spread = noise["size"] / noise["gap"], band_spread(size, turn)
    yield from rows_of(
        {
            "updates": len(table),
            "pearson": stats.pearsonr(np.log10(size), turn).statistic,
            "spearman": stats.spearmanr(size, turn).statistic,
            "band_spread": spread,
            "band_spread_share": spread / np.ptp(turn),
            "strict_largest": select(table, family="A strict")["value"].max(),
            "naive_median": select(table, family="A naive")["value"].median(),
        }
    )
    for name, x in {"ratio": ratio, "size": noise["size"], "gap": noise["gap"]}.items():
        yield from rows_of({f"noise_spearman_{name}": stats.spearmanr(x, noise["value"]).statistic})
    buckets = pd.cut(ratio, [*BUCKETS.values(), np.inf], right=False, labels=list(BUCKETS))
    for bucket, median in noise["value"].groupby(buckets, observed=False).median().items():
        yield from rows_of({"bucket_median": median}, bucket=bucket)
    for spectrum, count in (ratio < IMMUNE_BELOW).groupby(noise["spectrum"]).sum().items():
        yield from rows_of({"immune_updates": count}, spectrum=spectrum)


def _mean(rows: pd.DataFrame, metric: str, **conditions: str) -> float:
    return by_seed(rows, ARM, metric, **conditions).mean(skipna=False)


def separation(rows: pd.DataFrame) -> Verdict:
    pearson, spearman = (_mean(rows, metric) for metric in PUBLISHED)
    return met_if(
        abs(pearson) <= 0.8 and abs(spearman) <= 0.8,
        ("SURVIVES", "KILLED"),
        f"Pearson {pearson:.3f}, Spearman {spearman:.3f}; one band spans "
        f"{_mean(rows, 'band_spread'):.2f} rad, {_mean(rows, 'band_spread_share'):.0%} of all",
    )


def replication(rows: pd.DataFrame) -> Verdict:
    off = np.max([abs(_mean(rows, metric) - value) for metric, value in PUBLISHED.items()])
    return Verdict("PASS" if off <= 0.03 else "FAIL", f"the further is off by {off:.3f}")


def noise_law(rows: pd.DataFrame) -> Verdict:
    ratio, size, gap = (_mean(rows, f"noise_spearman_{x}") for x in ("ratio", "size", "gap"))
    medians = " / ".join(f"{_mean(rows, 'bucket_median', bucket=b):.2g}" for b in BUCKETS)
    return Verdict(
        "PASS" if ratio > abs(size) and ratio > abs(gap) else "FAIL",
        f"{ratio:.2f}, against {size:.2f} for size and {gap:.2f} for gap; medians {medians}",
    )


def disjoint_regimes(rows: pd.DataFrame) -> Verdict:
    counts = {name: _mean(rows, "immune_updates", spectrum=name) for name in SPECTRA}
    return Verdict(
        "PASS" if counts["near-degenerate"] == 0 < counts["wide"] else "FAIL",
        ", ".join(f"{count:g} {name}" for name, count in counts.items()),
    )


ARM_MEANINGS = {
    "ensemble": "random matrices with three kinds of spectrum, and 18 updates to each",
}
SETTINGS = {
    "task.d": Setting("The side of a matrix", 3, 2048),
    "task.rank": Setting("Dimensions of the subspace", 2, lambda c: c.task.d - 1),
    "task.matrices": Setting("For each kind of spectrum", 1, 10_000),
}


class SeparationStudy(Study):
    name = "gating-separation"
    title = "Subspace gating: size against turn"
    question = (
        "A test-time memory is a matrix that learns as it reads. The note proposes to write only "
        "when an update turns the memory's leading subspace, by an angle μΔ. That adds something "
        "only if an update's size does not already say how far it turns the subspace."
    )
    arm_meanings = ARM_MEANINGS
    settings_help = SETTINGS
    claims = (
        Claim(
            "Separation",
            separation,
            "KILLED if either correlation of ‖ΔM‖ with μΔ is beyond ±0.8",
            NOTE,
            published="Pearson -0.083, Spearman -0.347; 3.07 rad, 100%",
            title="An update's size does not predict its turn",
        ),
        Claim(
            "Replication",
            replication,
            "Both correlations within 0.03 of the published",
            NOTE,
            title="The published correlations replicate",
        ),
        Claim(
            "Noise law",
            noise_law,
            "Under noise, μΔ follows ‖E‖/gap more closely than either alone (Spearman)",
            NOTE,
            published="0.87, 0.80, -0.44; 0.0015 / 0.0049 / 0.036 / 0.36 / 0.96",
            title="Noise turns the subspace by its size over the spectral gap",
        ),
        Claim(
            "Disjoint regimes",
            disjoint_regimes,
            "No noise update has ‖E‖/gap under 0.1 at near-degeneracy, and some do at a wide gap",
            NOTE,
            published="0 near-degenerate",
            title="Only a wide gap makes the subspace immune to noise",
        ),
    )

    def config(self, preset: str) -> ConfigDict:
        return ConfigDict(
            {"task": {"d": 128, "rank": 16, "matrices": 2 if preset == "smoke" else 120}}
        )

    def cells(self, config: ConfigDict) -> list[Cell]:
        return [Cell(ARM, seeds=[0])]

    def measure(self, trained: Trained) -> Iterator[Row]:
        task = trained.config.task
        rng = trained.generator("ensemble")
        table = pd.DataFrame(ensemble(rng, task.d, task.rank, task.matrices))
        yield from summarise(table)
        yield from table.assign(metric="turn").to_dict("records")

    def figures(self, results: Results) -> Iterator[Figure]:
        drawing, (left, right) = canvas(2, width=10)
        turns = select(results.rows, metric="turn").astype({"size": float, "gap": float})
        for family, part in turns.groupby("family"):
            left.plot(part["size"], part["value"], ".", ms=3, alpha=0.5, label=family)
        noise = select(turns, family="noise")
        for spectrum, part in noise.groupby("spectrum"):
            right.plot(part["size"] / part["gap"], part["value"], ".", ms=4, label=spectrum)
        ratio = np.geomspace((noise["size"] / noise["gap"]).min(), 0.499, 50)
        right.plot(ratio, np.arcsin(wedin_bound(ratio, 1)), "k--", lw=1, label="Wedin bound")
        for axis in (left.xaxis, right.xaxis, right.yaxis):
            log_axis(axis)
        left.set(
            xlabel="the update's size, ‖ΔM‖",
            ylabel="the subspace's turn, μΔ (rad)",
            title="Every update",
        )
        right.set(
            xlabel="the noise's size over the spectral gap",
            ylabel="turn (rad)",
            title="Noise alone",
        )
        for axes in (left, right):
            axes.legend(markerscale=3)
        yield Figure("separation", "The turn of the subspace against Frobenius norms.", drawing)


STUDY = SeparationStudy()
