"""The architectures that can be read from a transformers `config.json`."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from ssm_hybrid.access import caches, layouts, stacks
from ssm_hybrid.access.fields import Fields
from ssm_hybrid.access.layouts import BOTH, GLOBAL, INDEXED, STATE, WINDOW, Layout, every, uniform


@dataclasses.dataclass(frozen=True)
class Family:
    layout: Layout = dataclasses.field(default=uniform(GLOBAL))
    attention: Callable[[Fields], int] | None = caches.grouped
    state: Callable[[Fields], caches.State] | None = None
    window: str | None = None  # the field that holds its size
    # What transformers assumes for a field that a config leaves out.
    defaults: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    stack: stacks.Stack = stacks.alike
    follows: tuple[str, ...] = ()  # fields that are refused in any other family


def _dense(attention: Callable[[Fields], int] = caches.grouped, **defaults: Any) -> Family:
    return Family(attention=attention, defaults=defaults)


def _sliding(layout: Layout, window: str = "sliding_window", **defaults: Any) -> Family:
    return Family(layout, window=window, defaults=defaults)


def _recurrent(state: Callable[[Fields], caches.State], **defaults: Any) -> Family:
    return Family(uniform(STATE), None, state, defaults=defaults)


def _hybrid(layout: Layout, state: Callable[[Fields], caches.State], **defaults: Any) -> Family:
    return Family(layout, state=state, defaults=defaults)


def _qwen(layout: Layout, **defaults: Any) -> Family:
    unused = {"use_sliding_window": False, "sliding_window": 4096, "max_window_layers": 28}
    return _sliding(layouts.switched(layout), **(unused | defaults))  # type: ignore[arg-type]


def _gemma4(window: int) -> Family:
    return Family(
        every(6, WINDOW),
        window="sliding_window",
        defaults=_GEMMA | {"sliding_window": window, "global_head_dim": 512},
        stack=stacks.gemma4,
        follows=("num_kv_shared_layers", "per_layer_config", "use_bidirectional_attention"),
    )


def _sparse(*follows: str) -> Family:
    return Family(uniform(INDEXED), caches.latent, stack=stacks.sparse, follows=follows)


_GEMMA: dict[str, Any] = {"num_key_value_heads": 4, "head_dim": 256, "sliding_window": 4096}
_DELTA = every(4, STATE, "full_attention_interval")

FAMILIES: dict[str, Family] = {
    **dict.fromkeys(["bloom", "gpt2", "gpt_neox", "gptj", "opt"], _dense(caches.multi_head)),
    **dict.fromkeys(["cohere", "granite", "granitemoe", "llama", "phi"], _dense()),
    **dict.fromkeys(["olmo", "olmo2", "olmoe"], _dense()),
    "falcon": _dense(caches.falcon, multi_query=True, new_decoder_architecture=False),
    "gemma": _dense(num_key_value_heads=16, head_dim=256),
    "glm4": _dense(num_key_value_heads=2, head_dim=128),
    "glm4_moe": _dense(num_key_value_heads=8),
    "gpt_bigcode": _dense(caches.multi_query, multi_query=True),
    "minimax_m2": _dense(num_key_value_heads=8, head_dim=128),
    "qwen3_vl": _dense(num_key_value_heads=32, head_dim=128),
    "qwen3_vl_moe": _dense(num_key_value_heads=16),
    "stablelm": _dense(num_key_value_heads=32),
    # Latent attention
    **dict.fromkeys(["deepseek_v2", "deepseek_v3", "glm4_moe_lite"], _dense(caches.latent)),
    "longcat_flash": Family(layouts.longcat, caches.latent),
    # Latent attention to the tokens that an indexer picks
    "deepseek_v32": _sparse("index_topk"),
    "glm_moe_dsa": _sparse("index_topk", *stacks.INDEXER_SHARING),
    # Sliding windows, in some layers or in all
    "cohere2": _sliding(every(4, WINDOW, "sliding_window_pattern"), sliding_window=4096),
    "gemma2": _sliding(every(2, WINDOW), **_GEMMA),
    "gemma3": _sliding(every(6, WINDOW, "sliding_window_pattern"), num_attention_heads=8, **_GEMMA),
    "gemma4": _gemma4(512),
    "gemma4_unified": _gemma4(1024),
    "gpt_oss": _sliding(every(2, WINDOW), num_key_value_heads=8, head_dim=64, sliding_window=128),
    "llama4": _sliding(
        layouts.llama4,
        "attention_chunk_size",
        attention_chunk_size=8192,
        num_key_value_heads=8,
        head_dim=128,
    ),
    **dict.fromkeys(
        ["ministral", "mistral"],
        _sliding(layouts.windowed, num_key_value_heads=8, sliding_window=4096),
    ),
    "ministral3": _sliding(layouts.windowed, num_key_value_heads=8, head_dim=128),
    "mixtral": _sliding(layouts.windowed, num_key_value_heads=8),
    "olmo3": _sliding(every(4, WINDOW), sliding_window=4096),
    "phi3": _sliding(layouts.windowed),
    "qwen2": _qwen(layouts.qwen, num_key_value_heads=32),
    "qwen2_moe": _qwen(layouts.qwen2_moe, num_key_value_heads=16),
    **dict.fromkeys(
        ["qwen2_5_vl", "qwen2_vl"], _qwen(layouts.qwen, num_key_value_heads=8, max_window_layers=80)
    ),
    "qwen3": _qwen(layouts.qwen, num_key_value_heads=32, head_dim=128),
    "qwen3_moe": _qwen(layouts.windowed, num_key_value_heads=4),
    "smollm3": _sliding(layouts.listed, num_key_value_heads=4),
    "starcoder2": _sliding(layouts.windowed, num_key_value_heads=2),
    # Recurrent
    **dict.fromkeys(["falcon_mamba", "mamba"], _recurrent(caches.mamba, expand=2)),
    "mamba2": _recurrent(caches.mamba2, expand=2),
    "rwkv": _recurrent(caches.rwkv4),
    "xlstm": _recurrent(caches.xlstm),
    # Hybrid
    "bamba": _hybrid(layouts.indexed("attn_layer_indices"), caches.bamba, num_key_value_heads=8),
    "falcon_h1": _hybrid(uniform(BOTH), caches.bamba, num_key_value_heads=8, mamba_d_ssm=1024),
    "granitemoehybrid": _hybrid(layouts.listed, caches.bamba),
    "jamba": _hybrid(layouts.jamba, caches.jamba, num_key_value_heads=8),
    "kimi_linear": Family(layouts.kimi, caches.latent, caches.kimi_delta),
    **dict.fromkeys(
        ["lfm2", "lfm2_moe"],
        _hybrid(layouts.indexed("full_attn_idxs"), caches.short_convolution, num_key_value_heads=8),
    ),
    "minimax": _hybrid(layouts.minimax, caches.lightning, num_key_value_heads=8),
    "nemotron_h": _hybrid(
        layouts.nemotron_h, caches.nemotron_h, num_key_value_heads=8, head_dim=128
    ),
    "olmo_hybrid": _hybrid(layouts.listed, caches.gated_delta),
    "qwen3_5": _hybrid(_DELTA, caches.gated_delta, num_key_value_heads=4, head_dim=256),
    **dict.fromkeys(
        ["qwen3_5_moe", "qwen3_next"],
        _hybrid(_DELTA, caches.gated_delta, num_key_value_heads=2, head_dim=256),
    ),
    "recurrent_gemma": Family(
        layouts.griffin,
        state=caches.rg_lru,
        window="attention_window_size",
        defaults={"block_types": ["recurrent", "recurrent", "attention"]},
    ),
    "zamba2": Family(layouts.listed, caches.zamba2_attention, caches.zamba2),
}
