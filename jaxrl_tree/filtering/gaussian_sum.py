"""The weights of a Gaussian-sum filter: Bayes' rule over rival hypotheses, of which only a few are kept."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from jaxrl_tree.core import linalg
from jaxrl_tree.filtering.coverage import Z90
from jaxrl_tree.filtering.kalman import Moments

_NEGLIGIBLE = -12.0  # the log weight, beside the leader's, at which a hypothesis is dropped
_NARROWEST, _HALVINGS = 6.0, 7  # the log of the most that an interval shrinks; its bisections
_RIVALRY = 25  # readings after an alarm for which a second hypothesis may last


def collapse(stacked: Moments, weights: Float[Array, " slots"]) -> Moments:
    """The Gaussian with the moments of a mixture."""
    mean = linalg.matvec(stacked.mean.T, weights)
    offsets = stacked.mean - mean[None]
    each = stacked.covariance + linalg.outer(offsets, offsets)
    return Moments(mean, linalg.matmul(weights[None], each.reshape(len(each), -1)).reshape(each.shape[1:]))


def narrowed(stacked: Moments, weights: Float[Array, " slots"], whole: Moments) -> Moments:
    """`whole`, scaled down until each coordinate's 90% interval holds no more than 90% of the mixture.

    An unlikely but broad hypothesis can make up most of a mixture's variance, and then the interval that
    follows from that variance never misses.
    """
    spreads = jnp.sqrt(2 * jnp.abs(linalg.diagonal(stacked.covariance)) + 1e-30)
    offsets, widest = (
        stacked.mean - whole.mean[None],
        Z90 * jnp.sqrt(jnp.abs(linalg.diagonal(whole.covariance))),
    )

    def halve(i: Array, log_scale: Array) -> Array:
        trial = log_scale - _NARROWEST / 2 ** jnp.asarray(i + 1, float)
        reach = (widest * jnp.exp(trial))[None]
        held = lax.erf((reach - offsets) / spreads) + lax.erf((reach + offsets) / spreads)
        return jnp.where(linalg.matvec(held.T, weights) / 2 > 0.9, trial, log_scale)

    scale = jnp.exp(lax.fori_loop(0, _HALVINGS, halve, jnp.zeros_like(widest)))
    return whole.replace(covariance=whole.covariance * linalg.outer(scale, scale))


def width(slots: int, since_alarm: Int[Array, ""]) -> Int[Array, ""]:
    """How many hypotheses may live: all at an alarm, and then ever fewer, so that the cost stays low."""
    return jnp.maximum(slots // (since_alarm + 1), jnp.where(since_alarm < _RIVALRY, 2, 1))


def reduce(
    log_weight: Float[Array, " slots"], places: Int[Array, " slots"], most: Int[Array, ""]
) -> Float[Array, " slots"]:
    """The normalised log weights of the `most` best, given each one's place. Others get minus infinity."""
    log_weight = log_weight - log_weight.max()
    log_weight = jnp.where((log_weight > _NEGLIGIBLE) & (places < most), log_weight, -jnp.inf)
    return log_weight - jnp.log(jnp.exp(log_weight).sum())
