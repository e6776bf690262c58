"""flash-linear-attention's Triton kernels, with our arguments. Read from fla-core 0.6.2."""

import importlib
from typing import Any


def linear_scan(a: Any, b: Any) -> Any:
    return _ops("hgrn").fused_recurrent_hgrn(x=b, g=a.log())[0]


def linear_attention(q: Any, k: Any, v: Any) -> Any:
    return _ops("simple_gla").chunk_simple_gla(q=q, k=k, v=v)[0]


def chunked_delta_rule(q: Any, k: Any, v: Any, beta: Any, chunk_size: int) -> Any:
    return _ops("delta_rule").chunk_delta_rule(q=q, k=k, v=v, beta=beta, chunk_size=chunk_size)[0]


def gated_delta_rule(q: Any, k: Any, v: Any, beta: Any, log_decay: Any) -> Any:
    return _ops("gated_delta_rule").chunk_gated_delta_rule(q=q, k=k, v=v, g=log_decay, beta=beta)[0]


def recurrent_delta_rule(q: Any, k: Any, v: Any, beta: Any) -> Any:
    return _ops("delta_rule").fused_recurrent_delta_rule(q=q, k=k, v=v, beta=beta)[0]


def delta_product(q: Any, k: Any, v: Any, beta: Any) -> Any:
    factors = k.shape[2]
    k, v, beta = (x.flatten(1, 2) for x in (k, v, beta))  # it lays the factors out along time
    kernel = _ops("gated_delta_product").chunk_gated_delta_product
    return kernel(q=q, k=k, v=v, g=None, beta=beta, num_householder=factors)[0]


def _ops(family: str) -> Any:
    return importlib.import_module(f"fla.ops.{family}")
