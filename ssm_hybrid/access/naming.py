"""Which family a config describes, through a multimodal wrapper or another name."""

import re
from collections.abc import Mapping

from ssm_hybrid.access import caches
from ssm_hybrid.access.families import FAMILIES
from ssm_hybrid.access.fields import Fields

HEADS = "(lmhead)?model|for(causallm|conditionalgeneration|questionanswering|[a-z]+classification)"
TEXT_SECTIONS = ("text_config", "llm_config", "language_config")
# These ship code of their own, and transformers runs the same weights as the stock family.
COPIES = {"kimi_k2": "deepseek_v3", "minimax_m1": "minimax", "minimax_text_01": "minimax"}
# A nested config may hold only what differs from its class's defaults, as LLaVA's does.
_7B = {"hidden_size": 4096, "num_hidden_layers": 32, "num_attention_heads": 32}
NESTED_DEFAULTS = {"llama": _7B, "mistral": _7B}


def language_model(c: Fields) -> tuple[str, Fields]:
    """The family and the fields of the model that reads the text."""
    if not (section := next(filter(c.get, TEXT_SECTIONS), None)):
        return _family(c), c
    if c.get("is_encoder_decoder"):
        raise ValueError("a model with is_encoder_decoder keeps more than its text model's cache")
    text = c.section(section)
    if _declared(c) in FAMILIES:
        text = Fields({"model_type": _family(c)}, c.itemsize).replaced(text.values)
    try:
        name = _family(text)
    except ValueError as error:
        raise ValueError(f"in {section} of {c.get('model_type')!r}: {error}") from error
    return name, Fields(NESTED_DEFAULTS.get(name, {}), c.itemsize).replaced(text.values)


def _declared(c: Fields) -> str | None:
    return name.removesuffix("_text") if isinstance(name := c.get("model_type"), str) else None


def _family(c: Fields) -> str:
    if (declared := _declared(c)) is None:
        raise ValueError("the config has no model_type, so its architecture is unknown")
    classes = c.entries("architectures", str) if c.get("architectures") else []
    remote = c.get("auto_map") if isinstance(c.get("auto_map"), Mapping) else {}
    own = [str(path).split(".")[-1] for auto, path in remote.items() if "Model" in auto]
    if (name := COPIES.get(declared, declared)) not in FAMILIES:
        name = _original(c, classes, own)
    # Conversions to linear attention often keep the model_type of the dense model they came from.
    for built in (*classes, *own):
        if not _is_stock(built, name) and not (declared in COPIES and _is_stock(built, declared)):
            raise ValueError(f"unknown architecture {built!r}, which is not a stock {name}")
    return name


def _original(c: Fields, classes: list[str], own: list[str]) -> str:
    """The family of a renamed copy, which must leave the stock class as the only way to run it."""
    unknown = f"unknown architecture {c.get('model_type')!r}"
    if not (name := next((f for f in FAMILIES if classes and _is_stock(classes[0], f)), None)):
        raise ValueError(unknown)
    if own:
        raise ValueError(f"{unknown}: it names {classes[0]}, but auto_map runs code of its own")
    family = FAMILIES[name]
    mechanisms = {
        "mamba|ssm|linear_|conv(?!er)|attn_type": family.state,
        "window": family.window,
        "kv_lora": family.attention is caches.latent,
    }
    for pattern, present in mechanisms.items():
        if not present and (odd := [k for k in c.values if c.get(k) and re.search(pattern, k)]):
            raise ValueError(f"{unknown}: it names {classes[0]}, which has no {odd[0]!r}")
    return name


def _is_stock(built: str, name: str) -> bool:
    return bool(re.fullmatch(rf"{name.replace('_', '_?')}(text)?({HEADS})", built, re.IGNORECASE))
