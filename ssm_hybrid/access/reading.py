"""The access structure of a transformers `config.json`."""

import functools
from collections.abc import Mapping
from typing import Any

from ssm_hybrid.access import layouts, stacks
from ssm_hybrid.access.families import FAMILIES, Family
from ssm_hybrid.access.fields import MAX_LAYERS, Fields
from ssm_hybrid.access.layouts import BOTH, GLOBAL, NEITHER, STATE, WINDOW
from ssm_hybrid.access.naming import language_model
from ssm_hybrid.access.structure import Access, Layer

ITEMSIZES = {"bfloat16": 2, "float16": 2, "float32": 4, "float8": 1}
# These change what any family caches or reads, so they are refused unless it `follows` them.
UNSUPPORTED = (
    "add_cross_attention",
    "index_topk",
    "is_encoder_decoder",
    "kv_sharing_modes",
    "num_kv_shared_layers",
    "per_layer_config",
    "use_bidirectional_attention",
    *stacks.INDEXER_SHARING,
)


def from_config(config: Mapping[str, Any], dtype: str = "bfloat16") -> Access:
    """The access structure of a parsed `config.json`, served in `dtype`.

    What is unknown or incomplete is a ValueError, never a guess.
    """
    if dtype not in ITEMSIZES:
        raise ValueError(f"dtype must be one of {', '.join(ITEMSIZES)}, not {dtype!r}")
    name, given = language_model(Fields(config, ITEMSIZES[dtype]))
    family = FAMILIES[name]
    # Some config classes save a field under a private name, such as `_block_types`.
    private = {key[1:]: value for key, value in given.values.items() if key.startswith("_")}
    c = Fields({**family.defaults, **private, **given.values}, given.itemsize)
    for field in (*UNSUPPORTED, *([] if family.window else ["sliding_window"])):
        if c.get(field) and field not in family.follows:
            raise ValueError(f"{name} with {field} is not an architecture that can be read")
    build = functools.partial(_layer, name, family)
    return Access(name, family.stack(_layer_kinds(family, c), c, build))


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
