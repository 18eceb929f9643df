"""The memory of contexts: a tree of Gaussians over p, and how far it can be trusted."""

import math

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxrl_tree.context.model import Guess
from jaxrl_tree.core.pytree import Struct
from jaxrl_tree.tree import density

_SPAN = 32  # contexts over which the novelty is averaged


class Memory(Struct):
    """Remembered contexts.

    Attributes:
        tree: their distribution.
        novelty: the share of recent contexts that the tree foresaw no better than one broad Gaussian did.
    """

    tree: density.Density
    novelty: Float[Array, ""]

    @classmethod
    def empty(cls, dim: int, leaves: int, capacity: int) -> "Memory":
        return cls(density.init(dim, leaves, capacity), jnp.ones(()))

    def add(self, p: Guess, blur: Float[Array, ""]) -> "Memory":
        """Remember one context, known to within the variance `blur`."""
        broad = -(p**2 + math.log(2 * math.pi)).sum() / 2
        novel = (density.log_prob(self.tree, p) < broad + 1).astype(float)
        rate = 1 / jnp.minimum(self.tree.inserted + 1, _SPAN).astype(float)
        return Memory(density.insert(self.tree, p, blur), self.novelty + rate * (novel - self.novelty))

    def add_all(self, contexts: Float[Array, "count n"]) -> "Memory":
        """Remember contexts that are known exactly."""
        return lax.scan(lambda memory, p: (memory.add(p, jnp.zeros(())), None), self, contexts)[0]
