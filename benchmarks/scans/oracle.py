"""The recurrences and their gradients as float64 NumPy loops, sharing no code with the package."""

import numpy as np


def solve(name, inputs, d_outputs, d_state):
    """(outputs, final state, gradients) for one of the functions, given its cotangents."""
    x = {key: widen(value) for key, value in inputs.items()}
    own = {"causal_conv": _convolution, "selective_scan": _selective}
    family = own.get(name, _affine if name.endswith("_scan") else _attention)
    return family(x, widen(d_outputs), widen(d_state))


def widen(x):
    x = np.asarray(x)
    return x if x.dtype.kind in "biu" else x.astype(complex if x.dtype.kind == "c" else float)


def _real_tokens(x, row, length):
    """Yields (t, whether a new document starts at t)."""
    last_id = None
    for t in range(length):
        if "mask" not in x or x["mask"][row, t]:
            this_id = x["segment_ids"][row, t] if "segment_ids" in x else 0
            yield t, last_id is not None and this_id != last_id
            last_id = this_id


def _affine(x, d_outputs, d_state):
    dense, b = "A" in x, x["b"]
    name = "A" if dense else "a"
    a = x[name]
    dtype = np.result_type(a, b)
    outputs, final = np.zeros(b.shape, dtype), np.zeros(b[:, 0].shape, dtype)
    grads = {name: np.zeros(a.shape, dtype), "b": outputs.copy(), "initial_state": final.copy()}
    for row in range(len(b)):
        h = x.get("initial_state", np.zeros_like(final))[row]
        resets, before = dict(_real_tokens(x, row, b.shape[1])), {}
        for t in range(b.shape[1]):
            if t in resets:
                before[t] = h = 0 * h if resets[t] else h
                h = (np.einsum("...ij,...j", a[row, t], h) if dense else a[row, t] * h) + b[row, t]
            outputs[row, t] = h
        final[row], d = h, d_state[row]
        for t in reversed(range(b.shape[1])):
            d = d + d_outputs[row, t]
            if t in resets:
                grads["b"][row, t] = d
                grads[name][row, t] = (
                    np.einsum("...i,...j->...ij", d, before[t]) if dense else d * before[t]
                )
                d = np.einsum("...ij,...i", a[row, t], d) if dense else a[row, t] * d
                d = 0 * d if resets[t] else d
        grads["initial_state"][row] = d
    return (
        outputs,
        final,
        {n: g if np.iscomplexobj(x[n]) else g.real for n, g in grads.items() if n in x},
    )


def _convolution(x, d_outputs, d_state):
    grads = {n: np.zeros_like(a) for n, a in x.items() if a.dtype == float}
    outputs, final, held = np.zeros_like(d_outputs), np.zeros_like(d_state), d_state.shape[1]
    for row in range(len(outputs)):
        # Each slot of the window names the array and the place that it came from.
        window = [
            ("initial_state", (row, i)) if "initial_state" in x else None for i in range(held)
        ]
        for t, reset in _real_tokens(x, row, outputs.shape[1]):
            window = [*([None] * held if reset else window), ("x", (row, t))]
            for tap, (name, at) in ((i, slot) for i, slot in enumerate(window) if slot):
                outputs[row, t] += x["weight"][tap] * x[name][at]
                grads["weight"][tap] += d_outputs[row, t] * x[name][at]
                grads[name][at] += d_outputs[row, t] * x["weight"][tap]
            outputs[row, t] += x["bias"]
            grads["bias"] += d_outputs[row, t]
            window = window[1:]
        for i, (name, at) in ((i, slot) for i, slot in enumerate(window) if slot):
            final[row, i] = x[name][at]
            grads[name][at] += d_state[row, i]
    return outputs, final, grads


def _selective(x, d_outputs, d_state):
    """The chain rule around `_affine`, on arrays with a state for every token."""
    real = x.get("mask", np.ones(x["x"].shape[:2], bool))[..., None]
    u, dt, B, C, d_y = (np.where(real, y, 0) for y in (x["x"], x["dt"], x["B"], x["C"], d_outputs))
    a, b = np.exp(dt[..., None] * x["A"]), np.einsum("btd,btn->btdn", dt * u, B)
    rest = {n: x[n] for n in ("initial_state", "mask", "segment_ids") if n in x}
    h, final, d = _affine({"a": a, "b": b} | rest, np.einsum("btd,btn->btdn", d_y, C), d_state)
    d_log, d_input = d.pop("a") * a, np.einsum("btdn,btn->btd", d["b"], B)
    grads = {
        "x": d_input * dt,
        "dt": d_input * u + (d_log * x["A"]).sum(-1),
        "A": np.einsum("btdn,btd->dn", d_log, dt),
        "B": np.einsum("btdn,btd->btn", d.pop("b"), dt * u),
        "C": np.einsum("btdn,btd->btn", h, d_y),
    }
    return np.einsum("btdn,btn->btd", h, C), final, grads | d


def _attention(x, d_outputs, d_state):
    grads = {n: np.zeros_like(a) for n, a in x.items() if a.dtype == float}
    outputs, final = np.zeros_like(d_outputs), np.zeros_like(d_state)
    for row, head in np.ndindex(final.shape[:2]):
        _one_head(x, row, head, outputs, final, d_outputs, d_state, grads)
    return outputs, final, grads


def _one_head(x, row, head, outputs, final, d_outputs, d_state, grads):
    key_head = head // (x["v"].shape[-2] // x["q"].shape[-2])
    factors = [(i,) for i in range(x["k"].shape[2])] if x["k"].ndim == 5 else [()]
    scale = x["q"].shape[-1] ** -0.5
    S = x["initial_state"][row, head] if "initial_state" in x else np.zeros(final.shape[2:])
    tape = []
    for t, reset in _real_tokens(x, row, x["q"].shape[1]):
        gate = np.exp(x["log_decay"][row, t, head]) if "log_decay" in x else 1.0
        gate = np.reshape(0 * gate if reset else gate, (-1, 1))
        old, states = 0 * S if reset else S, [gate * S]
        low_rank = (
            np.outer(x["b"][row, t, key_head], x["a"][row, t, key_head]) if "a" in x else None
        )
        for i in factors:
            S, k, u = states[-1], x["k"][row, t, *i, key_head], x["v"][row, t, *i, head]
            if "beta" in x:
                u = x["beta"][row, t, *i, head] * (u - k @ S)
            states.append(S + np.outer(k, u))
        S = states[-1] = states[-1] if low_rank is None else states[-1] + low_rank @ old
        outputs[row, t, head] = scale * x["q"][row, t, key_head] @ S
        tape.append((t, gate, states, old, reset))
    final[row, head], dS = S, d_state[row, head]

    for t, gate, states, old, reset in reversed(tape):
        d_out = scale * d_outputs[row, t, head]
        grads["q"][row, t, key_head] += states[-1] @ d_out
        dS = dS + np.outer(x["q"][row, t, key_head], d_out)
        for i, S in reversed(list(zip(factors, states, strict=False))):
            at_key, at_value = (row, t, *i, key_head), (row, t, *i, head)
            k, v = x["k"][at_key], x["v"][at_value]
            du = k @ dS
            if "beta" in x:
                beta, error = x["beta"][at_value], v - k @ S
                grads["beta"][at_value] = du @ error
                grads["v"][at_value] = beta * du
                grads["k"][at_key] += beta * (dS @ error - S @ du)
                dS = dS - beta * np.outer(k, du)
            else:
                grads["v"][at_value] = du
                grads["k"][at_key] += dS @ v
        if "log_decay" in x:
            by_channel = (dS * states[0]).sum(1)
            grads["log_decay"][row, t, head] = (
                by_channel if x["log_decay"].ndim == 4 else by_channel.sum()
            )
        through_low_rank = 0
        if "a" in x and not reset:
            a, b = x["a"][row, t, key_head], x["b"][row, t, key_head]
            grads["a"][row, t, key_head] += old @ (b @ dS)
            grads["b"][row, t, key_head] += dS @ (a @ old)
            through_low_rank = np.outer(a, b @ dS)
        dS = gate * dS + through_low_rank
    if "initial_state" in x:
        grads["initial_state"][row, head] = dS
