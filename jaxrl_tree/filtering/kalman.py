"""The Kalman filter.

    predict:  m <- F m,            P <- F P F' + Q
    update:   m <- m + K v,        P <- P - K S K',      with S = H P H' + R and K = P H' S^-1

v is the innovation: the reading less its forecast. With S = L L', the update needs only L^-1 H P and L^-1 v,
which `correction` finds one output at a time, so that no matrix is inverted.
"""

from typing import Any, TypeVar

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxrl_tree.core import linalg
from jaxrl_tree.core.pytree import Struct

Scalar = Float[Array, ""]
Outputs = Float[Array, " m"]
Rows = Float[Array, "m n"]

_UNROLL = 8  # outputs up to which the covariance's update is written out


class Moments(Struct):
    """A Gaussian. A subclass may carry more, which `predict` and `update` leave alone."""

    mean: Float[Array, " n"]
    covariance: Float[Array, "n n"]


M = TypeVar("M", bound=Moments)


class Projection(Struct):
    """How the outputs see a Gaussian: H, and H P. The rows of outputs that were not read are zero."""

    jacobian: Rows
    cross: Rows

    @property
    def variance(self) -> Outputs:
        """The diagonal of H P H'."""
        return jnp.abs(linalg.dot(self.cross, self.jacobian))

    @property
    def sensitivity(self) -> Outputs:
        """The diagonal of H H'."""
        return linalg.dot(self.jacobian, self.jacobian)

    def predict(self, process_noise: Float[Array, "*#n"]) -> "Projection":
        """The projection of P + diag(process_noise), without forming that matrix."""
        return Projection(self.jacobian, self.cross + jnp.reshape(process_noise, (1, -1)) * self.jacobian)


class Correction(Struct):
    """What one reading says, in factors of S = L L'.

    Attributes:
        gains: L^-1 H P.
        whitened: L^-1 v.
        pivots: the diagonal of L.
    """

    gains: Rows
    whitened: Outputs
    pivots: Outputs

    @property
    def step(self) -> Float[Array, " n"]:
        """K v."""
        return linalg.matvec(self.gains.T, self.whitened)

    @property
    def step_variance(self) -> Float[Array, " n"]:
        """The diagonal of K S K', which is also how much that of P shrinks."""
        return (self.gains**2).sum(0)

    @property
    def distance(self) -> Scalar:
        """v' S^-1 v, the normalised innovation squared."""
        return (self.whitened**2).sum()


def predict(
    prior: M, process_noise: Float[Array, "*#n n"], transition: Float[Array, "n n"] | None = None
) -> M:
    """One step of time. Q is a matrix or its diagonal, and by default F = I: a random walk."""
    mean, covariance = prior.mean, prior.covariance
    if transition is not None:
        mean = linalg.matvec(transition, mean)
        covariance = linalg.matmul(transition, linalg.matmul(covariance, transition.T))
    added = jnp.diag(process_noise) if process_noise.ndim == 1 else process_noise
    return prior.replace(mean=mean, covariance=covariance + added)


def correction(projection: Projection, innovation: Outputs, noise: Outputs) -> Correction:
    """Factor S = H P H' + diag(noise) by Cholesky's elimination, applied to H P and v as it goes."""

    def eliminate(rest: Array, output: Any) -> tuple[Array, Any]:
        index, row, noise = output
        own = linalg.take(rest, index, 0)
        pivot = jnp.sqrt(jnp.maximum(linalg.dot(own[:-1], row), 0) + noise)
        own = own / pivot
        return rest - linalg.outer(linalg.matvec(projection.jacobian, own[:-1]), own), (own, pivot)

    start = jnp.concatenate([projection.cross, innovation[:, None]], 1)
    _, (solved, pivots) = lax.scan(eliminate, start, (jnp.arange(len(noise)), projection.jacobian, noise))
    return Correction(solved[:, :-1], solved[:, -1], pivots)


def update(prior: M, reading: Correction) -> M:
    """Condition on a reading. As a sum of outer products, P stays symmetric and fits in one kernel."""
    if len(reading.gains) <= _UNROLL:
        covariance = prior.covariance - sum(linalg.outer(gain, gain) for gain in reading.gains)
    else:
        covariance = lax.scan(
            lambda p, gain: (p - linalg.outer(gain, gain), None), prior.covariance, reading.gains
        )[0]
    return prior.replace(mean=prior.mean + reading.step, covariance=covariance)


def student(distance: Scalar, pivots: Outputs, m: Scalar, tails: Scalar | float) -> Scalar:
    """The log density of Student's t in m dimensions, from the squared whitened distance and the pivots."""

    def log_gamma(z: Array | float) -> Array:  # Stirling's series, as `lgamma` does not fit in one kernel
        return (z - 0.5) * jnp.log(z) - z + 1 / (12 * z)

    constant = log_gamma((tails + m) / 2) - log_gamma(tails / 2) - m / 2 * jnp.log(tails * jnp.pi)
    return constant - jnp.log(pivots).sum() - (tails + m) / 2 * jnp.log1p(distance / tails)
