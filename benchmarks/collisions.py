"""Times `statelab collisions` on NumPy's and SciPy's sources, and on one large window of names.

python -m benchmarks.collisions
"""

import random
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy
import psutil
import scipy

from statelab.data.corpus import documents

NAMES = 50_000


def timed(title: str, *arguments: object) -> None:
    began, before = time.perf_counter(), sum(psutil.Process().cpu_times()[2:4])
    command = [sys.executable, "-m", "statelab", "collisions", *map(str, arguments)]
    subprocess.run(command, check=True)
    cpu = sum(psutil.Process().cpu_times()[2:4]) - before
    print(f"{title}: {time.perf_counter() - began:.1f} s, {cpu:.1f} s of CPU\n")


def main() -> None:
    versions = f"NumPy {numpy.__version__} and SciPy {scipy.__version__}"
    timed(versions, numpy.__path__[0], scipy.__path__[0], "--glob", "*.py")
    words = sorted(set(re.findall(r"\b[a-z]{4,10}\b", "\n".join(documents().values()))))
    rng = random.Random(0)
    names = (" ".join(rng.sample(words, 2)).title() for _ in range(NAMES))
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, "names.txt")).write_text("with " + " and ".join(names))
        timed(f"{NAMES:,} names in one file", file, "--window", 1)


if __name__ == "__main__":
    main()
