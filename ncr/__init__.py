"""Recursion depth: reading an operator at depth h in O(log h) steps."""
