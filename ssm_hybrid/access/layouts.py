"""Which layer is of which kind, for configs that do not list their `layer_types`."""

from collections.abc import Callable, Iterable

from ssm_hybrid.access.fields import MAX_LAYERS, Fields

Layout = Callable[[Fields], list[str]]
GLOBAL, WINDOW, STATE = "full_attention", "sliding_attention", "linear_attention"
BOTH, NEITHER, INDEXED = "hybrid", "mlp", "indexed_attention"
SYNONYMS = {
    "attention": GLOBAL,
    "chunked_attention": WINDOW,
    "conv": STATE,
    "deepseek_sparse_attention": INDEXED,
    "mamba": STATE,
    "moe": NEITHER,
}


def uniform(kind: str) -> Layout:
    return lambda c: [kind] * c.depth


def listed(c: Fields) -> list[str]:
    raise ValueError("the config lacks layer_types")


def every(period: int, other: str, field: str = "") -> Layout:
    """Every `period`-th layer is global, unless `field` gives another period."""
    return lambda c: _global_at(c, range(-1, c.depth, c.size_or(field, period))[1:], other)


def indexed(field: str) -> Layout:
    return lambda c: _global_at(c, c.entries(field, int), STATE)


def windowed(c: Fields) -> list[str]:
    return [GLOBAL if c.get("sliding_window") is None else WINDOW] * c.depth


def switched(layout: Layout) -> Layout:
    """Qwen's configs name a window even where they use none."""

    def chosen(c: Fields) -> list[str]:
        used = c.flag("use_sliding_window") and c.get("sliding_window") is not None
        return layout(c) if used else [GLOBAL] * c.depth

    return chosen


def qwen(c: Fields) -> list[str]:
    return _global_at(c, range(min(c.size("max_window_layers", least=0), c.depth)), WINDOW)


def qwen2_moe(c: Fields) -> list[str]:
    last = c.size("max_window_layers", least=0)
    return [WINDOW if i % 2 == 0 and i < last else GLOBAL for i in range(c.depth)]


def llama4(c: Fields) -> list[str]:
    if c.get("attention_chunk_size") is None:
        return [GLOBAL] * c.depth
    if c.get("no_rope_layers"):  # despite the name, 1 marks a layer that has rotary positions
        return [WINDOW if rope else GLOBAL for rope in c.entries("no_rope_layers", int)]
    return every(4, WINDOW, "no_rope_layer_interval")(c)


def longcat(c: Fields) -> list[str]:
    """Each of its `num_layers` holds two attention layers."""
    return [GLOBAL] * 2 * c.size("num_layers", most=MAX_LAYERS)


def jamba(c: Fields) -> list[str]:
    first, period = c.size("attn_layer_offset", least=0), c.size("attn_layer_period")
    return _global_at(c, range(first, c.depth, period), STATE)


def kimi(c: Fields) -> list[str]:
    counted_from_one = c.section("linear_attn_config").entries("full_attn_layers", int)
    return _global_at(c, [layer - 1 for layer in counted_from_one], STATE)


def minimax(c: Fields) -> list[str]:
    if c.get("attn_type_list") is None:
        return listed(c)
    return c.per_layer("attn_type_list", {0: STATE, 1: GLOBAL})


def nemotron_h(c: Fields) -> list[str]:
    if not isinstance(pattern := c.get("hybrid_override_pattern"), str):
        raise ValueError("the config lacks hybrid_override_pattern")
    return [{"M": STATE, "*": GLOBAL, "-": NEITHER, "E": NEITHER}.get(x, x) for x in pattern]


def griffin(c: Fields) -> list[str]:
    kinds = {"recurrent": STATE, "attention": WINDOW}
    cycle = [kinds.get(block, block) for block in c.entries("block_types", str)]
    return (cycle[: c.depth] * c.depth)[: c.depth]


def _global_at(c: Fields, layers: Iterable[int], other: str) -> list[str]:
    chosen = set(layers)
    if stray := chosen - set(range(c.depth)):
        raise ValueError(f"the config puts attention outside its {c.depth} layers: {min(stray)}")
    return [GLOBAL if layer in chosen else other for layer in range(c.depth)]
