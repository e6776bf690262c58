"""Linear recurrences over time, exact on hard inputs. Only JAX is imported.

Each function maps a batch of sequences and an optional state to `(outputs, final state)`.
`ssm_hybrid.scan.reference` has their plain token-by-token forms.
"""

from ssm_hybrid.scan.affine import linear_scan, matrix_scan
from ssm_hybrid.scan.attention import delta_product, delta_rule, dplr_rule, linear_attention
from ssm_hybrid.scan.convolution import causal_conv
from ssm_hybrid.scan.selective import selective_scan

__all__ = [
    "causal_conv",
    "delta_product",
    "delta_rule",
    "dplr_rule",
    "linear_attention",
    "linear_scan",
    "matrix_scan",
    "selective_scan",
]
