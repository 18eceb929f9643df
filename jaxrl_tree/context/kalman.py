"""One hypothesis about the context, and its update: a Kalman step whose knobs a small network sets.

With J = de/dp, the plain step is S = J P J' + R, p' = p - P J' S^-1 e, P' = P - P J' S^-1 J P. It is exact
for a linear model. For any other, the step is tried first and the *bend*, by which the error there differs
from its linear forecast, is measured. The network says how much of the bend to correct, how much to count as
noise, and how much doubt to put back into P.
"""

import math

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PyTree

from jaxrl_tree import dhp
from jaxrl_tree.context.model import Guess, Model, Outputs
from jaxrl_tree.core import linalg
from jaxrl_tree.core.pytree import Struct, all_finite, select

Scalar = Float[Array, ""]

FEATURES, KNOBS = 7, 8
_TAILS, _OUTLIER_TAILS = 12.0, 2.0  # degrees of freedom of Student's t
_PATIENCE = 2  # wild readings in a row that may be set aside
_SLIP_ODDS = 0.03  # of a small unforeseen move, against a jump
_TREND_DECAY, _TREND_LIMIT = 0.9, 6.0
_ROUNDING = 1e-5  # one float32 update cannot shrink a variance by much more
_FAR = 1e8  # errors are cut here, so that their squares stay finite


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
    """A Gaussian over p.

    Attributes:
        mean: the guess.
        covariance: P.
        misfit: the share of J P J' that the next forecast adds to R, since the model is not linear.
        surprise: a running mean of log(e' S^-1 e / m).
        trend: a fading sum of the steps, each scaled to unit variance. It grows when the context is moving.
        slip: the variance added at each step for movement that the family did not foresee.
        blur: the variance of a sphere that would leave the outputs as uncertain as P does.
        age: observations used.
        strikes: surprising readings in a row.
    """

    mean: Guess
    covariance: Float[Array, "n n"]
    misfit: Scalar
    surprise: Scalar
    trend: Guess
    slip: Scalar
    blur: Scalar
    age: Int[Array, ""]
    strikes: Int[Array, ""]

    @classmethod
    def create(cls, mean: Guess, covariance: Float[Array, "n n"], misfit: Scalar) -> "Hypothesis":
        zero, none = jnp.zeros(()), jnp.zeros((), jnp.int32)
        return cls(mean, covariance, misfit, zero, jnp.zeros_like(mean), zero, zero, none, none)


class Verdict(Struct):
    """How a hypothesis fared: the log density it gave the reading, and whether it set the reading aside."""

    evidence: Scalar
    outlier: Bool[Array, ""]


def update(
    network: dhp.MLP,
    weights: PyTree,
    odds: Odds,
    model: Model,
    old: Hypothesis,
    x: PyTree,
    e: Outputs,
    seen: Bool[Array, " m"],
) -> tuple[Hypothesis, Verdict]:
    """Take in the feedback e that the hypothesis' own guess gave at x."""
    p, n, m = old.mean, len(old.mean), jnp.maximum(seen.sum(dtype=float), 1)
    y, jacobian = model.linearise(p, x, seen)
    valid = all_finite((e, jacobian))
    e = jnp.clip(e, -_FAR, _FAR)
    variance, gram = linalg.diagonal(old.covariance), linalg.matmul(jacobian, jacobian.T)
    cross = linalg.matvec(old.covariance[None], jacobian)  # J P
    forecast = linalg.matvec(jacobian[None], cross)  # J P J'
    spread, reach = jnp.abs(linalg.diagonal(forecast)), linalg.diagonal(gram)
    noise = model.noise**2 + lax.stop_gradient(_rounding(model, y, jacobian, variance))
    noise = noise + old.misfit * spread.sum() / m

    # An error far beyond the forecast is a slip of the context, if it is not an outlier or a jump.
    expected = spread + noise
    excess = (e**2 / expected).sum() - m
    slipped = (excess > 3 * m + 12) & (old.age > 0)
    slip = excess / jnp.maximum((reach / expected).sum(), 1e-12)
    slip = jnp.where(slipped, jnp.minimum(slip, jnp.where(old.strikes < _PATIENCE, 1, 1e4)), 0)
    slip = lax.stop_gradient(slip)
    cross, forecast = cross + slip * jacobian, forecast + slip * gram

    def factor(extra: Array | float) -> Array:
        total = jnp.where(seen, noise + extra + _ROUNDING * slip * reach, 1)
        return linalg.cholesky(forecast + jnp.diag(total), jnp.sqrt(total.min() / 2))

    root = factor(0.0)
    whitened = linalg.solve_lower(root, e)
    distance = (whitened**2).sum()
    evidence = student(distance, linalg.diagonal(root), m, _TAILS)
    evidence += jnp.where(slipped, jnp.log(_SLIP_ODDS * odds.jump), 0)

    frozen = lax.stop_gradient((p, root, cross, whitened, jacobian, y))
    bend = _bend(model, x, seen, *frozen)
    bent, size = (bend**2).sum() / m, (e**2).sum() / m
    surprise = jnp.log(distance / m + 1e-2)
    logs = jnp.stack([size, spread.sum() / m, bent, jnp.abs(variance).mean(), (model.noise**2).mean()])
    features = jnp.append(
        jnp.log(logs + 1e-6) / 4 + 1, jnp.stack([jnp.minimum(surprise, 4), old.surprise]) / 2
    )
    knobs = 3 * jnp.tanh(network.apply(weights, lax.stop_gradient(features)))  # type: ignore[arg-type]
    bend_noise, error_noise, bend_doubt, step_doubt, misfit, drift = jnp.exp(
        2 * knobs[:6] + jnp.array([0.0, -6, -2, -6, -5, 0])
    )
    length, correction = 2 * jax.nn.sigmoid(knobs[6] / 2), jax.nn.sigmoid(2 * knobs[7])

    root = factor(bend_noise * bent + error_noise * size)
    solved = linalg.solve_lower(root, jnp.concatenate([cross.T, (e + correction * bend)[None]]))
    gain, whitened = solved[:-1], solved[-1]
    mean = model.confine(p - length * linalg.matvec(gain, whitened), p)
    defined = (jnp.isfinite(model.output(lax.stop_gradient(mean), x)) | ~seen).all()
    mean = jnp.where(defined, mean, jnp.clip(mean, model.low, model.high))

    learned = lax.stop_gradient((gain**2).sum()) + 1e-30
    trend = lax.stop_gradient(_TREND_DECAY * old.trend + (mean - p) * lax.rsqrt(learned))
    moving = jnp.clip((trend**2).sum() * (1 - _TREND_DECAY**2) - _TREND_LIMIT, 0, 2) * learned / n
    lasting = old.slip * jnp.minimum(0.4 + 0.5 * lax.stop_gradient(distance) / m, 2)
    lasting = jnp.minimum(jnp.maximum(jnp.maximum(lasting, slip / 4), moving), 1)
    typical = reach.sum() / m + 1e-6
    doubt = bend_doubt * bent / typical + step_doubt * ((mean - p) ** 2).mean() + drift * odds.drift + lasting
    # No doubt is added far past the variance of the family, so directions that are never excited stay bounded.
    added = slip + (doubt + 1e-6 * variance) * jnp.clip(3 - variance, 0, 1)
    covariance = old.covariance + jnp.diag(added) - linalg.matmul(gain, gain.T)

    surprised = slipped | (distance > m + 3 * jnp.sqrt(2 * m) + 4) | ~valid
    strikes = jnp.where(surprised, old.strikes + 1, 0)
    blur, surprise = spread.sum() / m / typical, 0.7 * old.surprise + 0.3 * jnp.minimum(surprise, 4)
    new = Hypothesis(mean, covariance, misfit, surprise, trend, lasting, blur, old.age + 1, strikes)

    scales = jnp.where(seen, odds.outlier_noise, 1)
    wild = jnp.log(odds.outlier) + student(((e / scales) ** 2).sum(), scales, m, _OUTLIER_TAILS)
    wild = jnp.where((old.age > 0) & (old.strikes < _PATIENCE), wild, -jnp.inf)
    valid &= all_finite((mean, evidence, learned))
    outlier = ~valid | (wild > evidence)
    evidence = jnp.where(valid, jnp.logaddexp(evidence, wild), -_FAR)
    return select(outlier, old.replace(strikes=old.strikes + 1), new), Verdict(evidence, outlier)


def student(distance: Scalar, pivots: Outputs, m: Scalar, tails: float) -> Scalar:
    """The log density of Student's t in m dimensions, from the squared whitened distance and the pivots."""

    # Stirling's series stands in for the log gamma function, which does not fit in one kernel.
    def log_gamma(z: Array | float) -> Array:
        return (z - 0.5) * jnp.log(z) - z + 1 / (12 * z)

    constant = log_gamma((tails + m) / 2) - log_gamma(tails / 2) - m / 2 * math.log(tails * math.pi)
    return constant - jnp.log(pivots).sum() - (tails + m) / 2 * jnp.log1p(distance / tails)


def _rounding(model: Model, y: Outputs, jacobian: Float[Array, "m n"], variance: Guess) -> Outputs:
    """The noise that rounding adds to a reading, to the parameters and to the update of P."""
    epsilon = float(jnp.finfo(y.dtype).eps)
    grain = epsilon * model.centre / jnp.where(model.scale > 0, model.scale, jnp.inf)
    own = jnp.nan_to_num((2 * epsilon * y / model.unit) ** 2)
    return 1e-8 + own + linalg.matvec(jacobian**2, _ROUNDING * jnp.abs(variance) + grain**2)


def _bend(
    model: Model,
    x: PyTree,
    seen: Array,
    p: Guess,
    root: Array,
    cross: Array,
    whitened: Array,
    jacobian: Array,
    y: Array,
) -> Outputs:
    """How far the error after a plain Kalman step is from its linear forecast."""
    trial = model.confine(p - linalg.matvec(linalg.solve_lower(root, cross.T), whitened), p)
    linear = linalg.matvec(jacobian, trial - p)
    bend = (model.output(trial, x) - y) / model.unit - linear
    return jnp.where(seen, jnp.clip(jnp.where(jnp.isfinite(bend), bend, linear), -_FAR, _FAR), 0)
