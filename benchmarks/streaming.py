"""Stream a million tokens through a trained arm, and watch its time and memory.

python -m benchmarks.streaming runs/recall-cpu deltanet
"""

import time

import click
import jax
import numpy as np
import psutil

import statelab
from ssm_hybrid.stream import Stream
from statelab.launch.terminal import print_table, stdout

PARTS, DECODED = 8, 2048


@click.command(help=__doc__)
@click.argument("workdir")
@click.argument("arm")
@click.option("--tokens", default=2**20)
def main(workdir: str, arm: str, tokens: int) -> None:
    trained, random = statelab.load(workdir, arm), np.random.default_rng(0)
    stream, rows = Stream(trained.model, trained.variables), []
    stream.feed(np.zeros((1, stream.block), int))
    stream.sample(jax.random.key(0), 1)
    for _ in range(PARTS):
        part = random.integers(0, trained.model.vocabulary, (1, tokens // PARTS))
        began = time.perf_counter()
        finite = np.isfinite(stream.feed(part)).all()
        fed = time.perf_counter()
        stream.sample(jax.random.key(0), DECODED)
        micros = 1e6 * (fed - began) / part.size, 1e6 * (time.perf_counter() - fed) / DECODED
        sizes = sum(stream.bytes().values()), psutil.Process().memory_info().rss // 2**20
        rows.append([f"{stream.position:,}", *(f"{us:.2f}" for us in micros), *sizes, finite])
    header = ["Tokens", "Prefill, µs a token", "Sampling", "State bytes", "Process MiB", "Finite"]
    print_table(header, rows)
    stdout.print(stream.bytes())


if __name__ == "__main__":
    main()
