import json
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ssm_hybrid.access import from_config
from statelab.launch.errors import InputError
from tests.access.configs import DEEPSEEK_V3, JAMBA_LARGE, LLAMA_70B, TABLE_2, TINY_CONFIGS

TINY = {config["model_type"]: config for config in reversed(TINY_CONFIGS)}


@pytest.mark.parametrize("name", TABLE_2)
def test_table_2(name):
    config, global_layers, gib = TABLE_2[name]
    summary = from_config(config).summary()
    assert summary["global_layers"] == global_layers
    # The paper rounds to the nearest GiB, except that it prints Kimi-Linear's 7.51 as 7.
    assert summary["kv_gib_per_million_tokens"] == pytest.approx(gib, abs=0.52)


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
    config = data.draw(st.sampled_from(TINY_CONFIGS))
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
