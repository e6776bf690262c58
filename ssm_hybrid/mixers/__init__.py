"""Sequence mixers: Flax modules that map (inputs, state) to (outputs, state)."""

from ssm_hybrid.mixers.attention import Attention
from ssm_hybrid.mixers.base import Mixer, State
from ssm_hybrid.mixers.delta import Delta
from ssm_hybrid.mixers.diagonal import Diagonal
from ssm_hybrid.mixers.fast_weight import FastVector, FastWeight
from ssm_hybrid.mixers.lstm import LSTM
from ssm_hybrid.mixers.memory import Memory

__all__ = [
    "LSTM",
    "Attention",
    "Delta",
    "Diagonal",
    "FastVector",
    "FastWeight",
    "Memory",
    "Mixer",
    "State",
]
