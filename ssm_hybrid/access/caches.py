"""What each kind of layer keeps, in the shapes and precisions of transformers' own caches.

The attention functions give the scalars cached for each token; the others give a layer's state.
"""

import math

from ssm_hybrid.access.fields import Fields
from ssm_hybrid.access.structure import Size

State = dict[str, Size]
FLOAT32 = 4  # most recurrences accumulate in it, whatever the model's precision


def multi_head(c: Fields) -> int:
    return 2 * c.width


def grouped(c: Fields) -> int:
    return 2 * c.size_or("num_key_value_heads", c.heads) * _head_size(c)


def multi_query(c: Fields) -> int:
    return 2 * (1 if c.flag("multi_query") else c.heads) * (c.width // c.heads)


def falcon(c: Fields) -> int:
    if c.flag("new_decoder_architecture"):
        return 2 * c.size_or("num_kv_heads", c.heads) * (c.width // c.heads)
    return multi_query(c)


def zamba2_attention(c: Fields) -> int:
    """It reads the residual stream joined to the embedding, so its heads are twice as wide."""
    return 2 * c.size_or("num_key_value_heads", c.heads) * (2 * c.width // c.heads)


def latent(c: Fields) -> int:
    return c.size("kv_lora_rank") + c.size("qk_rope_head_dim", least=0)


def mamba(c: Fields) -> State:
    inner = c.size_or("intermediate_size", c.scaled_width("expand"))
    return _convolved(c, inner * c.size("state_size"), inner * c.size("conv_kernel"))


def jamba(c: Fields) -> State:
    inner = c.scaled_width("mamba_expand")
    return _convolved(c, inner * c.size("mamba_d_state"), inner * c.size("mamba_d_conv"))


def mamba2(c: Fields) -> State:
    return _mamba2(c, c.scaled_width("expand"), "state_size", "n_groups", "conv_kernel")


def bamba(c: Fields) -> State:
    inner = c.size_or("mamba_d_ssm", c.scaled_width("mamba_expand"))
    return _mamba2(c, inner, "mamba_d_state", "mamba_n_groups", "mamba_d_conv")


def zamba2(c: Fields) -> State:
    inner = c.scaled_width("mamba_expand")
    return _mamba2(c, inner, "mamba_d_state", "mamba_ngroups", "mamba_d_conv")


def nemotron_h(c: Fields) -> State:
    inner = c.size("mamba_num_heads") * c.size("mamba_head_dim")
    groups = "mamba_n_groups" if c.get("mamba_n_groups") else "n_groups"
    kernel = "mamba_d_conv" if c.get("mamba_d_conv") else "conv_kernel"
    return _mamba2(c, inner, "ssm_state_size", groups, kernel)


def gated_delta(c: Fields) -> State:
    key, kernel = c.size("linear_key_head_dim"), c.size("linear_conv_kernel_dim")
    values = c.size("linear_num_value_heads") * c.size("linear_value_head_dim")
    return _convolved(c, key * values, (2 * c.size("linear_num_key_heads") * key + values) * kernel)


def kimi_delta(c: Fields) -> State:
    names = "linear_num_heads", "linear_head_dim", "linear_conv_kernel_dim"
    if c.get("linear_attn_config"):
        c = c.section("linear_attn_config")
        names = "num_heads", "head_dim", "short_conv_kernel_size"
    heads, size, kernel = map(c.size, names)
    return _convolved(c, heads * size**2, 3 * heads * size * kernel)


def lightning(c: Fields) -> State:
    return {"recurrence": Size(c.heads * _head_size(c) ** 2, c.itemsize)}


def short_convolution(c: Fields) -> State:
    return {"convolution": Size(c.width * c.size("conv_L_cache"), c.itemsize)}


def rg_lru(c: Fields) -> State:
    width = c.size_or("lru_width", c.width)
    return _convolved(c, width, width * (c.size("conv1d_width") - 1))


def rwkv4(c: Fields) -> State:
    """A numerator, a denominator and their exponent; and the last input of each sublayer."""
    inner = c.size_or("attention_hidden_size", c.width)
    return {"recurrence": Size(3 * inner, FLOAT32), "shift": Size(2 * c.width, c.itemsize)}


def xlstm(c: Fields) -> State:
    heads = c.size("num_heads")
    key, value = (
        64 * math.ceil(c.scaled_width(factor) / 64) // heads
        for factor in ("qk_dim_factor", "v_dim_factor")
    )
    return {"recurrence": Size(heads * (key * value + key + 1), c.itemsize)}


def _head_size(c: Fields) -> int:
    return c.size_or("head_dim", c.width // c.heads)


def _mamba2(c: Fields, inner: int, state: str, groups: str, kernel: str) -> State:
    convolved = inner + 2 * c.size(groups) * c.size(state)  # x, B and C
    return _convolved(c, inner * c.size(state), convolved * c.size(kernel))


def _convolved(c: Fields, recurrence: int, convolution: int) -> State:
    return {"recurrence": Size(recurrence, FLOAT32), "convolution": Size(convolution, c.itemsize)}
