"""The architectures that can be read from a transformers `config.json`."""

import dataclasses
import re
from collections.abc import Callable, Mapping
from typing import Any

from ssm_hybrid.access import caches, layouts
from ssm_hybrid.access.fields import MAX_LAYERS, Fields
from ssm_hybrid.access.layouts import BOTH, GLOBAL, NEITHER, STATE, WINDOW, Layout, every, uniform
from ssm_hybrid.access.structure import Access, Layer

ITEMSIZES = {"bfloat16": 2, "float16": 2, "float32": 4, "float8": 1}
HEADS = "(lmhead)?model|for(causallm|conditionalgeneration|questionanswering|[a-z]+classification)"
# These change what any family caches, in ways that no formula here follows.
UNSUPPORTED = (
    "add_cross_attention",
    "is_encoder_decoder",
    "kv_sharing_modes",
    "num_kv_shared_layers",
    "per_layer_config",
    "use_bidirectional_attention",
)


@dataclasses.dataclass(frozen=True)
class Family:
    layout: Layout = dataclasses.field(default=uniform(GLOBAL))
    attention: Callable[[Fields], int] | None = caches.grouped
    state: Callable[[Fields], caches.State] | None = None
    window: str | None = None  # the field that holds its size
    # What transformers assumes for a field that a config leaves out.
    defaults: Mapping[str, Any] = dataclasses.field(default_factory=dict)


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
    return _sliding(layouts.switched(layout), **(defaults | unused))  # type: ignore[arg-type]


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
    "stablelm": _dense(num_key_value_heads=32),
    # Latent attention
    **dict.fromkeys(["deepseek_v2", "deepseek_v3"], _dense(caches.latent)),
    "longcat_flash": Family(layouts.longcat, caches.latent),
    # Sliding windows, in some layers or in all
    "cohere2": _sliding(every(4, WINDOW, "sliding_window_pattern"), sliding_window=4096),
    "gemma2": _sliding(every(2, WINDOW), **_GEMMA),
    "gemma3": _sliding(every(6, WINDOW, "sliding_window_pattern"), num_attention_heads=8, **_GEMMA),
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
    "mixtral": _sliding(layouts.windowed, num_key_value_heads=8),
    "olmo3": _sliding(every(4, WINDOW), sliding_window=4096),
    "phi3": _sliding(layouts.windowed),
    "qwen2": _qwen(layouts.qwen, num_key_value_heads=32),
    "qwen2_moe": _qwen(layouts.qwen2_moe, num_key_value_heads=16),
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
    "minimax": _hybrid(layouts.listed, caches.lightning, num_key_value_heads=8),
    "nemotron_h": _hybrid(
        layouts.nemotron_h, caches.nemotron_h, num_key_value_heads=8, head_dim=128
    ),
    "olmo_hybrid": _hybrid(layouts.listed, caches.gated_delta),
    "qwen3_5": _hybrid(_DELTA, caches.gated_delta, num_key_value_heads=4, head_dim=256),
    **dict.fromkeys(
        ["qwen3_5_moe", "qwen3_next"],
        _hybrid(_DELTA, caches.gated_delta, num_key_value_heads=2, head_dim=256),
    ),
    "recurrent_gemma": Family(layouts.griffin, state=caches.rg_lru, window="attention_window_size"),
    "zamba2": Family(layouts.listed, caches.zamba2_attention, caches.zamba2),
}


def from_config(config: Mapping[str, Any], dtype: str = "bfloat16") -> Access:
    """The access structure of a parsed `config.json`, served in `dtype`.

    What is unknown or incomplete is a ValueError, never a guess.
    """
    if dtype not in ITEMSIZES:
        raise ValueError(f"dtype must be one of {', '.join(ITEMSIZES)}, not {dtype!r}")
    name, given = _architecture(config), Fields(config, ITEMSIZES[dtype])
    if config.get("text_config"):  # the language model of a multimodal one
        given = given.section("text_config")
        name = _architecture({"model_type": name, **given.values})
    family = FAMILIES[name]
    c = Fields({**family.defaults, **given.values}, given.itemsize)
    ignored = (*UNSUPPORTED, *([] if family.window else ["sliding_window"]))
    if unsupported := [field for field in ignored if c.get(field)]:
        raise ValueError(f"{name} with {unsupported[0]} is not an architecture that can be read")
    kinds = _layer_kinds(family, c)
    layers = {kind: _layer(name, family, kind, c) for kind in dict.fromkeys(kinds)}
    return Access(name, [layers[kind] for kind in kinds])


def _architecture(config: Mapping[str, Any]) -> str:
    if not isinstance(declared := config.get("model_type"), str):
        raise ValueError("the config has no model_type, so its architecture is unknown")
    if (name := declared.removesuffix("_text")) not in FAMILIES:
        raise ValueError(f"unknown architecture {declared!r}")
    # Conversions to linear attention often keep the model_type of the dense model they came from.
    stock = rf"{name.replace('_', '_?')}(text)?({HEADS})"
    classes = Fields(config, 0).entries("architectures", str) if config.get("architectures") else []
    if isinstance(remote := config.get("auto_map"), Mapping):
        classes = [*classes, *(str(v).split(".")[-1] for k, v in remote.items() if "Model" in k)]
    for built in classes:
        if not re.fullmatch(stock, built, re.IGNORECASE):
            raise ValueError(f"unknown architecture {built!r}, which is not a stock {name}")
    return name


def _layer_kinds(family: Family, c: Fields) -> list[str]:
    lists = [field for field in ("layer_types", "layers_block_type") if c.get(field) is not None]
    kinds = c.entries(lists[0], str) if lists else family.layout(c)
    if not 1 <= len(kinds) <= MAX_LAYERS:
        raise ValueError(f"a model must have 1 to {MAX_LAYERS} layers, not {len(kinds)}")
    if lists and c.get("num_hidden_layers") is not None and len(kinds) != c.depth:
        raise ValueError(f"{lists[0]} has {len(kinds)} entries for {c.depth} layers")
    return [layouts.SYNONYMS.get(kind, kind) for kind in kinds]


def _layer(name: str, family: Family, kind: str, c: Fields) -> Layer:
    if kind == NEITHER:
        return Layer()
    if kind == STATE and family.state:
        return Layer(family.state(c))
    if family.attention:
        token_bytes = family.attention(c) * c.itemsize
        if not token_bytes:
            raise ValueError(f"{c.heads} attention heads do not fit a hidden size of {c.width}")
        if kind == GLOBAL:
            return Layer(token_bytes=token_bytes)
        if kind == BOTH and family.state:
            return Layer(family.state(c), token_bytes)
        if kind == WINDOW and family.window:
            window = c.size(family.window, least=2)
            if window >= c.size_or("max_position_embeddings", window + 1):
                return Layer(token_bytes=token_bytes)  # it never slides, as in Phi-3-128k
            # The window includes the current token, which needs no cache.
            return Layer(window_bytes=(window - 1) * token_bytes, window_token_bytes=token_bytes)
    raise ValueError(f"unknown kind of layer for {name}: {kind!r}")
