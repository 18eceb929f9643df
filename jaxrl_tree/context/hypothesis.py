"""One account of the present context: a learned filter that knows what else a large error can mean.

Besides a jump, which is the bank's business, it may be a wild reading, which is set aside; a *slip*, a small
move or a drift that the family did not foresee, for which P is widened as long as it lasts; or more noise
than the family declared.
"""

import jax.numpy as jnp
from jaxtyping import Array, Bool, Int, PyTree

from jaxrl_tree.context.kalman import FAR, FIRST_TAILS, Estimate, Filter, Forecast, Scalar, student
from jaxrl_tree.context.model import Guess, Model, Outputs
from jaxrl_tree.core import linalg
from jaxrl_tree.core.pytree import Struct, all_finite

_OUTLIER_TAILS = 2.0  # heavier than a forecast's, so that a huge spike is never a jump
_PATIENCE = 2  # wild readings in a row that may be set aside
_SLIP_ODDS = 0.03  # against a jump
_NOISIER_ODDS = 0.01  # likewise
_NOISE_RATE, _OUTLIER_RATE = 0.03, 0.005
_LOUDEST = 4.0  # the most extra noise, as a variance
_TREND_DECAY, _TREND_LIMIT = 0.9, 6.0


class Odds(Struct):
    """What the family says can happen at one observation, in the model's units.

    Attributes:
        jump: the probability of a new context.
        drift: the variance that drift adds to each parameter.
        outlier: the probability of a wild reading.
        outlier_noise: the scale of one.
    """

    jump: Scalar
    drift: Scalar
    outlier: Scalar
    outlier_noise: Outputs


class Sensor(Struct):
    """What has been learned of the readings, beyond what the family declared. It outlasts a jump.

    Attributes:
        noise: the extra variance.
        outliers: the recent share of wild readings.
    """

    noise: Outputs
    outliers: Scalar

    def applied(self, model: Model) -> Model:
        """The model with this noise added."""
        return model.replace(noise=jnp.sqrt(model.noise**2 + self.noise))


class Hypothesis(Struct):
    """An estimate and its record.

    Attributes:
        estimate: the Gaussian over p.
        trend: a fading sum of the scores J'e, each scaled to unit variance. It grows when the context is moving.
        slip: the variance added at each observation while the context slips.
        sensor: the noise that it believes in.
        blur: the variance of a sphere that would leave the outputs as uncertain as P does.
        age: observations used.
    """

    estimate: Estimate
    trend: Guess
    slip: Scalar
    sensor: Sensor
    blur: Scalar
    age: Int[Array, ""]

    @classmethod
    def create(cls, estimate: Estimate, sensor: Sensor) -> "Hypothesis":
        zero = jnp.zeros(())
        return cls(estimate, jnp.zeros_like(estimate.mean), zero, sensor, zero, jnp.zeros((), jnp.int32))

    def noisier(self, odds: Odds, error: Scalar, m: Scalar) -> tuple["Hypothesis", Scalar]:
        """The rival for which the last reading's mean squared `error` was noise, and its log weight."""
        level = jnp.clip(error, 1e-12, _LOUDEST)
        evidence = student(m * error / level, jnp.ones(1), m, FIRST_TAILS) - m * jnp.log(level) / 2
        sensor = self.sensor.replace(noise=jnp.maximum(self.sensor.noise, level / 2))
        rival = self.replace(sensor=sensor, slip=jnp.minimum(level / 2, 1))
        return rival, jnp.log(_NOISIER_ODDS * odds.jump) + evidence


class Verdict(Struct):
    """How a hypothesis fared.

    Attributes:
        evidence: the log density that it gave the reading.
        error: the mean squared error of its guess.
        surprised: the reading was far from its forecast.
        outlier: the reading is better set aside, and the old hypothesis kept.
    """

    evidence: Scalar
    error: Scalar
    surprised: Bool[Array, ""]
    outlier: Bool[Array, ""]


def update(
    learned: Filter,
    odds: Odds,
    model: Model,
    old: Hypothesis,
    strikes: Int[Array, ""],
    skipped: Bool[Array, ""],
    x: PyTree,
    y: Outputs,
) -> tuple[Hypothesis, Verdict]:
    """Take in a reading, after `strikes` surprising ones in a row, the last of which was perhaps `skipped`."""
    seen, patient, model = jnp.isfinite(y), strikes < _PATIENCE, old.sensor.applied(model)
    forecast = Forecast.of(model, old.estimate, x, seen).widen(old.slip)
    e, m = jnp.clip(jnp.where(seen, forecast.output - y, 0) / model.unit, -FAR, FAR), forecast.count

    # The slip that would make this error an ordinary one. Only a run of surprises can make it a large one.
    expected = forecast.spread + forecast.noise(model, old.estimate)
    excess = (e**2 / expected).sum() - m
    slipped = (excess > 3 * m + 12) & (old.age > 0)
    information = (forecast.reach / expected).sum() + 1e-12
    slip = jnp.where(slipped, jnp.minimum(excess / information, jnp.where(patient, 1, 100)), 0)
    estimate, fit = learned.correct(model, old.estimate, forecast.widen(slip), x, e, odds.drift)
    unmoved = student(excess + m, jnp.sqrt(expected), m, old.estimate.tails)
    evidence = jnp.where(
        slipped, jnp.logaddexp(fit.evidence + jnp.log(_SLIP_ODDS * odds.jump), unmoved), fit.evidence
    )

    # The errors of a sound filter are uncorrelated, so `trend` shows a drift too slow to surprise.
    score = linalg.matvec(forecast.jacobian.T, e / expected) / jnp.sqrt(
        information * jnp.maximum(excess / m / 4, 1)
    )
    trend = _TREND_DECAY * old.trend + score
    trending = jnp.clip((trend**2).sum() * (1 - _TREND_DECAY**2) - _TREND_LIMIT, 0, 10)
    moving = 0.01 * trending * m / information
    lasting = old.slip * jnp.minimum(0.4 + 0.5 * fit.distance / m, 2)
    lasting = jnp.minimum(jnp.maximum(jnp.maximum(lasting, slip / 4), moving), 1)
    blur = forecast.spread.sum() / (forecast.reach.sum() + 1e-6)

    # The extra noise follows the gradient of the likelihood, and falls fast once it is far too large.
    pull = jnp.where(seen, jnp.minimum(e**2 / expected, 6) - 1.1, 0) * model.noise**2 / expected
    noise = jnp.clip(old.sensor.noise + _NOISE_RATE * pull * model.noise**2, 0, _LOUDEST)
    noise *= jnp.where((estimate.surprise < -3) | (trending > 0), 0.8, 1)
    # A reading is known to have been wild once the next is ordinary again.
    outliers = old.sensor.outliers + _OUTLIER_RATE * (
        (skipped & ~slipped).astype(float) - old.sensor.outliers
    )
    new = Hypothesis(
        estimate, trend, lasting, Sensor(noise, outliers), 0.8 * old.blur + 0.2 * blur, old.age + 1
    )

    scales = jnp.where(seen, odds.outlier_noise, 1)
    wild = jnp.log(jnp.maximum(odds.outlier, old.sensor.outliers)) + student(
        ((e / scales) ** 2).sum(), scales, m, _OUTLIER_TAILS
    )
    wild = jnp.where((old.age > 0) & patient, wild, -jnp.inf)
    valid = all_finite((estimate.mean, estimate.misfit, trend, evidence))
    outlier = ~valid | (wild > evidence)
    surprised = slipped | outlier | (fit.distance > m + 3 * jnp.sqrt(2 * m) + 4)
    return new, Verdict(
        jnp.where(valid, jnp.logaddexp(evidence, wild), -FAR),
        jnp.where(valid, (e**2).sum() / m, FAR),
        surprised,
        outlier,
    )
