"""What a model can consult at query time, after arXiv:2607.14144, Section 6.3.

>>> config = {"model_type": "llama", "num_hidden_layers": 80, "hidden_size": 8192,
...           "num_attention_heads": 64, "num_key_value_heads": 8}
>>> access = from_config(config)
>>> access.kv_bytes_per_token, access.rho, access.access_class
(327680, Fraction(1, 1), 'pure-index')

Only `from_model` loads JAX, when it is called.
"""

from ssm_hybrid.access.arrays import from_model
from ssm_hybrid.access.reading import from_config
from ssm_hybrid.access.structure import Access, Layer, Size

__all__ = ["Access", "Layer", "Size", "from_config", "from_model"]
