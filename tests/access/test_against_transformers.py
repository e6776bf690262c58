"""Field meanings against transformers' config classes, and sizes against its live caches."""

import json

import pytest
from huggingface_hub.errors import StrictDataclassError

from ssm_hybrid.access import from_config
from ssm_hybrid.access.families import FAMILIES
from tests.access.configs import TABLE_2, TINY, TINY_BY_TYPE, TINY_CONFIGS, TINY_MULTIMODAL

pytestmark = pytest.mark.xdist_group("transformers")
every_family = pytest.mark.parametrize("config", TINY_CONFIGS, ids=lambda c: c["model_type"])


def parsed(transformers, config):
    return transformers.AutoConfig.for_model(**json.loads(json.dumps(config)))


def saved(transformers, config):
    """The config as transformers writes it, with every default and derived field filled in."""
    return json.loads(parsed(transformers, config).to_json_string(use_diff=False))


def tensor_bytes(held):
    """The bytes of every floating-point tensor that a cache holds, wherever it keeps them."""
    if hasattr(held, "nbytes"):
        return held.nbytes if held.is_floating_point() else 0
    if isinstance(held, dict | list | tuple):
        return sum(map(tensor_bytes, held.values() if isinstance(held, dict) else held))
    return tensor_bytes(vars(held)) if type(held).__name__.endswith(("Cache", "Layer")) else 0


def live_bytes(transformers, model, length):
    import torch

    tokens = torch.full((1, length), 3)
    outputs = "logits", "last_hidden_state"
    with torch.no_grad():
        if model.config.model_type != "recurrent_gemma":
            return tensor_bytes(dict(model(tokens, use_cache=True)) | dict.fromkeys(outputs))
        # It returns no cache, and keeps its recurrent states in its modules.
        model(
            tokens, use_cache=True, cache=(cache := transformers.DynamicCache(config=model.config))
        )
        names = "conv1d_state", "recurrent_states"
        return tensor_bytes([cache, [getattr(m, n, None) for m in model.modules() for n in names]])


def assert_same_cache(transformers, config, model):
    for length in (3, 11):  # inside the windows, and past them
        live = live_bytes(transformers, model.eval(), length)
        assert from_config(config).cache_bytes(length) == live


def test_every_family_has_a_tiny_model():
    assert {config["model_type"].removesuffix("_text") for config in TINY_CONFIGS} == set(FAMILIES)


@every_family
def test_the_formula_equals_the_live_cache(transformers, config):
    # The text models of Qwen-VL have no head of their own.
    headless = "_vl" in config["model_type"]
    auto = transformers.AutoModel if headless else transformers.AutoModelForCausalLM
    model = auto.from_config(parsed(transformers, config), dtype="bfloat16")
    assert_same_cache(transformers, config | {"architectures": [type(model).__name__]}, model)


@pytest.mark.parametrize("config", TINY_MULTIMODAL, ids=lambda c: c["model_type"])
def test_a_multimodal_model_keeps_what_its_text_model_does(transformers, config):
    build = transformers.AutoModelForImageTextToText.from_config
    model = build(parsed(transformers, config), dtype="bfloat16")
    assert_same_cache(transformers, config | {"architectures": [type(model).__name__]}, model)
    assert from_config(saved(transformers, config)) == from_config(config)


@pytest.mark.parametrize(
    ("family", "copy"),
    [
        ("deepseek_v3", {"model_type": "kimi_k2"}),
        ("minimax", {"model_type": "minimax_m1", "layer_types": None, "attn_type_list": [0, 0, 1]}),
    ],
)
def test_a_copy_keeps_what_the_stock_class_does(transformers, family, copy):
    build = transformers.AutoModelForCausalLM.from_config
    model = build(parsed(transformers, TINY_BY_TYPE[family]), dtype="bfloat16")
    assert_same_cache(transformers, TINY_BY_TYPE[family] | copy, model)


@pytest.mark.parametrize("family", ["jamba", "rwkv"])
def test_the_formula_follows_the_precision(transformers, family):
    (config,) = (config for config in TINY_CONFIGS if config["model_type"] == family)
    model = transformers.AutoModelForCausalLM.from_config(parsed(transformers, config)).eval()
    assert from_config(config, "float32").cache_bytes(7) == live_bytes(transformers, model, 7)


@every_family
def test_a_missing_field_is_refused_or_gets_the_default_of_transformers(transformers, config):
    assert from_config(config) == from_config(saved(transformers, config))
    for name in config.keys() - {"model_type"} - (TINY.keys() - {"num_attention_heads"}):
        partial = {key: value for key, value in config.items() if key != name}
        try:
            ours, theirs = from_config(partial), saved(transformers, partial)
        except (ValueError, StrictDataclassError):  # one of the two refuses it
            continue
        assert ours == from_config(theirs), name


@pytest.mark.parametrize("name", TABLE_2)
def test_table_2_is_the_same_after_transformers_has_read_it(transformers, name):
    config = TABLE_2[name][0]
    assert from_config(saved(transformers, config)) == from_config(config)
