"""The learned filter: a Kalman step whose knobs a small network sets.

With J = de/dp, the plain step is S = J P J' + R, p' = p - P J' S^-1 e, P' = P - P J' S^-1 J P. It is exact
for a linear model. For any other, the step is tried first and the *bend*, by which the error there differs
from its linear forecast, is measured. The network says how much of the bend to correct, how much to count as
noise, and how much doubt to put back into P.
"""

from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, PRNGKeyArray, PyTree

from jaxrl_tree import dhp
from jaxrl_tree.context.model import Guess, Model, Outputs
from jaxrl_tree.core import linalg
from jaxrl_tree.core.pytree import Struct, static

Scalar = Float[Array, ""]
Rows = Float[Array, "m n"]

FAR = 1e8  # errors are cut here, so that their squares stay finite
FIRST_TAILS = 12.0  # the degrees of freedom of an estimate's first forecast
_ROUNDING = 1e-5  # one float32 update cannot shrink a variance by much more
_PACE = 3.0  # the prior has further to go than the network's weights, so it learns this much faster
_FEATURES = 6
# Before training: the logarithms of the knobs in `Filter.correct`.
_UNTRAINED = 0.0, -6.0, -2.0, -6.0, -5.0, 0.0, 0.0, 0.0, 2.0


class Estimate(Struct):
    """A Gaussian over p, and the network's recurrent state.

    Attributes:
        mean: the guess.
        covariance: P.
        misfit: the share of J P J' that the next forecast adds to R, since the model is not linear.
        tails: the degrees of freedom of the next forecast, a Student's t.
        surprise: a running mean of log(e' S^-1 e / m).
    """

    mean: Guess
    covariance: Float[Array, "n n"]
    misfit: Scalar
    tails: Scalar
    surprise: Scalar


class Forecast(Struct):
    """What an estimate expects at one input. The rows of outputs that were not read are zero.

    Attributes:
        seen: which outputs were read.
        output: N(x, p).
        jacobian: J.
        cross: J P.
        widened: the variance added to every parameter since the estimate was made.
    """

    seen: Bool[Array, " m"]
    output: Outputs
    jacobian: Rows
    cross: Rows
    widened: Scalar

    @classmethod
    def of(cls, model: Model, estimate: Estimate, x: PyTree, seen: Bool[Array, " m"]) -> "Forecast":
        output, jacobian = model.linearise(estimate.mean, x, seen)
        cross = model.by_rows(lambda row: linalg.matvec(estimate.covariance, row), jacobian)
        return cls(seen, output, jacobian, cross, jnp.zeros(()))

    @property
    def count(self) -> Scalar:
        """m, the outputs read."""
        return jnp.maximum(self.seen.sum(dtype=float), 1)

    @property
    def spread(self) -> Outputs:
        """The diagonal of J P J'."""
        return jnp.abs(linalg.dot(self.cross, self.jacobian))

    @property
    def reach(self) -> Outputs:
        """The diagonal of J J'."""
        return linalg.dot(self.jacobian, self.jacobian)

    def widen(self, variance: Scalar) -> "Forecast":
        """The forecast of P + variance I."""
        return self.replace(cross=self.cross + variance * self.jacobian, widened=self.widened + variance)

    def noise(self, model: Model, estimate: Estimate) -> Outputs:
        """R: the sensor's noise, the misfit, and the rounding of the reading, of the parameters and of P."""
        epsilon = float(jnp.finfo(self.output.dtype).eps)
        grain = epsilon * model.centre / jnp.where(model.scale > 0, model.scale, jnp.inf)
        variance = jnp.abs(linalg.diagonal(estimate.covariance)) + self.widened
        rounding = linalg.matvec(self.jacobian**2, _ROUNDING * variance + grain**2)
        rounding += jnp.where(self.seen, 2 * epsilon * self.output / model.unit, 0) ** 2 + 1e-8
        misfit = estimate.misfit * self.spread.sum() / self.count
        return jnp.where(self.seen, model.noise**2 + lax.stop_gradient(rounding) + misfit, 1)


class Fit(Struct):
    """How a reading suited an estimate.

    Attributes:
        evidence: its log density.
        distance: e' S^-1 e.
    """

    evidence: Scalar
    distance: Scalar


class Filter(Struct):
    """The learned weights.

    Attributes:
        hidden: the network's hidden layers.
        network: its weights.
        prior: rows that set the mean and the variances with which the search for a context never seen
            begins, and each parameter's share of the doubt.
        misfit: sets the first `Estimate.misfit`.
    """

    hidden: tuple[int, ...] = static()
    network: PyTree
    prior: Float[Array, "3 n"]
    misfit: Scalar

    @classmethod
    def create(cls, key: PRNGKeyArray, hidden: tuple[int, ...], mean: Guess) -> "Filter":
        network = dhp.MLP(len(_UNTRAINED), hidden).init(key, jnp.zeros(_FEATURES))
        return cls(hidden, network, jnp.stack([mean, 0 * mean, 0 * mean]) / _PACE, jnp.zeros(()))

    def begin(self, mean: Guess, covariance: Float[Array, "n n"]) -> Estimate:
        """An estimate that has seen nothing."""
        return Estimate(
            mean,
            covariance,
            jnp.exp(_PACE * self.misfit - 5),
            jnp.full((), FIRST_TAILS, float),
            jnp.zeros(()),
        )

    def broad(self) -> Estimate:
        """The estimate for a context never seen."""
        return self.begin(_PACE * self.prior[0], jnp.diag(jnp.exp(_PACE * self.prior[1])))

    def correct(
        self, model: Model, old: Estimate, forecast: Forecast, x: PyTree, e: Outputs, drift: Scalar
    ) -> tuple[Estimate, Fit]:
        """Take in the feedback e that the estimate's own guess gave at x."""
        p, m, noise = old.mean, forecast.count, forecast.noise(model, old)
        variance = jnp.abs(linalg.diagonal(old.covariance))
        gains, whitened, pivots = eliminate(forecast.jacobian, forecast.cross, e, noise)
        distance = (whitened**2).sum()
        bend = _bend(model, x, *lax.stop_gradient((p, forecast, -linalg.matvec(gains.T, whitened))))

        bent, size = (bend**2).sum() / m, (e**2).sum() / m
        surprise = lax.stop_gradient(jnp.minimum(jnp.log(distance / m + 1e-2), 4))
        sizes = jnp.stack([size, forecast.spread.sum() / m, bent, variance.mean()])
        features = jnp.append(jnp.log(sizes + 1e-6) / 4 + 1, jnp.stack([surprise, old.surprise]) / 2)
        knobs = dhp.MLP(len(_UNTRAINED), self.hidden).apply(self.network, lax.stop_gradient(features))
        knobs = jnp.exp(jnp.array(_UNTRAINED) + jnp.array([6.0] * 7 + [1.5, 3]) * jnp.tanh(knobs))  # type: ignore[arg-type]
        bend_noise, error_noise, bend_doubt, step_doubt, misfit, drift_doubt, correction, length, tails = (
            knobs
        )

        noise += bend_noise * bent + error_noise * size
        corrected = e + correction / (1 + correction) * bend
        gains, whitened, _ = eliminate(forecast.jacobian, forecast.cross, corrected, noise)
        step = -2 * length / (1 + length) * linalg.matvec(gains.T, whitened)
        mean = model.confine(p + step, p)
        defined = (jnp.isfinite(model.output(lax.stop_gradient(mean), x)) | ~forecast.seen).all()
        mean = jnp.where(defined, mean, lax.stop_gradient(jnp.clip(mean, model.low, model.high)))

        moves = lax.stop_gradient(
            jnp.stack([bent / (forecast.reach.sum() / m + 1e-6), (step**2).mean(), drift])
        )
        doubt = linalg.dot(jnp.stack([bend_doubt, step_doubt, drift_doubt]), moves) * jnp.exp(
            _PACE * self.prior[2]
        )
        # Little is added past the family's own variance, so directions that are never excited stay bounded.
        room = lax.stop_gradient(jnp.clip(3 - variance, 0, 1))
        added = forecast.widened + (doubt + 1e-6 * lax.stop_gradient(variance)) * room
        covariance = downdate(old.covariance + jnp.diag(added), gains)
        new = Estimate(mean, covariance, misfit, 2 + tails, 0.7 * old.surprise + 0.3 * surprise)
        return new, Fit(student(distance, pivots, m, old.tails), distance)


def eliminate(jacobian: Rows, cross: Rows, e: Outputs, noise: Outputs) -> tuple[Rows, Outputs, Outputs]:
    """L^-1 J P, L^-1 e and the diagonal of L, where L L' = J P J' + diag(noise), one output at a time."""

    def step(rest: Array, output: Any) -> tuple[Array, Any]:
        index, row, noise = output
        own = linalg.take(rest, index, 0)
        pivot = jnp.sqrt(jnp.maximum(linalg.dot(own[:-1], row), 0) + noise)
        own = own / pivot
        return rest - linalg.outer(linalg.matvec(jacobian, own[:-1]), own), (own, pivot)

    start, outputs = jnp.concatenate([cross, e[:, None]], 1), (jnp.arange(len(e)), jacobian, noise)
    _, (solved, pivots) = lax.scan(step, start, outputs)
    return solved[:, :-1], solved[:, -1], pivots


def downdate(covariance: Float[Array, "n n"], gains: Rows) -> Float[Array, "n n"]:
    """P - G'G. As a sum of outer products it stays exactly symmetric, and fits in one kernel."""
    if len(gains) <= 8:
        return covariance - sum(linalg.outer(gain, gain) for gain in gains)
    return lax.scan(lambda rest, gain: (rest - linalg.outer(gain, gain), None), covariance, gains)[0]


def student(distance: Scalar, pivots: Outputs, m: Scalar, tails: Scalar | float) -> Scalar:
    """The log density of Student's t in m dimensions, from the squared whitened distance and the pivots."""

    def log_gamma(z: Array | float) -> Array:  # Stirling's series, as `lgamma` does not fit in one kernel
        return (z - 0.5) * jnp.log(z) - z + 1 / (12 * z)

    constant = log_gamma((tails + m) / 2) - log_gamma(tails / 2) - m / 2 * jnp.log(tails * jnp.pi)
    return constant - jnp.log(pivots).sum() - (tails + m) / 2 * jnp.log1p(distance / tails)


def _bend(model: Model, x: PyTree, p: Guess, forecast: Forecast, step: Guess) -> Outputs:
    """How far the error after a step is from its linear forecast; all of the way, off the model's domain."""
    trial = model.confine(p + step, p)
    linear = linalg.matvec(forecast.jacobian, trial - p)
    bend = (model.output(trial, x) - forecast.output) / model.unit - linear
    return jnp.where(forecast.seen, jnp.clip(jnp.where(jnp.isfinite(bend), bend, linear), -FAR, FAR), 0)
