"""Configs in each family's own fields: tiny ones to build, and the shapes of released models."""

TINY = {
    "vocab_size": 50,
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 5000,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
GROUPED = {"num_key_value_heads": 2, "intermediate_size": 16}
WIDE = GROUPED | {"head_dim": 12}  # not the hidden size over the heads
EXPERTS = {"num_experts_per_tok": 1, "moe_intermediate_size": 8}
LOCAL = EXPERTS | {"num_local_experts": 2}
SHARED = EXPERTS | {"num_experts": 2, "shared_expert_intermediate_size": 8}
ROUTED = EXPERTS | {"n_routed_experts": 2, "n_group": 1, "topk_group": 1}
WINDOW = {"sliding_window": 5}
QWEN = WINDOW | {"use_sliding_window": True, "max_window_layers": 2, "num_hidden_layers": 5}
LATENT = {"kv_lora_rank": 12, "q_lora_rank": 8, "qk_rope_head_dim": 4, "qk_nope_head_dim": 6}
LATENT |= {"v_head_dim": 10, "num_key_value_heads": 4, "intermediate_size": 16}
MAMBA = {"state_size": 5, "conv_kernel": 3, "expand": 3}
HYBRID = GROUPED | {"mamba_d_state": 5, "mamba_d_conv": 3, "mamba_expand": 3}
BAMBA = HYBRID | {"mamba_n_heads": 8, "mamba_n_groups": 2, "mamba_chunk_size": 8}
DELTA = WIDE | {"linear_key_head_dim": 6, "linear_value_head_dim": 10, "linear_conv_kernel_dim": 3}
DELTA |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
THIRD = {"num_hidden_layers": 4, "full_attention_interval": 3}
LISTED = {"num_hidden_layers": 3, "layer_types": ["linear_attention"] * 2 + ["full_attention"]}
GPT = {"hidden_size": None, "num_hidden_layers": None, "num_attention_heads": None}
GPT |= {"n_embd": 32, "n_layer": 2, "n_head": 4}

_TINY = [
    ("bloom", GPT | {"n_embd": None, "n_embed": 32}),
    ("gpt2", GPT),
    ("gptj", GPT | {"rotary_dim": 4}),
    ("gpt_bigcode", GPT | {"multi_query": True}),
    ("gpt_bigcode", GPT | {"multi_query": False}),
    ("gpt_neox", {"intermediate_size": 16}),
    ("opt", {"ffn_dim": 16}),
    ("falcon", {"multi_query": False}),
    ("falcon", {"new_decoder_architecture": True, "num_kv_heads": 2}),
    *((name, WIDE) for name in ("llama", "gemma", "glm4", "granite", "olmo2")),
    *((name, GROUPED) for name in ("cohere", "olmo", "phi", "stablelm")),
    ("olmoe", GROUPED | SHARED),
    ("granitemoe", GROUPED | LOCAL),
    ("glm4_moe", WIDE | ROUTED),
    ("minimax_m2", WIDE | LOCAL),
    ("deepseek_v2", LATENT | ROUTED),
    ("deepseek_v3", LATENT | ROUTED),
    (
        "longcat_flash",
        LATENT
        | {"num_hidden_layers": None, "num_layers": 2, "head_dim": 4, "n_routed_experts": 2}
        | {"zero_expert_num": 1, "moe_topk": 1, "expert_ffn_hidden_size": 8},
    ),
    *((name, WIDE | WINDOW) for name in ("mistral", "ministral", "starcoder2", "phi3")),
    ("mistral", GROUPED | {"sliding_window": None}),
    ("mixtral", WIDE | WINDOW | LOCAL),
    ("gemma2", WIDE | WINDOW | {"num_hidden_layers": 3}),
    ("gemma3_text", WIDE | WINDOW | {"num_hidden_layers": 7, "sliding_window_pattern": 3}),
    ("cohere2", GROUPED | WINDOW | {"num_hidden_layers": 7, "sliding_window_pattern": 3}),
    ("olmo3", GROUPED | WINDOW | {"num_hidden_layers": 5}),
    ("gpt_oss", WIDE | WINDOW | LOCAL | {"num_hidden_layers": 3}),
    (
        "llama4_text",
        WIDE
        | LOCAL
        | {"attention_chunk_size": 5, "num_hidden_layers": 4, "no_rope_layers": [1, 0, 0, 1]},
    ),
    ("smollm3", GROUPED | WINDOW | {"layer_types": ["sliding_attention", "full_attention"]}),
    ("qwen2", GROUPED | QWEN),
    ("qwen3", WIDE | QWEN),
    ("qwen2_moe", GROUPED | QWEN | SHARED),
    ("qwen3_moe", WIDE | QWEN | SHARED),
    ("mamba", MAMBA),
    ("falcon_mamba", MAMBA | {"intermediate_size": 40}),
    ("mamba2", MAMBA | {"num_heads": 8, "head_dim": 12, "n_groups": 2, "chunk_size": 8}),
    ("rwkv", {}),
    ("xlstm", {"hidden_size": 128, "num_heads": 2, "qk_dim_factor": 0.5, "v_dim_factor": 1.0}),
    (
        "jamba",
        HYBRID
        | {"num_hidden_layers": 5, "attn_layer_period": 3, "attn_layer_offset": 1}
        | {"num_experts": 2, "use_mamba_kernels": False},
    ),
    ("bamba", BAMBA | {"num_hidden_layers": 3, "attn_layer_indices": [1]}),
    ("falcon_h1", BAMBA | {"mamba_d_ssm": 16, "head_dim": 12}),
    ("granitemoehybrid", BAMBA | LOCAL | {"layer_types": ["mamba", "attention"]}),
    (
        "zamba2",
        HYBRID | {"layers_block_type": ["mamba", "hybrid"], "mamba_ngroups": 1, "chunk_size": 8},
    ),
    (
        "nemotron_h",
        WIDE
        | ROUTED
        | {"num_hidden_layers": 5, "hybrid_override_pattern": "M-*EM", "chunk_size": 8}
        | {"mamba_num_heads": 4, "mamba_head_dim": 6, "ssm_state_size": 5, "n_groups": 2}
        | {"conv_kernel": 3, "moe_shared_expert_intermediate_size": 8},
    ),
    ("qwen3_next", DELTA | THIRD | SHARED),
    ("qwen3_5_text", DELTA | THIRD),
    ("qwen3_5_moe_text", DELTA | THIRD | SHARED),
    ("olmo_hybrid", DELTA | LISTED),
    ("minimax", WIDE | LOCAL | LISTED),
    (
        "kimi_linear",
        LATENT
        | {"num_hidden_layers": 3, "first_k_dense_replace": 3}
        | {
            "linear_attn_config": {
                "full_attn_layers": [3],
                "kda_layers": [1, 2],
                "head_dim": 6,
                "num_heads": 2,
                "short_conv_kernel_size": 3,
            }
        },
    ),
    ("lfm2", GROUPED | {"num_hidden_layers": 3, "full_attn_idxs": [1], "conv_L_cache": 4}),
    ("lfm2_moe", GROUPED | {"layer_types": ["conv", "full_attention"], "conv_L_cache": 4}),
    (
        "recurrent_gemma",
        GROUPED
        | {"num_hidden_layers": 4, "block_types": ["recurrent", "recurrent", "attention"]}
        | {"attention_window_size": 5, "lru_width": 16, "conv1d_width": 3},
    ),
]


def _config(family, fields):
    """None removes one of the common fields; for any other, it is a JSON null."""
    merged = {"model_type": family} | TINY | fields
    return {k: v for k, v in merged.items() if v is not None or k not in GPT}


TINY_CONFIGS = [_config(*entry) for entry in _TINY]


def _shape(family, layers, width, heads, kv_heads, **fields):
    sizes = {"hidden_size": width, "num_attention_heads": heads, "num_key_value_heads": kv_heads}
    return {"model_type": family, "num_hidden_layers": layers} | sizes | fields


_MLA = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_nope_head_dim": 128, "v_head_dim": 128}
_GRANITE = {"mamba_expand": 2, "mamba_d_state": 128, "mamba_n_groups": 1, "mamba_d_conv": 4}
_KIMI_GLOBAL = [4, 8, 12, 16, 20, 24, 27]
LLAMA_70B = _shape("llama", 80, 8192, 64, 8)
DEEPSEEK_V3 = _shape("deepseek_v3", 61, 7168, 128, 128, **_MLA)
JAMBA_LARGE = _shape("jamba", 72, 8192, 64, 8, attn_layer_period=8, attn_layer_offset=4)
JAMBA_LARGE |= {"mamba_expand": 2, "mamba_d_state": 16, "mamba_d_conv": 4}

# The rows of the paper's Table 2: a config, its global layers, and the GiB for a million tokens.
TABLE_2 = {
    "Llama-3.1-70B": (LLAMA_70B, 80, 305),
    "Qwen3-32B": (_shape("qwen3", 64, 5120, 64, 8, head_dim=128, sliding_window=None), 64, 244),
    "Granite-4.0-Micro": (
        _shape("granitemoehybrid", 40, 2560, 40, 8, layer_types=["attention"] * 40),
        40,
        76,
    ),
    "DeepSeek-V3": (DEEPSEEK_V3, 61, 65),
    "LongCat-Flash": (
        {"model_type": "longcat_flash", "num_layers": 28, "hidden_size": 6144} | _MLA,
        56,
        60,
    ),
    "Command A": (
        _shape("cohere2", 64, 12288, 96, 8, sliding_window=4096, sliding_window_pattern=4),
        16,
        61,
    ),
    "MiniMax-01": (
        _shape("minimax", 80, 6144, 64, 8, head_dim=128)
        | {"layer_types": (["linear_attention"] * 7 + ["full_attention"]) * 10},
        10,
        38,
    ),
    "Nemotron-H-56B": (
        _shape("nemotron_h", 118, 8192, 64, 8, mamba_num_heads=256, mamba_head_dim=64)
        | {"hybrid_override_pattern": "M-M-M-M*-" + "M-M-M-M-M*-" * 9 + "M-" * 5}
        | {"ssm_state_size": 256, "n_groups": 8, "conv_kernel": 4},
        10,
        38,
    ),
    "Jamba-1.5-Large": (JAMBA_LARGE, 9, 34),
    "Qwen3-Next-80B": (
        _shape("qwen3_next", 48, 2048, 16, 2, head_dim=256, full_attention_interval=4)
        | {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "linear_conv_kernel_dim": 4}
        | {"linear_num_key_heads": 16, "linear_num_value_heads": 32},
        12,
        23,
    ),
    "Granite-4.0-H-Small": (
        _shape("granitemoehybrid", 40, 4096, 32, 8, **_GRANITE)
        | {"layer_types": (["mamba"] * 5 + ["attention"] + ["mamba"] * 4) * 4},
        4,
        15,
    ),
    "Kimi-Linear-48B": (
        _shape("kimi_linear", 27, 2304, 32, 32, **_MLA)
        | {
            "linear_attn_config": {
                "full_attn_layers": _KIMI_GLOBAL,
                "kda_layers": [n for n in range(1, 28) if n not in _KIMI_GLOBAL],
                "head_dim": 128,
                "num_heads": 32,
                "short_conv_kernel_size": 4,
            }
        },
        7,
        7,
    ),
}
