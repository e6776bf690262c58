"""`check` refuses each way of breaking the contract, and says which."""

import flax.linen as nn
import jax.numpy as jnp
import pytest

import statelab
from ssm_hybrid.mixers import Attention, FastWeight, Mixer, check
from statelab.launch.errors import InputError
from statelab.launch.studies.s5 import S5Study


class Summing(Mixer):
    fault: str = ""

    def empty(self, batch, width, length):
        return {"sum": jnp.full((batch, width), float(self.fault == "empty"))}

    @nn.compact
    def __call__(self, x, state=None):
        u = {
            "padding": lambda: nn.Conv(x.shape[-1], (3,))(x),
            "faint": lambda: x + 0.01 * x.mean(1, keepdims=True),
            "rows": lambda: x - x.mean(0),
            "window": lambda: nn.Conv(x.shape[-1], (3,), padding="CAUSAL")(x),
            "nan": lambda: jnp.log(x),
            "bfloat16": lambda: x.astype(jnp.bfloat16).astype(float),
        }.get(self.fault, lambda: x)()
        sums = jnp.cumsum(u, 1) + (state["sum"][:, None] if state and self.fault != "deaf" else 0)
        size = 3 if self.fault == "shape" else x.shape[-1]
        y = nn.Dense(size, kernel_init=nn.initializers.zeros)(jnp.tanh(sums / 4))
        y = nn.Dropout(0.5, deterministic=False)(y) if self.fault == "dropout" else y
        return y if self.fault == "bare" else (y, {"sum": sums[:, -1]})


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("padding", "sees the future"),
        ("faint", "sees the future"),
        ("rows", "mixes the rows"),
        ("window", "other outputs in pieces"),
        ("deaf", "other outputs in pieces"),
        ("empty", "starting from `empty`"),
        ("shape", "keep its input's shape"),
        ("nan", "NaN"),
        ("bare", r"must return \(outputs, state\)"),
    ],
)
def test_a_fault_is_named_though_the_output_starts_at_zero(fault, words):
    with pytest.raises(ValueError, match=f"^Summing .*{words}"):
        check(Summing(fault), width=4)


@pytest.mark.parametrize(
    "mixer", [Summing(), Summing("bfloat16"), Attention(1), FastWeight(4, 0.5)]
)
def test_a_sound_mixer_passes(mixer):
    assert check(mixer, width=4) is None


def test_any_study_refuses_a_leak_before_it_writes_and_allows_dropout(tmp_path):
    class Leaky(S5Study):
        def layers(self, model):
            return {"noisy": [Summing("dropout")], "leaky": [Attention(), Summing("padding")]}

    with pytest.raises(InputError, match="sees the future"):
        statelab.run(Leaky(), preset="smoke", workdir=tmp_path / "run")
    assert not (tmp_path / "run").exists()
