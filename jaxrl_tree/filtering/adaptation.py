"""Noise levels learned from the innovations, where the declared ones prove too small.

`expected` is the variance that the filter forecast for each output. `information` is
sum(diag(H H') / expected): how much a unit of process noise adds to the forecast, relative to its size.
"""

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxrl_tree.core.pytree import Struct
from jaxrl_tree.filtering.kalman import Correction, Outputs, Scalar

Vector = Float[Array, " n"]

LOUDEST = 4.0  # the most sensor noise that is ever added, as a variance
_NOISE_RATE = 0.03
_NOISE_CAP, _NOISE_BIAS = 6.0, 1.1  # one reading has a bounded say, and on sound ones the noise sinks
_TREND_DECAY = 0.9
_TREND_LIMIT, _TREND_CAP = 6.0, 10.0  # of the trend's squared length, which is 1 for a sound filter
_WEAR_RATE = 0.2  # faster finds wear sooner, and more often where there is none
_WEAR_BALANCE = 0.8  # the ratio at which q rests. It is below 1, as too little q costs more than too much
_WEAR_ALARM, _WEAR_CAP = 4.0, 10.0  # a ratio past the first adds process noise at once
_WEAR_GAIN = 0.1  # a filter that forgets faster than this is still searching, and says little of wear


class Wear(Struct):
    """Each coordinate's process noise q, learned by matching covariances.

    The steps K v of a sound filter are uncorrelated, so their fading sum D has a known variance V. A filter
    that lags steps the same way again and again, and D^2 / V exceeds 1. With g the share of its variance that
    a reading removes, the sums fade by 1 - g, so that they span the filter's own memory, and

        q <- max(0, q + rate g (V / N) (D^2 / V - balance))

    Attributes:
        process_noise: q.
        movement: D.
        variance: V.
        count: N, the steps in V.
    """

    process_noise: Vector
    movement: Vector
    variance: Vector
    count: Vector

    @classmethod
    def create(cls, process_noise: Vector) -> "Wear":
        """Before any step."""
        zero = jnp.zeros_like(process_noise)
        return cls(process_noise, zero, zero, zero)

    @property
    def ratio(self) -> Vector:
        """D^2 / V."""
        return jnp.minimum(self.movement**2 / (self.variance + 1e-30), _WEAR_CAP)

    @property
    def step_variance(self) -> Vector:
        """V / N."""
        return self.variance / jnp.maximum(self.count, 1)

    @property
    def added(self) -> Vector:
        """The variance to add before the next reading: q, and more while the lag is beyond chance."""
        return self.process_noise + self.step_variance * jnp.maximum(self.ratio - _WEAR_ALARM, 0)

    def update(self, reading: Correction, prior_variance: Vector) -> "Wear":
        """After a filter with this diagonal of P has taken a reading."""
        gain = jnp.minimum(reading.step_variance / (prior_variance + 1e-30), 1)
        sums = self.replace(
            movement=(1 - gain) * self.movement + reading.step,
            variance=(1 - gain) ** 2 * self.variance + reading.step_variance,
            count=(1 - gain) ** 2 * self.count + 1,
        )
        pull = sums.ratio - _WEAR_BALANCE
        change = _WEAR_RATE * jnp.minimum(gain, _WEAR_GAIN) * sums.step_variance * pull
        return sums.replace(process_noise=jnp.clip(self.process_noise + change, 0, 1))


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
