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
from jaxrl_tree.core.pytree import Struct, all_finite, select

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
        trend: a fading sum of the scores J'e, each of unit variance. It grows when the context is moving.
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
    """How a hypothesis fared at a reading.

    Attributes:
        evidence: the log density that it gave the reading.
        error: the mean squared error of its guess.
        strikes: surprising readings in a row, this one included.
        outlier: the reading was set aside.
    """

    evidence: Scalar
    error: Scalar
    strikes: Int[Array, ""]
    outlier: Bool[Array, ""]

    @classmethod
    def none(cls) -> "Verdict":
        return cls(jnp.zeros(()), jnp.zeros(()), jnp.zeros((), jnp.int32), jnp.asarray(False))


def update(
    learned: Filter, odds: Odds, model: Model, old: Hypothesis, last: Verdict, x: PyTree, y: Outputs
) -> tuple[Hypothesis, Verdict]:
    """Take in a reading, or set it aside."""
    seen, patient, model = jnp.isfinite(y), last.strikes < _PATIENCE, old.sensor.applied(model)
    forecast = Forecast.of(model, old.estimate, x, seen).widen(old.slip)
    e, m = jnp.clip(jnp.where(seen, forecast.output - y, 0) / model.unit, -FAR, FAR), forecast.count

    # The slip that would make this error an ordinary one. Only a run of surprises can make it a large one.
    expected = forecast.spread + forecast.noise(model, old.estimate)
    excess, information = (e**2 / expected).sum() - m, (forecast.reach / expected).sum() + 1e-12
    slipped = (excess > 3 * m + 12) & (old.age > 0)
    slip = jnp.where(slipped, jnp.minimum(excess / information, jnp.where(patient, 1, 100)), 0)
    estimate, fit = learned.correct(model, old.estimate, forecast.widen(slip), x, e, odds.drift)
    moved = fit.evidence + jnp.log(_SLIP_ODDS * odds.jump)
    unmoved = student(excess + m, jnp.sqrt(expected), m, old.estimate.tails)
    evidence = jnp.where(slipped, jnp.logaddexp(moved, unmoved), fit.evidence)

    # The errors of a sound filter are uncorrelated, so `trend` shows a drift too slow to surprise.
    score = linalg.matvec(forecast.jacobian.T, e / expected)
    trend = _TREND_DECAY * old.trend + score / jnp.sqrt(information * jnp.maximum(excess / m / 4, 1))
    trending = jnp.clip((trend**2).sum() * (1 - _TREND_DECAY**2) - _TREND_LIMIT, 0, 10)
    lasting = jnp.maximum(old.slip * jnp.minimum(0.4 + 0.5 * fit.distance / m, 2), slip / 4)
    lasting = jnp.minimum(jnp.maximum(lasting, 0.01 * trending * m / information), 1)

    # The extra noise follows the likelihood's gradient, and falls fast when it is too large or hides a drift.
    pull = jnp.where(seen, jnp.minimum(e**2 / expected, 6) - 1.1, 0) * model.noise**2 / expected
    noise = jnp.clip(old.sensor.noise + _NOISE_RATE * pull * model.noise**2, 0, _LOUDEST)
    noise *= jnp.where((estimate.surprise < -3) | (trending > 0), 0.8, 1)
    was_wild = (last.outlier & ~slipped).astype(float)  # known only now that all is ordinary again
    sensor = Sensor(noise, old.sensor.outliers + _OUTLIER_RATE * (was_wild - old.sensor.outliers))
    blur = 0.8 * old.blur + 0.2 * forecast.spread.sum() / (forecast.reach.sum() + 1e-6)
    new = Hypothesis(estimate, trend, lasting, sensor, blur, old.age + 1)

    scales, rate = jnp.where(seen, odds.outlier_noise, 1), jnp.maximum(odds.outlier, old.sensor.outliers)
    wild = jnp.log(rate) + student(((e / scales) ** 2).sum(), scales, m, _OUTLIER_TAILS)
    wild = jnp.where((old.age > 0) & patient, wild, -jnp.inf)
    valid = all_finite((estimate.mean, estimate.misfit, trend, evidence))
    outlier = ~valid | (wild > evidence)
    surprised = slipped | outlier | (fit.distance > m + 3 * jnp.sqrt(2 * m) + 4)
    evidence = jnp.where(valid, jnp.logaddexp(evidence, wild), -FAR)
    error = jnp.where(valid, (e**2).sum() / m, FAR)
    strikes = jnp.where(surprised, last.strikes + 1, 0)
    return select(outlier, old, new), Verdict(evidence, error, strikes, outlier)
