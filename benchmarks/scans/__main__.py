"""Times the scan primitives in float32 on the default backend. Times are in ms unless marked."""

import argparse
import os
from collections.abc import Callable, Sequence

import jax

from benchmarks.scans import accuracy, peers, problems, suites

SUITES: dict[str, tuple[Callable[..., None], Sequence[problems.Shape]]] = {
    "accuracy": (accuracy.accuracy, [(2, 128, 2, 16)]),
    "delta": (suites.delta, problems.DELTA_SHAPES),
    "other-shapes": (suites.delta, problems.OTHER_DELTA_SHAPES),
    "diagonal": (suites.diagonal, problems.DIAGONAL_SHAPES),
    "variants": (suites.variants, [(16, 256, 4, 32), (2, 1024, 4, 64), (1, 1024, 4, 128)]),
    "selective": (suites.selective, [(1, 4096, 8192, 16), (8, 512, 256, 16)]),
    "decode": (suites.decode, problems.DECODE_SHAPES),
    "scaling": (suites.scaling, [(1, 4**n, 2, 64) for n in range(5, 9)]),
}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.scans", description=__doc__)
    parser.add_argument("suite", nargs="?", choices=SUITES, help="default: all of them")
    parser.add_argument(
        "--shape",
        action="append",
        type=shape,
        help="B,T,H,D (B,T,D for diagonal) to time instead of the suite's own; may be repeated",
    )
    parser.add_argument("--rounds", type=int, default=5, help="turns that each rival takes")
    args = parser.parse_args()
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")
    if args.shape and not args.suite:
        parser.error("--shape needs a suite")
    if args.shape and {len(s) for s in args.shape} != {len(SUITES[args.suite][1][0])}:
        parser.error(f"each --shape of {args.suite} has {len(SUITES[args.suite][1][0])} sizes")

    packages = ("jax", "maxtext", "transformers", "torch", "recurrentgemma")
    print(", ".join(f"{name} {peers.installed(name) or 'absent'}" for name in packages))
    peak = problems.peak_flops_per_ms() / 1e6
    print(f"{jax.devices()[0].device_kind}, {os.cpu_count()} host cores, {peak:.0f} GFLOP/s")
    for name in [args.suite] if args.suite else SUITES:
        suite, shapes = SUITES[name]
        print(f"\n## {name}\n\n{suite.__doc__}\n")
        suite(args.shape or shapes, args.rounds)


def shape(text: str) -> problems.Shape:
    sizes = tuple(map(int, text.split(",")))
    if min(sizes) < 1:
        raise ValueError(text)
    return sizes


if __name__ == "__main__":
    main()
