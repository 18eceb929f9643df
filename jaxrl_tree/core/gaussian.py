"""The Gaussian in every tree node. Equation numbers are those of Landelius and Knutsson.

Over (stimulus x, response y) the Cholesky factor is [[Lx, 0], [A Lx, Ly]]: the stimulus marginal, the
regression of y on x, and the response noise. Conditioning therefore only reads blocks, and never subtracts
covariances, which float32 does not survive.
"""

import math

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxrl_tree.core import linalg
from jaxrl_tree.core.pytree import Struct


class Gaussian(Struct):
    """N(mean, factor factor'), with a lower triangular factor. Leading axes index many of them."""

    mean: Float[Array, "*batch d"]
    factor: Float[Array, "*batch d d"]

    @property
    def covariance(self) -> Float[Array, "*batch d d"]:
        """factor factor'."""
        return linalg.matmul(self.factor, self.factor.mT)

    def whiten(self, point: Float[Array, " d"]) -> Float[Array, "*batch d"]:
        """The standard normal draw that gives `point`."""
        return linalg.solve_lower(self.factor, lax.broadcast_to_rank(point, self.mean.ndim) - self.mean)

    def sample(self, noise: Float[Array, "*batch d"]) -> Float[Array, "*batch d"]:
        """The point that a standard normal draw gives."""
        return self.mean + linalg.matvec(self.factor, noise)

    def log_prob(self, point: Float[Array, " d"]) -> Float[Array, "*batch"]:
        """The log density."""
        return self.log_prob_whitened(self.whiten(point))

    def log_prob_whitened(self, noise: Float[Array, "*batch d"]) -> Float[Array, "*batch"]:
        """The log density at `sample(noise)`."""
        return -(noise**2 / 2 + jnp.log(linalg.diagonal(self.factor) * math.sqrt(2 * math.pi))).sum(-1)

    def marginal(self, size: int) -> "Gaussian":
        """The distribution of the first `size` coordinates; its density is the constant c of eq. 3."""
        return Gaussian(self.mean[..., :size], self.factor[..., :size, :size])

    def condition(self, whitened: Float[Array, "*batch dx"]) -> "Gaussian":
        """p(y | x) of eq. 2-3, given `marginal(dx).whiten(x)`."""
        dx = whitened.shape[-1]
        mean = self.mean[..., dx:] + linalg.matvec(self.factor[..., dx:, :dx], whitened)
        return Gaussian(mean, self.factor[..., dx:, dx:])

    def compose(self, frame: "Gaussian") -> "Gaussian":
        """The Gaussian that reads as `frame` in this one's whitened coordinates."""
        return Gaussian(self.sample(frame.mean), linalg.matmul(self.factor, frame.factor))

    def absorb(self, point: Float[Array, " d"], share: Float[Array, "*batch"]) -> "Gaussian":
        """The moments after `point` takes `share` (below 1) of the mass: C <- (1 - e)(C + e D D')."""
        grown = linalg.matmul(self.factor, linalg.rank_one_factor(self.whiten(point), share))
        share = share[..., None]
        return Gaussian(self.mean + share * (point - self.mean), jnp.sqrt(1 - share[..., None]) * grown)

    def principal_axis(self) -> Float[Array, " d"]:
        """The whitened unit vector v with factor v = sqrt(lambda_1) e_1, for one Gaussian."""
        return linalg.top_eigenvector(linalg.matmul(self.factor.T, self.factor))

    def split(self, axis: Float[Array, " d"]) -> "Gaussian":
        """Eq. 10 along a whitened unit vector: two children, stacked, that keep the parent's moments."""
        offset = math.sqrt(3) / 2 * linalg.matvec(self.factor, axis)
        factor = linalg.matmul(self.factor, linalg.rank_one_factor(axis, -0.75))
        return Gaussian(jnp.stack([self.mean - offset, self.mean + offset]), jnp.stack([factor, factor]))
