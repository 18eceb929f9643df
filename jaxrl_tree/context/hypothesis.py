"""One account of the present context: a learned filter that knows what else a large error can mean.

Besides a jump, which is the bank's business, it may be a wild reading, which is set aside, or a *slip*: a
small move or a drift that the family did not foresee, for which P is widened as long as it lasts.
"""

import jax.numpy as jnp
from jaxtyping import Array, Bool, Int, PyTree

from jaxrl_tree.context.kalman import FAR, Estimate, Filter, Forecast, Scalar, student
from jaxrl_tree.context.model import Guess, Model, Outputs
from jaxrl_tree.core.pytree import Struct, all_finite

_OUTLIER_TAILS = 2.0  # heavier than a forecast's, so that a huge spike is never a jump
_PATIENCE = 2  # wild readings in a row that may be set aside
_SLIP_ODDS = 0.03  # against a jump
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


class Hypothesis(Struct):
    """An estimate and its record.

    Attributes:
        estimate: the Gaussian over p.
        trend: a fading sum of the steps, each scaled to unit variance. It grows when the context is moving.
        slip: the variance added at each observation while the context slips.
        blur: the variance of a sphere that would leave the outputs as uncertain as P does.
        age: observations used.
    """

    estimate: Estimate
    trend: Guess
    slip: Scalar
    blur: Scalar
    age: Int[Array, ""]

    @classmethod
    def create(cls, estimate: Estimate) -> "Hypothesis":
        return cls(
            estimate, jnp.zeros_like(estimate.mean), jnp.zeros(()), jnp.zeros(()), jnp.zeros((), jnp.int32)
        )


class Verdict(Struct):
    """How a hypothesis fared.

    Attributes:
        evidence: the log density that it gave the reading.
        surprised: the reading was far from its forecast.
        outlier: the reading is better set aside, and the old hypothesis kept.
    """

    evidence: Scalar
    surprised: Bool[Array, ""]
    outlier: Bool[Array, ""]


def update(
    learned: Filter, odds: Odds, model: Model, old: Hypothesis, strikes: Int[Array, ""], x: PyTree, y: Outputs
) -> tuple[Hypothesis, Verdict]:
    """Take in a reading, after `strikes` surprising ones in a row."""
    seen, patient = jnp.isfinite(y), strikes < _PATIENCE
    forecast = Forecast.of(model, old.estimate, x, seen).widen(old.slip)
    e, m = jnp.clip(jnp.where(seen, forecast.output - y, 0) / model.unit, -FAR, FAR), forecast.count

    # The slip that would make this error an ordinary one. Only a run of surprises can make it a large one.
    expected = forecast.spread + forecast.noise(model, old.estimate)
    excess = (e**2 / expected).sum() - m
    slipped = (excess > 3 * m + 12) & (old.age > 0)
    slip = excess / jnp.maximum((forecast.reach / expected).sum(), 1e-12)
    slip = jnp.where(slipped, jnp.minimum(slip, jnp.where(patient, 1, 100)), 0)
    estimate, fit = learned.correct(model, old.estimate, forecast.widen(slip), x, e, odds.drift)
    unmoved = student(excess + m, jnp.sqrt(expected), m, old.estimate.tails)
    evidence = jnp.where(
        slipped, jnp.logaddexp(fit.evidence + jnp.log(_SLIP_ODDS * odds.jump), unmoved), fit.evidence
    )

    # The steps of a sound filter are uncorrelated, so `trend` shows a drift too slow to surprise.
    trend = _TREND_DECAY * old.trend + (estimate.mean - old.estimate.mean) / jnp.sqrt(fit.learned + 1e-12)
    moving = (
        jnp.clip((trend**2).sum() * (1 - _TREND_DECAY**2) - _TREND_LIMIT, 0, 2) * fit.learned / len(trend)
    )
    lasting = old.slip * jnp.minimum(0.4 + 0.5 * fit.distance / m, 2)
    lasting = jnp.minimum(jnp.maximum(jnp.maximum(lasting, slip / 4), moving), 1)
    blur = forecast.spread.sum() / (forecast.reach.sum() + 1e-6)
    new = Hypothesis(estimate, trend, lasting, 0.8 * old.blur + 0.2 * blur, old.age + 1)

    scales = jnp.where(seen, odds.outlier_noise, 1)
    wild = jnp.log(odds.outlier) + student(((e / scales) ** 2).sum(), scales, m, _OUTLIER_TAILS)
    wild = jnp.where((old.age > 0) & patient, wild, -jnp.inf)
    valid = all_finite((trend, evidence, fit.learned, estimate.misfit))
    outlier = ~valid | (wild > evidence)
    surprised = slipped | outlier | (fit.distance > m + 3 * jnp.sqrt(2 * m) + 4)
    return new, Verdict(jnp.where(valid, jnp.logaddexp(evidence, wild), -FAR), surprised, outlier)
