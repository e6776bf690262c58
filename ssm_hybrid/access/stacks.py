"""A model's layers, where they differ by more than their kind or depend on one another."""

from collections.abc import Callable

from ssm_hybrid.access.fields import Fields
from ssm_hybrid.access.layouts import GLOBAL, INDEXED
from ssm_hybrid.access.structure import Layer, SparseLayer

Build = Callable[[str, Fields], Layer]  # one layer, from its kind and its sizes
Stack = Callable[[list[str], Fields, Build], list[Layer]]
INDEXER_SHARING = ("indexer_types", "index_topk_pattern", "index_topk_freq")
HEAD_SIZES = {"head_dim", "num_key_value_heads"}


def alike(kinds: list[str], c: Fields, build: Build) -> list[Layer]:
    layers = {kind: build(kind, c) for kind in dict.fromkeys(kinds)}
    return [layers[kind] for kind in kinds]


def gemma4(kinds: list[str], c: Fields, build: Build) -> list[Layer]:
    """Global layers have heads of their own size, and the last layers borrow earlier caches."""
    if c.get("use_bidirectional_attention") not in (None, "vision"):
        raise ValueError("use_bidirectional_attention makes it an encoder, which keeps no cache")
    kinds = [*kinds[:-1], GLOBAL]  # transformers forces this
    own = len(kinds)
    if c.get("num_kv_shared_layers") is not None:
        own -= c.size("num_kv_shared_layers", least=0, most=own - 1)
    if set(kinds[:own]) != set(kinds):
        raise ValueError("num_kv_shared_layers leaves a layer with no cache of its kind to borrow")
    layers = list(map(build, kinds[:own], _gemma4_sizes(kinds, c)))
    return layers + [Layer()] * (len(kinds) - own)


def sparse(kinds: list[str], c: Fields, build: Build) -> list[Layer]:
    """A layer with an indexer caches a key for it too; one without reuses earlier picks."""
    if other := set(kinds) - {INDEXED}:
        raise ValueError(f"unknown kind of layer for sparse attention: {min(other)!r}")
    latent, key = build(GLOBAL, c).token_bytes, c.size("index_head_dim") * c.itemsize
    top_k = c.size("index_topk")
    return [
        SparseLayer(token_bytes=latent + key * has, top_k=top_k, indexer_bytes=key * has)
        for has in _indexers(c)
    ]


def _gemma4_sizes(kinds: list[str], c: Fields) -> list[Fields]:
    if "per_layer_config" not in c.values:  # as released; transformers saves the other form
        changes = {"head_dim": c.size("global_head_dim")}
        if c.get("attention_k_eq_v") and c.get("num_global_key_value_heads") is not None:
            changes["num_key_value_heads"] = c.size("num_global_key_value_heads")
        return [c.replaced(changes) if kind == GLOBAL else c for kind in kinds]
    sizes = [c] * len(kinds)
    listed = c.section("per_layer_config") if c.get("per_layer_config") else Fields({}, c.itemsize)
    for index in listed.values:
        if not str(index).isdecimal() or int(index) >= len(kinds):
            raise ValueError(f"per_layer_config names no layer of {len(kinds)}: {index!r}")
        if other := listed.section(index).values.keys() - HEAD_SIZES:
            raise ValueError(f"per_layer_config with {min(other)!r} cannot be read")
        sizes[int(index)] = c.replaced(listed.get(index))
    return sizes


def _indexers(c: Fields) -> list[bool]:
    for name in ("indexer_types", "index_topk_pattern"):
        if c.get(name) is not None:
            return c.per_layer(name, {"full": True, "shared": False, "F": True, "S": False})
    period, first = c.size_or("index_topk_freq", 1), 1
    if c.get("index_skip_topk_offset") is not None:
        first = c.size("index_skip_topk_offset", least=0) - 1
    return [max(layer - first, 0) % period == 0 for layer in range(c.depth)]
