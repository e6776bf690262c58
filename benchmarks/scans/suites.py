"""The benchmarks. Each prints a Markdown table."""

import functools
import statistics
import time
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from benchmarks.scans import peers, problems
from benchmarks.scans.problems import Shape
from benchmarks.table import header, number, row
from benchmarks.timing import Job, forward_backward, median_ms, with_gradients
from ssm_hybrid import scan

OURS = "statelab"


def delta(shapes: Sequence[Shape], rounds: int) -> None:
    """`delta_rule`, forward and backward, beside each peer at that peer's best setting."""
    names = (OURS, "MaxText", "transformers", "lax.scan")
    header("B, T, H, D", "gated", "floor", *names, "lead")
    leads = []
    for shape in shapes:
        for gated in (False, True):
            problem = problems.delta_problem(shape, gated)
            ours = forward_backward(lambda **x: scan.delta_rule(**x)[0], *problem)
            times, cells = _race(ours, peers.delta_jobs(*problem), names, rounds)
            leads.append(min(ms for name, ms in times.items() if name != OURS) / times[OURS])
            floor = problems.delta_floor_ms(shape)
            row(shape, "yes" if gated else "no", floor, *cells, f"{leads[-1]:.2f}×")
            jax.clear_caches()
    mean = statistics.geometric_mean(leads)
    print(f"\nLead over the fastest peer: geometric mean {mean:.2f}×, least {min(leads):.2f}×")


def diagonal(shapes: Sequence[Shape], rounds: int) -> None:
    """`linear_scan`, forward and backward."""
    names = (OURS, "associative_scan", "lax.scan", "recurrentgemma")
    header("B, T, D", "floor", *names, "lead over associative_scan", "over the loops")
    for shape in shapes:
        problem = problems.diagonal_problem(shape)
        ours = forward_backward(lambda **x: scan.linear_scan(**x)[0], *problem)
        times, cells = _race(ours, peers.diagonal_jobs(*problem), names, rounds)
        rivals = times["associative_scan"], min(times[name] for name in names[2:] if name in times)
        leads = (f"{ms / times[OURS]:.2f}×" for ms in rivals)
        row(shape, problems.diagonal_floor_ms(shape), *cells, *leads)


def variants(shapes: Sequence[Shape], rounds: int) -> None:
    """Gated `delta_rule`, forward and backward, and each change's time as a multiple of that."""
    names = ("a gate a channel", "4 documents", "bfloat16", "chunks of 128", "chunks of 256")
    header("B, T, H, D", "ms", *names)
    for shape in shapes:
        inputs, weights = problems.delta_problem(shape, gated=True)
        ids = jnp.broadcast_to(4 * jnp.arange(shape[1]) // shape[1], shape[:2])
        changes: list[tuple[dict, dict]] = [
            ({}, {}),
            ({"log_decay": jnp.broadcast_to(inputs["log_decay"][..., None], shape)}, {}),
            ({}, {"segment_ids": ids}),
            ({name: inputs[name].astype(jnp.bfloat16) for name in "qkv"}, {}),
            ({}, {"chunk_size": 128}),
            ({}, {"chunk_size": 256}),
        ]
        jobs = {
            index: forward_backward(
                lambda options=options, **x: scan.delta_rule(**x, **options)[0].astype(float),
                inputs | changed,
                weights,
            )
            for index, (changed, options) in enumerate(changes)
        }
        usual, *others = median_ms(jobs, rounds).values()
        row(shape, usual, *(f"{ms / usual:.2f}×" for ms in others))


def selective(shapes: Sequence[Shape], rounds: int) -> None:
    """`selective_scan`, forward and backward, beside a `lax.scan` checkpointed every 64 tokens."""
    header("B, T, D, N", "ms", "scratch GiB", "lax.scan", "scratch GiB", "lead")
    for shape in shapes:
        problem = problems.selective_problem(shape)
        rules = (lambda **x: scan.selective_scan(**x)[0]), peers.plain_selective_scan
        programs = [with_gradients(rule).lower(*problem).compile() for rule in rules]
        jobs = {program: functools.partial(program, *problem) for program in programs}
        peers.require_same_results(*(job() for job in jobs.values()), "lax.scan")
        ours, theirs = median_ms(jobs, rounds).values()
        scratch = [program.memory_analysis().temp_size_in_bytes / 2**30 for program in programs]
        row(shape, ours, scratch[0], theirs, scratch[1], f"{theirs / ours:.2f}×")


def decode(shapes: Sequence[Shape], rounds: int) -> None:
    """Microseconds for one gated `delta_rule` token: as a jitted call, and inside a loop."""

    def ours(state: jax.Array, token: dict[str, Any]) -> Any:
        return scan.delta_rule(**token, initial_state=state)[::-1]

    def by_hand(state: jax.Array, token: dict[str, jax.Array]) -> Any:
        names = ("q", "k", "v", "beta", "log_decay")
        return peers.plain_delta_step(state, tuple(token[name][:, 0] for name in names))

    header("B, T, H, D", "call", "by hand", "in a loop", "by hand")
    for batch, _, heads, size in shapes:
        steps, state = 100, jnp.zeros((batch, heads, size, size))
        stream = problems.delta_problem((batch, steps, heads, size), gated=True)[0]
        stream = {name: x.swapaxes(0, 1)[:, :, None] for name, x in stream.items()}
        token = {name: x[0] for name, x in stream.items()}
        calls = {f: functools.partial(jax.jit(f), state, token) for f in (ours, by_hand)}
        loops = {
            f: functools.partial(jax.jit(functools.partial(jax.lax.scan, f)), state, stream)
            for f in (ours, by_hand)
        }
        row(
            (batch, 1, heads, size),
            *(1e3 * ms for ms in median_ms(calls, rounds).values()),
            *(1e3 * ms / steps for ms in median_ms(loops, rounds).values()),
        )


def scaling(shapes: Sequence[Shape], rounds: int) -> None:
    """Cost against length for the three chunked functions: gated, forward and backward."""

    def linear_attention(beta: jax.Array, **x: Any) -> jax.Array:
        return scan.linear_attention(**x)[0]

    def delta_rule(**x: Any) -> jax.Array:
        return scan.delta_rule(**x)[0]

    def delta_product(k: jax.Array, v: jax.Array, beta: jax.Array, **x: Any) -> jax.Array:
        k, v, beta = (jnp.stack([y, y[:, ::-1]], axis=2) for y in (k, v, beta))
        return scan.delta_product(k=k, v=v, beta=beta, **x)[0]

    header("function", "B, T, H, D", "compile s", "µs a token", "scratch bytes a token")
    for function in (linear_attention, delta_rule, delta_product):
        for shape in shapes:
            problem, tokens = problems.delta_problem(shape, gated=True), shape[0] * shape[1]
            start = time.perf_counter()
            program = with_gradients(function).lower(*problem).compile()
            seconds = time.perf_counter() - start
            ms = median_ms({"": functools.partial(program, *problem)}, rounds)[""]
            scratch = program.memory_analysis().temp_size_in_bytes // tokens
            row(function.__name__, shape, seconds, 1e3 * ms / tokens, scratch)


def _race(
    ours: Job, rivals: Iterable[tuple[str, str, Job]], names: Sequence[str], rounds: int
) -> tuple[dict[str, float], list[str]]:
    """Finds each peer's best setting, then times the finalists afresh, taking turns with ours."""
    expected = ours()
    best: dict[str, tuple[float, str, Job]] = {OURS: (0, "", ours)}
    for peer, setting, job in rivals:
        peers.require_same_results(job(), expected, f"{peer} ({setting})")
        ms = median_ms({"": job}, rounds=1)[""]
        if peer not in best or ms < best[peer][0]:
            best[peer] = ms, setting, job
    times = median_ms({name: job for name, (_, _, job) in best.items()}, rounds)
    notes = {name: f" ({setting})" if setting else "" for name, (_, setting, _) in best.items()}
    return times, [number(times[n]) + notes[n] if n in times else "absent" for n in names]
