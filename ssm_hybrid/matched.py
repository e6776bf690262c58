"""A backbone of a given size, whatever its mixers."""

import flax.linen as nn
import jax

from ssm_hybrid.model import Backbone


class Matched(Backbone):
    """Each MLP takes the width that gives the whole the parameters of a transformer.

    That transformer has `like_layers` layers, of this `width` and `mlp_ratio`.
    """

    like_layers: int = 2

    @nn.nowrap
    def mlp_width(self, layer: int) -> int:
        """The layer's mixer has just run, so its parameters are there to count."""
        own = self.variables.get("params", {}).get(f"mixer{layer}")
        taken = sum(leaf.size for leaf in jax.tree.leaves(own))
        share = (4 + 2 * self.mlp_ratio) * self.width**2 * self.like_layers // len(self.mixers)
        if (units := round((share - taken) / (2 * self.width + (self.norm == "layer")))) < 1:
            raise ValueError(
                f"{type(self.mixers[layer]).__name__} has {taken:,} parameters, and one of "
                f"{len(self.mixers)} layers may have {share:,} with its MLP; make it smaller, or "
                "raise model.mlp_ratio, model.width or model.layers"
            )
        return units
