"""Test-time memories, their write rules, and the subspace geometry that can gate a write."""

from ssm_hybrid.memory.gate import Gated
from ssm_hybrid.memory.geometry import (
    Subspace,
    grassmann_distance,
    principal_angles,
    spectral_gap,
    top_subspace,
    wedin_bound,
)
from ssm_hybrid.memory.memories import MatrixMemory, MLPMemory
from ssm_hybrid.memory.rules import Delta, Rule, Titans, Yaad
from ssm_hybrid.memory.tracker import Tracker

__all__ = [
    "Delta",
    "Gated",
    "MLPMemory",
    "MatrixMemory",
    "Rule",
    "Subspace",
    "Titans",
    "Tracker",
    "Yaad",
    "grassmann_distance",
    "principal_angles",
    "spectral_gap",
    "top_subspace",
    "wedin_bound",
]
