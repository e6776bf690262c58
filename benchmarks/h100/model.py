"""A compiled GPU program's kernels and bytes, read from its text, and a model of its time.

Each kernel takes the longest of a launch, its bytes at memory speed, and its matrix products at
their peak rate. That ignores the L2 cache and poor occupancy, and flatters unrolled scalar code.
A collective takes its bytes at the network's speed, and nothing overlaps it.
"""

import math
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

LAUNCH_SECONDS, BYTES_A_SECOND = 2e-6, 3e12
FLOPS_A_SECOND = {"bf16": 800e12, "tf32": 400e12, "f32": 60e12}
NETWORK_BYTES_A_SECOND = 300e9  # three quarters of a host's eight links of 400 Gb/s
_COLLECTIVES = ("all-gather", "all-reduce", "reduce-scatter", "all-to-all", "collective-permute")
_FREE = {
    "parameter",
    "constant",
    "bitcast",
    "tuple",
    "get-tuple-element",
    "partition-id",
    "after-all",
}


class Cost(NamedTuple):
    ms: float
    kernels: int
    gigabytes: float
    scratch_gib: float


class Op(NamedTuple):
    type: str
    code: str
    operands: list[str]
    rest: str


class Product(NamedTuple):
    kind: str
    flops: float
    passes: int = 1


class Kernel(NamedTuple):
    op: Op
    runs: int
    bytes: float
    products: Sequence[Product] = ()
    sent: float = 0

    @property
    def seconds(self) -> float:
        multiplying = sum(p.passes * p.flops / FLOPS_A_SECOND[p.kind] for p in self.products)
        moving = self.bytes / BYTES_A_SECOND + self.sent / NETWORK_BYTES_A_SECOND
        return self.runs * max(LAUNCH_SECONDS, moving, multiplying)


Ops = dict[str, Op]


def cost_of(text: str, scratch_bytes: int) -> Cost:
    found = kernels_in(text)
    return Cost(
        ms=1e3 * sum(kernel.seconds for kernel in found),
        kernels=sum(kernel.runs for kernel in found),
        gigabytes=sum(kernel.runs * kernel.bytes for kernel in found) / 1e9,
        scratch_gib=scratch_bytes / 2**30,
    )


def kernels_in(text: str) -> list[Kernel]:
    """A loop of unknown length counts once, and a conditional as its longest branch."""
    programs: dict[str, Ops] = {}
    for line in re.sub(r"/\*.*?\*/", "", text).splitlines():
        if head := re.match(r"(ENTRY )?%(\S+) \(.*\{$", line):
            ops = programs["" if head[1] else head[2]] = {}
        elif op := re.match(r"\s+(?:ROOT )?%(\S+) = (.*?) ([a-z][\w-]*)\((.*?)\)(,.*|)$", line):
            ops[op[1]] = Op(op[2], op[3], re.findall(r"%([\w.-]+)", op[4]), op[5])
    return list(_kernels(programs, programs[""], 1))


def _kernels(programs: dict[str, Ops], ops: Ops, runs: int) -> Iterator[Kernel]:
    for op in ops.values():
        if op.code in ("while", "call", "async-start"):
            trips = re.search(r'known_trip_count":\{"n":"(\d+)', op.rest)
            yield from _kernels(
                programs, _called(programs, op), runs * int(trips[1] if trips else 1)
            )
        elif op.code == "conditional":
            branches = [programs[b] for b in re.findall(r"%([\w.-]+)", op.rest) if b in programs]
            yield from max((list(_kernels(programs, b, runs)) for b in branches), key=len)
        elif op.code in ("fusion", "fusion-start"):
            inner = _called(programs, op)
            yield Kernel(op, runs, _traffic(inner), _products(programs, inner))
        elif op.code == "custom-call":
            types = [re.sub(r"s8\[\d+\]", "", op.type), *(ops[name].type for name in op.operands)]
            product = [_product(ops, op)] if "lhs_contracting" in op.rest else []
            yield Kernel(op, runs, sum(map(_bytes, types)), product)
        elif op.code.removesuffix("-start") in _COLLECTIVES:
            given = sum(_bytes(ops[name].type) for name in op.operands)
            made = _bytes(op.type) - given * (op.code == "all-gather-start")
            yield Kernel(
                op, runs, 0, sent=max(given, made) * (1 + op.code.startswith("all-reduce"))
            )
        elif op.code not in _FREE and not op.code.endswith("-done"):
            yield Kernel(op, runs, 2 * _bytes(op.type))


def _called(programs: dict[str, Ops], op: Op) -> Ops:
    return programs[re.findall(r"(?:body|calls|to_apply)=%([\w.-]+)", op.rest)[0]]


def _arrays(type_: str) -> list[tuple[str, list[int]]]:
    found = re.findall(r"(\w+)\[([\d,]*)\]", type_)
    return [(dtype, [int(n) for n in sizes.split(",") if n]) for dtype, sizes in found]


def _bytes(type_: str) -> float:
    bits = (math.prod(s) * int((re.findall(r"\d+", t) or [8])[0]) for t, s in _arrays(type_))
    return sum(bits) / 8


def _traffic(ops: Ops) -> float:
    """A slice reads only its part of an array, and an update in place writes only its part."""

    def used(name: str, user: str) -> float:
        op = ops[user]
        if op.code == "bitcast":
            return read(user)
        if op.operands[0] == name and op.code in ("slice", "dynamic-slice", "gather"):
            return _bytes(op.type)
        in_place = op.operands[0] == name and op.code in ("dynamic-update-slice", "scatter")
        return 0 if in_place else math.inf

    def read(name: str) -> float:
        parts = [used(name, user) for user, op in ops.items() if name in op.operands]
        return min(_bytes(ops[name].type), sum(parts) if parts else math.inf)

    updates = [op for op in ops.values() if op.code == "dynamic-update-slice"]
    untouched = sum(_bytes(op.type) - _bytes(ops[op.operands[1]].type) for op in updates)
    inputs = sum(read(name) for name, op in ops.items() if op.code == "parameter")
    return inputs + max(0, _bytes([*ops.values()][-1].type) - untouched)


def _products(programs: dict[str, Ops], ops: Ops) -> list[Product]:
    nested = (_called(programs, op) for op in ops.values() if op.code == "fusion")
    own = [_product(ops, op) for op in ops.values() if op.code == "dot"]
    return own + [product for inner in nested for product in _products(programs, inner)]


def _product(ops: Ops, op: Op) -> Product:
    dtype, sizes = _arrays(ops[op.operands[0]].type)[0]
    contracted = re.findall(r'lhs_contracting_dim\w*"?[=:][{\[](.*?)[}\]]', op.rest)[0]
    inner = math.prod(sizes[int(axis)] for axis in re.findall(r"\d+", contracted))
    flops, options = 2 * math.prod(_arrays(op.type)[0][1]) * inner, op.rest.lower()
    if passes := re.search(r"dot_(bf16|tf32)\w*?_f32(?:_x(\d))?", options):
        return Product(passes[1], flops, int(passes[2] or 1))
    kind = "bf16" if dtype in ("bf16", "f16") else "f32" if "highest" in options else "tf32"
    return Product(kind, flops)
