"""The prediction step of a nonlinear filter, by central differences (Norgaard, Poulsen and Ravn, 2000).

With P = L L', the function is tried at m +- h L_j for each column of L, where h^2 = 3 is a Gaussian's
kurtosis. With the first and second differences

    a_j = (f+ - f-) / 2h,    b_j = (f+ + f- - 2 f(m)) / 2h^2,

the result has the mean f(m) + sum b_j and the covariance sum a_j a_j' + (h^2 - 1) b_j b_j'. That is exact for
a linear function and never indefinite. It needs no derivative, so a limit or dry friction does no harm.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxrl_tree.core import linalg
from jaxrl_tree.filtering.kalman import Moments

_REACH = 3**0.5  # h
_JITTER = 1e-6  # on the correlations, which rounding can leave a little indefinite


def factor(covariance: Float[Array, "n n"]) -> Float[Array, "n n"]:
    """L, for a covariance that may be singular, and whose coordinates differ greatly in size."""
    std = jnp.sqrt(jnp.maximum(linalg.diagonal(covariance), 1e-24))
    correlation = jnp.clip(covariance / linalg.outer(std, std), -1, 1) + _JITTER * jnp.eye(len(std))
    return std[:, None] * jnp.clip(linalg.cholesky(correlation, _JITTER**0.5), -1, 1)


def predict(
    prior: Moments,
    function: Callable[[Array], Array],
    inputs: int,
    then: Callable[[Array], Array] = lambda z: z,
    *,
    in_turn: bool = False,
) -> Moments:
    """The moments after a step. Where one side is outside the function's domain, the other is mirrored.

    Args:
        prior: over z.
        function: moves the first `inputs` coordinates of z, and sees no others.
        inputs: their number. As L is triangular, only that many columns need trying.
        then: a linear map of the whole of z, which follows.
        in_turn: try one point after another, which fits in one CPU kernel.
    """
    columns, mean = factor(prior.covariance).T, prior.mean[None, :inputs]
    offsets = _REACH * columns[:inputs, :inputs]
    points = jnp.concatenate([mean, mean + offsets, mean - offsets])
    tried = lax.map(function, points) if in_turn else jax.vmap(function)(points)
    above, below = tried[1 : inputs + 1] - tried[:1], tried[inputs + 1 :] - tried[:1]
    above = jnp.nan_to_num(jnp.where(jnp.isfinite(above), above, -below), posinf=0, neginf=0)
    below = jnp.where(jnp.isfinite(below), below, -above)
    first, second = (above - below) / (2 * _REACH), (above + below) / (2 * _REACH**2)
    curved = jnp.pad((_REACH**2 - 1) ** 0.5 * second, ((0, 0), (0, len(columns) - inputs)))
    rows = jax.vmap(then)(jnp.concatenate([linalg.overwrite(columns, first), curved]))
    return Moments(
        then(jnp.append(tried[0] + second.sum(0), prior.mean[inputs:])), linalg.matmul(rows.T, rows)
    )
