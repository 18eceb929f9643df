"""The default rule's settings, and the two reward scales in which they are measured."""

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxrl_tree.core.pytree import Struct
from jaxrl_tree.tree.rule import Scalar

_WINDOW = 300
_FIRST = 32.0
_SMALLEST, _LARGEST = 1e-15, 1e30


class Settings(Struct):
    """See `Config.create`."""

    learning_rate: Scalar
    entropy: Scalar
    min_noise: Scalar
    temperature: Scalar
    exploration: Scalar
    probation: Scalar
    period: Scalar
    support: Scalar
    outlier: Scalar


class RewardScale(Struct):
    """Running means over the whole tree, which follow the rewards when they grow or shrink.

    Attributes:
        surprise: S, the size of a residual.
        range: R, how much the choice of response matters.
        count: the weight behind both.
    """

    surprise: Scalar
    range: Scalar
    count: Scalar

    @classmethod
    def unit(cls) -> "RewardScale":
        """For rewards that were just standardised."""
        return cls(jnp.full((), 0.8, float), jnp.full((), 0.4, float), jnp.full((), _FIRST, float))

    @property
    def settled(self) -> Bool[Array, ""]:
        """Whether a whole window of rewards has been on this scale."""
        return self.count >= _WINDOW

    def doubled(self) -> "RewardScale":
        """For first rewards that came from far down the flank of a peak."""
        surprise, width = (jnp.minimum(2 * x, _LARGEST) for x in (self.surprise, self.range))
        return RewardScale(surprise, width, jnp.full_like(self.count, _FIRST))

    def observe(self, residual: Scalar, values: Float[Array, " experts"], weight: Scalar) -> "RewardScale":
        """After one more reward, in a cell whose experts expected `values`."""
        count = jnp.minimum(self.count + weight, _WINDOW)
        surprise = self.surprise + weight / count * (jnp.abs(residual) - self.surprise)
        width = self.range + weight / count * ((surprise + values.max() - values.min()) / 2 - self.range)
        return RewardScale(jnp.maximum(surprise, _SMALLEST), jnp.maximum(width, _SMALLEST), count)
