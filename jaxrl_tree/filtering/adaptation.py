"""Noise levels learned from the innovations, where the declared ones prove too small.

`expected` is the variance that the filter forecast for each output. `information` is
sum(diag(H H') / expected): how much a unit of process noise adds to the forecast, relative to its size.
"""

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxrl_tree.filtering.kalman import Outputs, Scalar

LOUDEST = 4.0  # the most sensor noise that is ever added, as a variance
_NOISE_RATE = 0.03
_NOISE_CAP, _NOISE_BIAS = 6.0, 1.1  # one reading has a bounded say, and on sound ones the noise sinks
_TREND_DECAY = 0.9
_TREND_LIMIT, _TREND_CAP = 6.0, 10.0  # of the trend's squared length, which is 1 for a sound filter


def sensor_noise(
    extra: Outputs, total: Outputs, innovation: Outputs, expected: Outputs, seen: Bool[Array, " m"]
) -> Outputs:
    """Move the `extra` variance, which is part of the `total`, along the likelihood's gradient."""
    pull = (
        jnp.where(seen, jnp.minimum(innovation**2 / expected, _NOISE_CAP) - _NOISE_BIAS, 0) * total / expected
    )
    return jnp.clip(extra + _NOISE_RATE * pull * total, 0, LOUDEST)


def trend(before: Float[Array, " n"], score: Float[Array, " n"]) -> tuple[Float[Array, " n"], Scalar]:
    """A fading sum of scores of unit variance, and how far its squared length is past that of chance.

    The innovations of a sound filter are uncorrelated, so this shows a drift too slow to surprise.
    """
    after = _TREND_DECAY * before + score
    return after, jnp.clip((after**2).sum() * (1 - _TREND_DECAY**2) - _TREND_LIMIT, 0, _TREND_CAP)


def process_noise(
    before: Scalar, burst: Scalar, trending: Scalar, fit: Scalar, information: Scalar
) -> Scalar:
    """The variance to add at each coming step.

    It grows or fades with `fit`, the normalised innovation squared per output, keeps a part of a `burst` that
    was needed just now, and covers a trend. `information` is per output too.
    """
    lasting = jnp.maximum(before * jnp.minimum(0.4 + 0.5 * fit, 2), burst / 4)
    return jnp.minimum(jnp.maximum(lasting, 0.01 * trending / information), 1)
