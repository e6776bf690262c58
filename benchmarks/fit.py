"""Time `statelab fit`, with its start-up, intervals and figure, on tables of several sizes.

python -m benchmarks.fit --rows 1000,10000,100000
"""

import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import click
import numpy as np

from ncr.scaling.growth import Growth
from statelab.launch.terminal import print_table


def write_table(path: Path, rows: int) -> None:
    """No depth repeats, which is the slowest case."""
    depths = np.linspace(1, 200, rows)
    values = Growth(0.5, rate=0.2)(depths) * np.random.default_rng(0).lognormal(0, 0.03, rows)
    np.savetxt(path, np.c_[depths, values], "%.9g", ",", header="depth,value", comments="")


def seconds(path: Path) -> tuple[float, float]:
    """By the clock and by the CPU."""
    began, used = time.perf_counter(), sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    subprocess.run([sys.executable, "-m", "statelab", "fit", path], check=True, capture_output=True)
    return time.perf_counter() - began, sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - used


@click.command(help=__doc__)
@click.option("--rows", default="1000,10000,100000")
@click.option("--repeats", default=3, help="The median is printed.")
def main(rows: str, repeats: int) -> None:
    found = []
    with tempfile.TemporaryDirectory() as folder:
        for count in map(int, rows.split(",")):
            write_table(path := Path(folder, "table.csv"), count)
            times = zip(*(seconds(path) for _ in range(repeats)), strict=True)
            found.append([f"{count:,}", *(f"{statistics.median(t):.2f}" for t in times)])
    print_table(["Rows", "Seconds", "CPU seconds"], found)


if __name__ == "__main__":
    main()
