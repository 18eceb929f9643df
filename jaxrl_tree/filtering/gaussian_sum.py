"""The weights of a Gaussian-sum filter: Bayes' rule over rival hypotheses, of which only a few are kept."""

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

_NEGLIGIBLE = -12.0  # the log weight, beside the leader's, at which a hypothesis is dropped
_RIVALRY = 25  # readings after an alarm for which a second hypothesis may last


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
