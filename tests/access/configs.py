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
SPARSE = LATENT | ROUTED | {"index_head_dim": 6, "index_n_heads": 2, "index_topk": 4}
GEMMA4 = WIDE | WINDOW | {"global_head_dim": 16, "num_global_key_value_heads": 1}
GEMMA4 |= {"vocab_size_per_layer_input": 50, "hidden_size_per_layer_input": 4}
BORROWING = {"num_hidden_layers": 6, "num_kv_shared_layers": 2}
BORROWING |= {"layer_types": ["sliding_attention", "full_attention"] * 3}
MROPE = {"rope_parameters": {"rope_type": "default", "mrope_section": [2, 1, 1]}}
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
    ("glm4_moe_lite", LATENT | ROUTED),
    ("deepseek_v32", SPARSE),
    ("glm_moe_dsa", SPARSE | {"layer_types": ["deepseek_sparse_attention"] * 2}),
    ("glm_moe_dsa", SPARSE | {"indexer_types": ["full", "shared"]}),
    ("glm_moe_dsa", SPARSE | {"index_topk_pattern": "FSF", "num_hidden_layers": 3}),
    (
        "glm_moe_dsa",
        SPARSE | {"index_topk_freq": 3, "index_skip_topk_offset": 3, "num_hidden_layers": 7},
    ),
    (
        "longcat_flash",
        LATENT
        | {"num_hidden_layers": None, "num_layers": 2, "head_dim": 4, "n_routed_experts": 2}
        | {"zero_expert_num": 1, "moe_topk": 1, "expert_ffn_hidden_size": 8},
    ),
    *(
        (name, WIDE | WINDOW)
        for name in ("mistral", "ministral", "ministral3", "starcoder2", "phi3")
    ),
    ("mistral", GROUPED | {"sliding_window": None}),
    ("mixtral", WIDE | WINDOW | LOCAL),
    ("gemma2", WIDE | WINDOW | {"num_hidden_layers": 3}),
    ("gemma3_text", WIDE | WINDOW | {"num_hidden_layers": 7, "sliding_window_pattern": 3}),
    ("gemma4_text", GEMMA4 | BORROWING),
    ("gemma4_text", GEMMA4 | {"num_hidden_layers": 8, "attention_k_eq_v": True}),
    ("gemma4_unified_text", GEMMA4 | BORROWING | {"attention_k_eq_v": True}),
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
    *((name, GROUPED | QWEN | MROPE) for name in ("qwen2_vl_text", "qwen2_5_vl_text")),
    ("qwen3_vl_text", WIDE | MROPE),
    ("qwen3_vl_moe_text", WIDE | MROPE | SHARED),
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
TINY_BY_TYPE = {config["model_type"]: config for config in reversed(TINY_CONFIGS)}

_KIMI_K2 = TINY_BY_TYPE["deepseek_v3"] | {"model_type": "kimi_k2"}
_TOWER = {"hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 1}
_TOWER |= {"num_attention_heads": 2}
_QWEN_TOWER = {"hidden_size": 16, "intermediate_size": 8, "depth": 1, "num_heads": 2}
_QWEN_TOWER |= {"out_hidden_size": 32, "deepstack_visual_indexes": [0]}
TINY_MULTIMODAL = [
    {"model_type": name, "text_config": text, "vision_config": vision}
    for name, text, vision in [
        ("gemma4", TINY_BY_TYPE["gemma4_text"], None),
        ("kimi_k25", _KIMI_K2, _TOWER | {"hidden_size": 32}),
        ("llava", TINY_BY_TYPE["llama"], _TOWER),
        ("mistral3", TINY_BY_TYPE["ministral3"], _TOWER),
        ("qwen3_vl", TINY_BY_TYPE["qwen3_vl_text"], _QWEN_TOWER),
        ("qwen3_vl_moe", TINY_BY_TYPE["qwen3_vl_moe_text"], _QWEN_TOWER),
    ]
]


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

RECURRENT_GEMMA_2B = _shape("recurrent_gemma", 26, 2560, 10, 1, lru_width=2560, conv1d_width=4)
RECURRENT_GEMMA_2B |= {"_block_types": ["recurrent", "recurrent", "attention"]}
RECURRENT_GEMMA_2B |= {"attention_window_size": 2048}
DEEPSEEK_V32 = DEEPSEEK_V3 | {"model_type": "deepseek_v32"}
DEEPSEEK_V32 |= {"index_head_dim": 128, "index_topk": 2048}
KIMI_K2 = _shape("kimi_k2", 61, 7168, 64, 64, architectures=["DeepseekV3ForCausalLM"], **_MLA)
KIMI_K2 |= {"auto_map": {"AutoModelForCausalLM": "modeling_deepseek.DeepseekV3ForCausalLM"}}
MINIMAX_M1 = _shape("minimax_m1", 80, 6144, 64, 8, head_dim=128, sliding_window=None)
MINIMAX_M1 |= {"attn_type_list": ([0] * 7 + [1]) * 10, "architectures": ["MiniMaxM1ForCausalLM"]}
MINIMAX_M1 |= {"auto_map": {"AutoModelForCausalLM": "modeling_minimax_m1.MiniMaxM1ForCausalLM"}}
_GEMMA4_31B = _shape("gemma4_text", 60, 5376, 32, 16, head_dim=256, sliding_window=1024)
_GEMMA4_31B |= {"global_head_dim": 512, "num_global_key_value_heads": 4, "attention_k_eq_v": True}
_QWEN3_VL_8B = _shape("qwen3_vl_text", 36, 4096, 32, 8, head_dim=128)

# A config, and its bytes in bfloat16: for each token, in windows and in states.
RELEASED = {
    "RecurrentGemma-2B": (RECURRENT_GEMMA_2B, 0, 16_769_024, 460_800),
    "Gemma-4-31B": ({"model_type": "gemma4", "text_config": _GEMMA4_31B}, 81_920, 838_041_600, 0),
    "Qwen3-VL-8B": ({"model_type": "qwen3_vl", "text_config": _QWEN3_VL_8B}, 147_456, 0, 0),
    "DeepSeek-V3.2": (DEEPSEEK_V32, 85_888, 0, 0),
    "GLM-5": (DEEPSEEK_V32 | _shape("glm_moe_dsa", 78, 6144, 64, 64), 109_824, 0, 0),
    "Kimi-K2": (KIMI_K2, 70_272, 0, 0),
    "Kimi-K2.5": ({"model_type": "kimi_k25", "text_config": KIMI_K2}, 70_272, 0, 0),
    "MiniMax-M1": (MINIMAX_M1, 40_960, 0, 146_800_640),
}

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
