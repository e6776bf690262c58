"""Time every command and public function, on a usual input and on one ten times as large.

python -m benchmarks.survey [WORD]...

Only the rows whose names hold one of the words are timed.
"""

import contextlib
import functools
import itertools
import json
import shlex
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import click
import jax
import numpy as np

import statelab
from benchmarks import table
from ncr.power import power_read
from ncr.scaling import coupling
from ncr.scaling.curve import Curve
from ncr.scaling.forecast import Forecast
from ncr.scaling.growth import Growth
from ncr.scaling.ranking import rank
from ssm_hybrid import alignment, memory, scan
from ssm_hybrid.access import from_model
from ssm_hybrid.mixers import Attention, Delta
from ssm_hybrid.model import Backbone
from ssm_hybrid.probes import linear_probe
from ssm_hybrid.stream import Stream
from statelab.data.corpus import documents

Call = Callable[[], Any]
# A name, what its size counts, the usual size, and what makes the call for a size.
Case = tuple[str, str, int, Callable[[int], Call]]

TINY = "ncr --preset smoke --arms ncr"
SECONDS = 1.0  # a call is repeated for this long


def command(words: str, status: int = 0) -> Call:
    def call() -> None:
        argv = [sys.executable, "-m", "statelab", *shlex.split(words)]
        done = subprocess.run(argv, capture_output=True, text=True)
        if done.returncode != status:
            raise click.ClickException(f"`{words}` ended with {done.returncode}: {done.stderr}")

    return call


def afresh(words: str) -> Call:
    """A command that ends in a folder to write, which is new each time."""
    return lambda: command(f"{words} {tempfile.mkdtemp(dir='.')}")()


@functools.cache
def sweep(seeds: int) -> str:
    command(f"run {TINY} --seeds 0-{seeds - 1} --workdir sweep-{seeds}")()
    return f"sweep-{seeds}"


def growth(rows: int) -> tuple[np.ndarray, np.ndarray]:
    """No depth repeats, which is the slowest case."""
    depths = np.linspace(1, 300, rows)
    return depths, Growth(0.4, rate=0.3)(depths) * np.exp(0.03 * normal(rows))


def commands() -> Iterator[Case]:
    def fit(rows: int) -> Call:
        np.savetxt("curve.csv", np.c_[growth(rows)], "%.9g", ",", header="depth,value", comments="")
        return command("fit curve.csv")

    def access(models: int) -> Call:
        shape = {"model_type": "llama", "hidden_size": 4096, "num_attention_heads": 32}
        for n in range(1, models + 1):
            Path(f"{n}.json").write_text(json.dumps(shape | {"num_hidden_layers": n}))
        return command(f"access {' '.join(f'{n}.json' for n in range(1, models + 1))}")

    def collisions(files: int) -> Call:
        (folder := Path(f"texts-{files}")).mkdir()
        for n, text in enumerate(list(documents().values())[:files]):
            (folder / f"{n}.py").write_text(text)
        return command(f"collisions {folder}")

    def launch(points: int) -> Call:
        rates = ",".join(map(str, np.linspace(1e-3, 1e-2, points)))
        return command(f"launch ncr --sweep train.lr={rates} --on slurm --workdir w --dry-run")

    def resume(seeds: int) -> Call:
        return command(f"run {TINY} --seeds 0-{seeds - 1} --workdir {sweep(seeds)}")

    yield "statelab --help", "", 0, lambda _: command("--help")
    yield "statelab list", "", 0, lambda _: command("list")
    yield "statelab run, smoke", "seeds", 4, lambda n: afresh(f"run {TINY} --seeds 1-{n} --workdir")
    yield "statelab run, finished", "seeds", 4, resume
    huge = "run s5 train.batch={} --arms delta_b2 --workdir huge"
    yield "statelab run, too large", "examples", 10**8, lambda n: command(huge.format(n), status=2)
    wide = "run s5 model.width={} --workdir wide"
    yield "statelab run, too wide", "channels", 2**15, lambda n: command(wide.format(n), status=2)
    yield "statelab status", "seeds", 4, lambda n: command(f"status {sweep(n)}")
    yield "statelab report", "seeds", 4, lambda n: command(f"report {sweep(n)}")
    yield "statelab launch --dry-run", "points", 10, launch
    yield "statelab export", "examples", 10_000, lambda n: afresh(f"export s5 --train {n} --out")
    yield "statelab access", "models", 20, access
    yield "statelab collisions", "files", 50, collisions
    yield "statelab fit", "rows", 1000, fit
    yield "statelab.load", "seeds", 4, lambda n: functools.partial(statelab.load, sweep(n), "ncr")


def normal(*shape: int) -> np.ndarray:
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def unit(*shape: int) -> np.ndarray:
    return (x := normal(*shape)) / np.linalg.norm(x, axis=-1, keepdims=True)


def jitted(function: Callable[..., Any], *arrays: Any) -> Call:
    return functools.partial(jax.jit(function), *jax.device_put(arrays))


def primitives() -> Iterator[Case]:
    """Forward only, on shapes that no default was chosen for."""

    def heads(T: int, *factors: int) -> tuple[np.ndarray, ...]:
        shape = (5, T, *factors, 3)
        return unit(5, T, 3, 40), unit(*shape, 40), normal(*shape, 24), np.full(shape, 0.5, "f")

    def diagonal(T: int) -> Call:
        return jitted(scan.linear_scan, np.tanh(normal(5, T, 200)), normal(5, T, 200))

    def dense(T: int) -> Call:
        return jitted(scan.matrix_scan, unit(5, T, 3, 6, 6) / 3, normal(5, T, 3, 6))

    def power(episodes: int) -> Call:
        arrays = normal(episodes, 20, 20), normal(episodes, 7, 20)
        return jitted(functools.partial(power_read, h=777_777), *arrays)

    yield "power_read", "episodes", 50, power
    yield "linear_scan", "tokens", 700, diagonal
    yield "matrix_scan", "tokens", 700, dense
    yield "linear_attention", "tokens", 700, lambda T: jitted(scan.linear_attention, *heads(T)[:3])
    yield "delta_rule", "tokens", 700, lambda T: jitted(scan.delta_rule, *heads(T))
    yield "delta_product", "tokens", 700, lambda T: jitted(scan.delta_product, *heads(T, 3))
    unjitted = lambda T: functools.partial(scan.delta_rule, *heads(T))  # noqa: E731
    yield "delta_rule, without jit", "tokens", 700, unjitted


def models() -> Iterator[Case]:
    model, key = Backbone(256, 96, [Delta(), Attention(window=100, sinks=4)]), jax.random.key(0)
    variables = jax.jit(model.init)(key, np.zeros((1, 1), int))

    def feed(tokens: int) -> Call:
        return lambda: Stream(model, variables).feed(np.arange(tokens)[None] % 256)

    def sample(count: int) -> Call:
        (stream := Stream(model, variables)).feed(np.zeros((1, 1), int))
        return functools.partial(stream.sample, key, count)

    def gated(tokens: int) -> Call:
        held = memory.MatrixMemory(memory.Gated(memory.Delta(step=0.5), rank=6, threshold=0.2))
        keys = unit(tokens, 48)
        return jitted(held.scan, held.empty(48, 48), keys, normal(tokens, 48), keys)

    def angles(d: int) -> Call:
        return jitted(memory.principal_angles, *np.linalg.qr(normal(2, d, 12))[0])

    def probe(rows: int) -> Call:
        return functools.partial(linear_probe, key, normal(rows, 96), np.arange(rows) % 120, 120)

    def deep(layers: int) -> Call:
        return functools.partial(from_model, model.clone(mixers=[Delta(), Attention()] * layers))

    yield "Stream.feed", "tokens", 3000, feed
    yield "Stream.sample", "tokens", 300, sample
    yield "MatrixMemory.scan, gated", "tokens", 300, gated
    yield "principal_angles", "dimensions", 100, angles
    yield "from_model", "pairs of layers", 4, deep
    yield "linear_probe", "rows", 5000, probe
    for f in (alignment.mutual_knn, alignment.linear_cka):
        yield f.__name__, "samples", 1000, lambda n, f=f: functools.partial(f, *normal(2, n, 300))


def laws() -> Iterator[Case]:
    def curve(rows: int) -> Curve:
        return Curve.of(*growth(rows))

    def forecast(rows: int) -> Call:
        whole = curve(rows)
        best, late = rank(whole.where(whole.depths < 100)).best, whole.where(whole.depths >= 100)
        return lambda: Forecast.of(best).score(late)

    yield "rank", "rows", 100, lambda n: functools.partial(rank, curve(n))
    yield "coupling.direct", "rows", 100, lambda n: functools.partial(coupling.direct, curve(n))
    yield "Forecast.score", "rows", 100, forecast


def milliseconds(call: Call) -> tuple[float, float]:
    """The first call, which compiles, and the median of those after it."""
    times: list[float] = []
    while len(times) < 2 or sum(times[1:]) < SECONDS:
        began = time.perf_counter()
        jax.block_until_ready(call())
        times.append(time.perf_counter() - began)
    return 1000 * times[0], 1000 * float(np.median(times[1:]))


@click.command(help=__doc__)
@click.argument("words", nargs=-1)
def main(words: tuple[str, ...]) -> None:
    table.header("What", "Usual input", "First call, ms", "Later, ms", "Ten times the input, ms")
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        for name, counted, size, make in itertools.chain(
            commands(), primitives(), models(), laws()
        ):
            if not words or any(word in name for word in words):
                first, later = milliseconds(make(size))
                large = milliseconds(make(10 * size))[1] if size else ""
                table.row(f"`{name}`", f"{size:,} {counted}" if size else "", first, later, large)


if __name__ == "__main__":
    main()
