"""Running studies and judging their results."""
