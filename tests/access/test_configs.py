import dataclasses
import json
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ssm_hybrid.access import Access, from_config
from statelab.launch.errors import InputError
from tests.access.configs import (
    DEEPSEEK_V3,
    DEEPSEEK_V32,
    JAMBA_LARGE,
    KIMI_K2,
    LLAMA_70B,
    MINIMAX_M1,
    RECURRENT_GEMMA_2B,
    RELEASED,
    TABLE_2,
    TINY_CONFIGS,
    TINY_MULTIMODAL,
)
from tests.access.configs import TINY_BY_TYPE as TINY

RENAMED = LLAMA_70B | {"model_type": "alpaca", "architectures": ["LlamaForCausalLM"]}


@pytest.mark.parametrize("name", TABLE_2)
def test_table_2(name):
    config, global_layers, gib = TABLE_2[name]
    summary = from_config(config).summary()
    assert summary["global_layers"] == global_layers
    # The paper rounds to the nearest GiB, except that it prints Kimi-Linear's 7.51 as 7.
    assert summary["kv_gib_per_million_tokens"] == pytest.approx(gib, abs=0.52)


@pytest.mark.parametrize("name", RELEASED)
def test_released_shapes(name):
    config, *expected = RELEASED[name]
    access = from_config(config)
    assert [access.kv_bytes_per_token, access.window_bytes, access.state_bytes] == expected
    assert Access.from_dict(json.loads(json.dumps(dataclasses.asdict(access)))) == access


def test_a_private_spelling_beats_the_default_and_yields_to_the_public_one():
    config = RECURRENT_GEMMA_2B | {"_block_types": ["recurrent"]}
    assert from_config(config).window_bytes == 0
    assert from_config(config | {"block_types": ["attention"]}).state_bytes == 0


def test_sparse_attention_reads_every_indexer_key_and_few_latents():
    access = from_config(DEEPSEEK_V32)
    assert access.read_bytes(2048) == access.cache_bytes(2048)
    assert access.summary(10_000)["read_bytes_per_token"] == 61 * 2 * (10_000 * 128 + 2048 * 576)


def test_a_borrowed_cache_counts_once():
    assert from_config(TINY["gemma4_text"]).summary()["rho"] == 2 / 6


def test_bytes_a_token():
    assert from_config(LLAMA_70B).kv_bytes_per_token == 327_680
    assert from_config(LLAMA_70B, "float8").kv_bytes_per_token == 163_840
    assert from_config(DEEPSEEK_V3).kv_bytes_per_token == 61 * (512 + 64) * 2


@pytest.mark.parametrize(
    ("family", "access_class", "rho"),
    [
        ("llama", "pure-index", 1),
        ("deepseek_v3", "pure-index", 1),
        ("gemma2", "pure-index", 1 / 3),
        ("mistral", "local-index", 0),
        ("recurrent_gemma", "local-index", 0),
        ("mamba", "pure-compressive", 0),
        ("rwkv", "pure-compressive", 0),
        ("jamba", "access-complete", 2 / 5),
        ("nemotron_h", "access-complete", 1 / 5),
        ("falcon_h1", "access-complete", 1),
    ],
)
def test_classes(family, access_class, rho):
    summary = from_config(TINY[family]).summary()
    assert (summary["access_class"], summary["rho"]) == (access_class, rho)
    assert (summary["floor_load"] is None) == (rho > 0)


@pytest.mark.parametrize("family", ["mamba", "mistral", "recurrent_gemma"])
def test_the_floor_binds_once_the_load_exceeds_all_that_is_kept(family):
    access = from_config(TINY[family])
    load = access.floor_load(bits=13)
    assert 13 * load <= 8 * access.cache_bytes(10**9) < 13 * (load + 1)


def test_a_window_that_spans_the_whole_context_is_global():
    phi = TINY["phi3"] | {"sliding_window": 262_144, "max_position_embeddings": 131_072}
    assert from_config(phi).rho == 1
    assert from_config(phi | {"sliding_window": 2047}).rho == 0


def test_a_multimodal_config_gives_its_language_model():
    text = {"model_type": "gemma3_text", "hidden_size": 2560, "num_hidden_layers": 34}
    config = {"model_type": "gemma3", "architectures": ["Gemma3ForConditionalGeneration"]}
    access = from_config(config | {"text_config": text | {"sliding_window": 1024}})
    assert (access.global_layers, access.kv_bytes_per_token) == (5, 5 * 2 * 4 * 256 * 2)


@pytest.mark.parametrize("section", ["text_config", "llm_config", "language_config"])
def test_any_wrapper_gives_its_language_model(section):
    wrapper = {"model_type": "seer", "architectures": ["SeerChatModel"], "hidden_size": 64}
    assert from_config(wrapper | {section: LLAMA_70B}) == from_config(LLAMA_70B)


def test_a_nested_llama_may_leave_out_its_default_sizes():
    access = from_config({"model_type": "llava", "text_config": {"model_type": "llama"}})
    assert access.kv_bytes_per_token == 32 * 2 * 4096 * 2


def test_a_renamed_copy_counts_as_its_original():
    assert from_config(RENAMED) == from_config(LLAMA_70B)
    assert from_config(KIMI_K2).architecture == "deepseek_v3"
    assert from_config(MINIMAX_M1) == from_config(TABLE_2["MiniMax-01"][0])


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (RENAMED | {"auto_map": {"AutoModel": "own.LlamaModel"}}, "'alpaca'.*code of its own"),
        (RENAMED | {"architectures": ["AlpacaForCausalLM"]}, "'alpaca'"),
        (RENAMED | {"architectures": ["LlamaModel", "MambaModel"]}, "MambaModel"),
        *((RENAMED | {key: 16}, key) for key in ("mamba_d_state", "window_size", "kv_lora_rank")),
        (KIMI_K2 | {"architectures": ["KimiLinearForCausalLM"]}, "KimiLinear"),
        (KIMI_K2 | {"index_topk": 2048}, "index_topk"),
        (MINIMAX_M1 | {"attn_type_list": [2] * 80}, "list of 0 or 1"),
        (MINIMAX_M1 | {"attn_type_list": [0, 1]}, "2 entries for 80 layers"),
        (DEEPSEEK_V32 | {"index_topk_freq": 4}, "index_topk_freq"),
        (DEEPSEEK_V32 | {"layer_types": ["sliding_attention"] * 61}, "sliding_attention"),
        (TINY["gemma4_text"] | {"use_bidirectional_attention": "all"}, "encoder"),
        (TINY["gemma4_text"] | {"num_kv_shared_layers": 5}, "no cache of its kind"),
        (TINY["gemma4_text"] | {"per_layer_config": {"1": {"skip": ["attention"]}}}, "skip"),
        (TINY["gemma4_text"] | {"per_layer_config": {"6": {}}}, "no layer of 6"),
        ({"model_type": "mllama", "text_config": {"model_type": "mllama_text_model"}}, "mllama"),
        ({"model_type": "seer", "text_config": {"hidden_size": 8}}, "'seer'.*no model_type"),
        ({"text_config": LLAMA_70B, "is_encoder_decoder": True}, "is_encoder_decoder"),
    ],
)
def test_what_cannot_be_shown_to_be_a_known_model_is_refused(config, cause):
    with pytest.raises(ValueError, match=cause):
        from_config(config)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        *(({"model_type": name}, name) for name in ("phi4flash", "jet_nemotron", "yoco", "bert")),
        ({"model_type": None}, "no model_type"),
        ({"architectures": ["RWKV6LlamaForCausalLM"]}, "RWKV6LlamaForCausalLM"),
        ({"text_config": {"model_type": "hymba"}}, "hymba"),
        ({"layer_types": ["linear_attention"] * 80}, "linear_attention"),
        ({"layer_types": ["indexed_attention"] * 80}, "indexed_attention"),
        ({"layer_types": ["full_attention"]}, "1 entries for 80 layers"),
        ({"num_kv_shared_layers": 20}, "num_kv_shared_layers"),
        ({"hidden_size": None}, "lacks hidden_size"),
        ({"hidden_size": 8}, "do not fit"),
        ({"num_key_value_heads": "8"}, "num_key_value_heads"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers"),
        ({"num_attention_heads": 0}, "num_attention_heads"),
    ],
)
def test_what_is_unknown_is_refused_by_name(change, cause):
    with pytest.raises(ValueError, match=cause):
        from_config(LLAMA_70B | change)


@settings(derandomize=True, max_examples=200, deadline=None, database=None)
@given(st.data())
def test_a_damaged_field_gives_a_value_error_or_a_sound_answer(data):
    config = data.draw(st.sampled_from([*TINY_CONFIGS, *TINY_MULTIMODAL, RENAMED, MINIMAX_M1]))
    odd = [None, -1, 0, 1.5, 10**30, float("nan"), float("inf"), True, "", "x", [], [[]], [9], {}]
    damage = {data.draw(st.sampled_from(sorted(config))): data.draw(st.sampled_from(odd))}
    try:
        access = from_config(config | damage)
    except ValueError:
        return
    assert access.cache_bytes(100) > 0


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, config in {"llama": LLAMA_70B, "jamba": JAMBA_LARGE}.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / "config.json").write_text(json.dumps(config))
    return tmp_path


def test_the_command_reads_a_config_without_a_framework(folder):
    code = """
import sys
from statelab.cli import statelab
statelab(["access", "llama", "jamba"], standalone_mode=False)
assert not {"jax", "flax", "torch", "transformers"} & set(sys.modules)
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert "327,680" in done.stdout
    assert "305.2 GiB" in done.stdout
    assert "Census of the 1 of 2 models" in done.stdout


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_options_and_encodings(folder, command, encoding):
    (folder / "saved.json").write_text(json.dumps(LLAMA_70B), encoding=encoding)
    result = command("access", "saved.json", "--json", "--dtype", "float32", "--length", 10)
    (model,) = json.loads(result.stdout)["models"]
    assert (model["kv_bytes_per_token"], model["read_bytes_per_token"]) == (655_360, 6_553_600)


def test_repeats_count_once_and_a_refusal_spares_the_rest(folder, command):
    (folder / "new.json").write_text('{"model_type": "yoco"}')
    result = command("access", "jamba", "./jamba/config.json", "new.json", "llama", "--json")
    content = json.loads(result.stdout)
    assert [model["model"] for model in content["models"]] == ["jamba", "llama"]
    assert content["refused"] == {"new.json": "unknown architecture 'yoco'"}
    assert content["census"]["hybrids"] == 1
    assert isinstance(result.exception, InputError)


@pytest.mark.parametrize(
    ("source", "content", "cause"),
    [
        ("absent.json", None, "no such file"),
        ("no/such/folder", None, "neither a path nor a hub name"),
        (".", None, "has no config.json"),
        ("cut.json", '{"model_type": ', "not valid JSON"),
        ("list.json", "[1]", "not a list"),
    ],
)
def test_bad_sources(folder, command, source, content, cause):
    if content:
        (folder / source).write_text(content)
    error = command("access", source).exception
    assert isinstance(error, InputError)
    assert cause in str(error)


def test_a_name_on_the_hub(command):
    (model,) = json.loads(command("access", "EleutherAI/pythia-70m", "--json").stdout)["models"]
    assert model["kv_bytes_per_token"] == 2 * 6 * 512 * 2


@pytest.mark.parametrize(
    ("changed", "name"),
    [
        ({"auto_map": {"AutoModelForCausalLM": "own.LinearLlamaForCausalLM"}}, "LinearLlama"),
        ({"architectures": ["LlamaForMambaCausalLM"]}, "LlamaForMamba"),
        ({"sliding_window": 128}, "sliding_window"),
    ],
)
def test_a_conversion_that_keeps_its_model_type_is_refused(changed, name):
    with pytest.raises(ValueError, match=name):
        from_config(LLAMA_70B | changed)
