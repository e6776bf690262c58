"""The S5 study's delta arms in eager PyTorch, on the parameters of our own model."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from ssm_hybrid.model import Backbone


def delta_rule(q: Tensor, k: Tensor, v: Tensor, beta: Tensor, chunk: int) -> Tensor:
    """Chunked, on k [B, H, updates, K]. The queries follow the last update of each token."""
    factors, reads = k.shape[2] // q.shape[2], []
    state = k.new_zeros(*k.shape[:2], k.shape[3], v.shape[3])
    pieces = (x.split(chunk, dim=2) for x in (k, v, beta[..., None]))
    for q_, k_, v_, beta_ in zip(q.split(chunk // factors, dim=2), *pieces, strict=True):
        writes, targets = (beta_ * k_) @ k_.mT, beta_ * (v_ - k_ @ state if reads else v_)
        errors = torch.linalg.solve_triangular(writes, targets, upper=False, unitriangular=True)
        seen = torch.ones(writes.shape[2:]).tril()[factors - 1 :: factors]
        reads.append((q_ @ k_.mT * seen) @ errors + (q_ @ state if reads else 0))
        state = state + k_.mT @ errors
    return torch.cat(reads, dim=2)


def mix(spec: Any, p: dict, x: Tensor, chunk: int) -> Tensor:
    (B, T, width), H, n, taps = x.shape, spec.heads, spec.factors, p["convolution"]
    x = F.conv1d(F.pad(x.mT, (3, 0)), taps["kernel"].permute(2, 1, 0), taps["bias"], groups=width)
    sizes = [H * spec.key_size * m for m in (1, n)] + [H * spec.value_size * m for m in (n, 1)]
    q, k, v, gate, beta = (F.silu(x.mT) @ p["projections"]["kernel"]).split([*sizes, n * H], dim=2)
    q = F.normalize(q.reshape(B, T, H, -1), dim=3).transpose(1, 2)
    k = F.normalize(k.reshape(B, T * n, H, -1), dim=3).transpose(1, 2)
    beta = spec.beta_max * torch.sigmoid(beta + p["bias"]).reshape(B, T * n, H).mT
    read = delta_rule(q, k, v.reshape(B, T * n, H, -1).transpose(1, 2), beta, chunk)
    return (read.transpose(1, 2).flatten(2) * F.silu(gate)) @ p["output"]["kernel"]


def training_step(model: Backbone, params: Any, batch: Any, chunk: int) -> Callable[[], float]:
    """Each call takes one AdamW step on the batch, and returns the loss before it."""
    p = jax.tree.map(lambda x: torch.tensor(np.asarray(x), requires_grad=True), params)
    tokens, labels = (torch.tensor(np.asarray(x, np.int64)) for x in batch)
    optimizer = torch.optim.AdamW(jax.tree.leaves(p), lr=1e-4, weight_decay=0.01)

    def norm(x: Tensor, name: str) -> Tensor:
        return F.layer_norm(x, [model.width], p[name]["scale"], p[name]["bias"])

    def dense(x: Tensor, name: str) -> Tensor:
        return F.linear(x, p[name]["kernel"].T, p[name].get("bias"))

    def step() -> float:
        x = F.embedding(tokens, p["embedding"]["embedding"])
        for i, spec in enumerate(model.mixers):
            x = x + mix(spec, p[f"mixer{i}"], norm(x, f"mixer_norm{i}"), chunk)
            x = x + dense(F.gelu(dense(norm(x, f"mlp_norm{i}"), f"mlp_in{i}")), f"mlp_out{i}")
        loss = F.cross_entropy(dense(norm(x, "norm"), "head").flatten(0, 1), labels.flatten())
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(jax.tree.leaves(p), 1.0)
        optimizer.step()
        return loss.item()

    return step
