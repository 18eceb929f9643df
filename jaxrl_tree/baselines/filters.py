"""What a discerner is compared with: online optimisers, and Kalman filters of three kinds.

Each function returns a `context.Discerner`, so `context.prior`, `observe` and `track` run it. All get what
the default discerner gets from the family: its scales, its range and its noise. Settings are in those units.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree

from jaxrl_tree import context
from jaxrl_tree.context import Discerner, Family
from jaxrl_tree.context.discerner import Opinion, guarded
from jaxrl_tree.context.hypothesis import Odds
from jaxrl_tree.context.model import Guess, Model, Outputs, measure
from jaxrl_tree.core import checks, linalg, sharding
from jaxrl_tree.core.pytree import Struct, select, static, take
from jaxrl_tree.core.xla.compilation import quick_jit
from jaxrl_tree.filtering import gaussian_sum, kalman
from jaxrl_tree.filtering.kalman import Moments, Projection, Scalar

Grid = Mapping[str, Sequence[float]]
Linearisation = tuple[Moments, Outputs, Projection, Outputs]  # a prior, and its e, J and R at one reading

_RATES = tuple(0.002 * 1.5**i for i in range(22))
_SMALL = 0, 1e-6, 1e-5, 1e-4, 3e-4, 1e-3, 3e-3, 0.01, 0.03, 0.1, 0.3, 1
_ROUNDING = 1e-5  # one update cannot shrink a variance by much more
_OFFSETS = 0.3, 0.6, 1, 1.5


class _Rule(Struct):
    """What the baselines share.

    Attributes:
        toward: a guess off any saddle at the mean context.
        offset: how far the first guess is from the mean context toward it.
    """

    toward: Guess
    offset: Scalar

    def start(self, model: Model) -> Any:
        return (self.offset * self.toward,)

    def opinion(self, model: Model, state: Any) -> Opinion:
        return Opinion(state[0])


class SGD(_Rule):
    """p' = p - rate J'e: backpropagation."""

    rate: Scalar

    GRID: ClassVar[Grid] = {"rate": _RATES, "offset": _OFFSETS}

    def observe(self, model: Model, state: tuple[Guess], x: PyTree, y: Outputs) -> tuple[Any, Array]:
        (p,), (e, jacobian) = state, _linearise(model, state[0], x, y)
        return guarded(state, (model.confine(p - self.rate * linalg.matvec(jacobian.T, e), p),))


class Adam(_Rule):
    """Adam on the same gradient."""

    rate: Scalar
    momentum: Scalar
    decay: Scalar

    GRID: ClassVar[Grid] = {
        "rate": _RATES,
        "momentum": (0, 0.3, 0.5, 0.7, 0.9),
        "decay": (0.9, 0.99, 0.999),
        "offset": _OFFSETS,
    }

    def start(self, model: Model) -> Any:
        return self.offset * self.toward, 0 * self.toward, 0 * self.toward, jnp.zeros(())

    def observe(self, model: Model, state: Any, x: PyTree, y: Outputs) -> tuple[Any, Array]:
        (p, first, second, count), (e, jacobian) = state, _linearise(model, state[0], x, y)
        gradient, count = linalg.matvec(jacobian.T, e), count + 1
        first = self.momentum * first + (1 - self.momentum) * gradient
        second = self.decay * second + (1 - self.decay) * gradient**2
        step = first / (1 - self.momentum**count) / (jnp.sqrt(second / (1 - self.decay**count)) + 1e-8)
        return guarded(state, (model.confine(p - self.rate * step, p), first, second, count))


class GaussNewton(_Rule):
    """p' = p - rate J'(J J' + (damping + relative mean e^2) I)^-1 e; with one output, normalised LMS."""

    rate: Scalar
    damping: Scalar
    relative: Scalar

    GRID: ClassVar[Grid] = {
        "damping": (*_SMALL, 3),
        "relative": (*_SMALL, 3),
        "rate": (0.2, 0.4, 0.6, 0.8, 1, 1.2),
        "offset": _OFFSETS,
    }

    def observe(self, model: Model, state: tuple[Guess], x: PyTree, y: Outputs) -> tuple[Any, Array]:
        (p,), (e, jacobian) = state, _linearise(model, state[0], x, y)
        damping = jnp.full_like(e, self.damping + self.relative * (e**2).mean() + 1e-6)
        step = kalman.correction(Projection(jacobian, jacobian), -e, damping).step
        return guarded(state, (model.confine(p + self.rate * step, p),))


class EKF(_Rule):
    """The extended Kalman filter, with a reset to the prior and the skipping of outliers. See `ekf`."""

    process: Scalar
    floor: Scalar
    relative: Scalar
    threshold: Scalar
    pull: Scalar
    patience: Scalar
    breadth: Scalar
    mean: Guess
    covariance: Float[Array, "n n"]
    iterations: int = static(default=1)

    GRID: ClassVar[Grid] = {
        "process": _SMALL,
        "relative": _SMALL,
        "floor": _SMALL,
        "threshold": (2, 3, 5, 8, 15, 30, 60, 150, 1e3, 1e30),
        "patience": (0, 1, 2),
        "pull": (0, 0.25, 0.5, 0.75, 1),
        "offset": _OFFSETS,
        "breadth": (0.25, 0.5, 1, 2),
    }

    def start(self, model: Model) -> tuple[Guess, Array, Int[Array, ""]]:
        return self.mean + self.offset * self.toward, self.breadth * self.covariance, jnp.zeros((), jnp.int32)

    def opinion(self, model: Model, state: Any) -> Opinion:
        return Opinion(state[0], linalg.diagonal(state[1]))

    def uncertainty(self, model: Model, state: Any) -> Array:
        return state[1]

    def observe(self, model: Model, state: Any, x: PyTree, y: Outputs) -> tuple[Any, Array]:
        (p, covariance, skipped), (first, broad, _) = state, self.start(model)
        held = _, e, projection, noise = _forecast(model, Moments(p, covariance), x, y, self.floor)
        surprised = (e**2).sum() > self.threshold * (projection.variance.sum() + noise.sum())
        skip = surprised & (skipped.astype(float) < self.patience)
        reset = Moments(p + self.pull * (first - p), broad)
        forecast = lax.cond(
            surprised & ~skip, lambda: _forecast(model, reset, x, y, self.floor), lambda: held
        )
        posterior, _ = _correct(model, forecast, x, y, self.relative, self.iterations)
        new = posterior.mean, kalman.predict(posterior, self.process * self.covariance).covariance
        skip |= ~jnp.isfinite(posterior.mean).all()
        return (*select(skip, state[:2], new), jnp.where(skip, skipped + 1, 0)), skip


class IMM(_Rule):
    """The interacting-multiple-model filter (Blom and Bar-Shalom, 1988), of iterated EKFs. See `imm`."""

    process: Scalar
    settling: Scalar
    stay: Scalar
    floor: Scalar
    relative: Scalar
    breadth: Scalar
    wariness: Scalar
    odds: Odds
    iterations: int = static()

    GRID: ClassVar[Grid] = {
        "relative": _SMALL,
        "process": _SMALL,
        "settling": _SMALL,
        "floor": _SMALL,
        "stay": (0, 0.3, 0.6, 0.8, 0.9, 0.95, 0.99),
        "offset": _OFFSETS,
        "breadth": (0.125, 0.25, 0.5, 1, 2, 4),
        "wariness": (1e-6, 1e-4, 1e-3, 0.01, 0.1, 1, 10),
    }

    def start(self, model: Model) -> tuple[Moments, Float[Array, " 4"]]:
        """Each mode's Gaussian and probability: steady, a wild reading, a jump, and settling after one."""
        broad = Moments(self.offset * self.toward, self.breadth * jnp.eye(len(self.toward)))
        return jax.tree.map(lambda x: jnp.stack([x] * 4), broad), jnp.eye(4)[2]

    def opinion(self, model: Model, state: Any) -> Opinion:
        merged = gaussian_sum.collapse(*state)
        return Opinion(merged.mean, linalg.diagonal(merged.covariance))

    def uncertainty(self, model: Model, state: Any) -> Array:
        return gaussian_sum.collapse(*state).covariance

    def observe(self, model: Model, state: Any, x: PyTree, y: Outputs) -> tuple[Any, Array]:
        (modes, chances), broad, odds = state, take(self.start(model)[0], 0), self.odds
        jump, wild, ones = self.wariness * odds.jump, odds.outlier, jnp.ones(4)
        calm, settles = jnp.maximum(1 - jump - wild, 0.1), jnp.array([0, 0, 1, self.stay])
        into = (
            jnp.stack([calm * (1 - settles), wild * ones, jump * ones, calm * settles]) * chances[None]
            + 1e-30
        )
        declared = odds.drift + odds.random_walk

        def mode(shares: Array, jumped: Array, process: Scalar, outlier: Array) -> tuple[Moments, Scalar]:
            prior = kalman.predict(
                gaussian_sum.collapse(modes, shares / shares.sum()),
                (process + declared) * jnp.ones_like(self.toward),
            )
            floor = self.floor + outlier * odds.outlier_noise**2
            forecast = _forecast(model, select(jumped > 0, broad, prior), x, y, floor)
            posterior, fit = _correct(model, forecast, x, y, self.relative, self.iterations)
            return posterior, jnp.log(shares.sum()) - fit.distance / 2 - jnp.log(fit.pivots).sum()

        process = jnp.stack([self.process] * 3 + [self.settling])
        modes, scores = lax.map(lambda row: mode(*row), (into, jnp.eye(4)[2], process, jnp.eye(4)[1]))
        state, lost = guarded(state, (modes, jax.nn.softmax(scores)))
        return state, lost | (state[1][1] > 0.5)


def sgd(key: PRNGKeyArray, family: Family, rate: float = 0.1, offset: float = 1.0) -> Discerner:
    """Stochastic gradient descent on the squared error."""
    return _build(SGD, key, family, rate=rate, offset=offset)


def adam(
    key: PRNGKeyArray,
    family: Family,
    rate: float = 0.1,
    momentum: float = 0.0,
    decay: float = 0.999,
    offset: float = 1.0,
) -> Discerner:
    """Adam on the squared error."""
    return _build(Adam, key, family, rate=rate, momentum=momentum, decay=decay, offset=offset)


def gauss_newton(
    key: PRNGKeyArray,
    family: Family,
    rate: float = 1.0,
    damping: float = 0.01,
    relative: float = 0.03,
    offset: float = 1.0,
) -> Discerner:
    """One damped Gauss-Newton step on each observation."""
    return _build(GaussNewton, key, family, rate=rate, damping=damping, relative=relative, offset=offset)


@sharding.local
def ekf(
    key: PRNGKeyArray,
    family: Family,
    *,
    process: float = 0.0,
    floor: float = 0.0,
    relative: float = 0.0,
    threshold: float = 1e30,
    pull: float = 1.0,
    patience: float = 0,
    breadth: float = 1.0,
    offset: float = 1.0,
    prior: tuple[PyTree, Any] | None = None,
    iterations: int = 1,
) -> Discerner:
    """An extended Kalman filter; by default the textbook one, for a context that never changes.

    Args:
        key: samples the family for its scales.
        family: the model, its prior and its noise.
        process: the share of the prior covariance added after each observation.
        floor: a variance added to that of the noise.
        relative: the share of the mean squared error that is added as well.
        threshold: a reading surprises when |e|^2 is this many times its expected value.
        pull: how much of the way to the prior mean a reset moves the guess.
        patience: surprises in a row that are skipped as outliers before a reset.
        breadth: multiplies the prior covariance.
        offset: moves the prior mean this share of the way toward a guess that is off any saddle.
        prior: a mean like `params`, and a covariance over its leaves end to end, in the user's units. By
            default it has the family's means and variances.
        iterations: above 1, the iterated filter, which linearises anew at each result.
    """
    settings = {
        "process": process,
        "floor": floor,
        "relative": relative,
        "threshold": threshold,
        "pull": pull,
    }
    model, toward = _measure(family, key)
    mean, covariance = jnp.zeros_like(toward), jnp.eye(len(toward))
    if prior is not None:
        mean = model.standardise(model.program.params.check("the prior's mean", prior[0]))
        scale = jnp.where(model.scale > 0, model.scale, jnp.inf)
        covariance = checks.array("the prior's covariance", prior[1], covariance.shape) / linalg.outer(
            scale, scale
        )
    leaves = _checked(**settings, patience=patience, breadth=breadth, offset=offset)
    rule = EKF(
        toward,
        mean=mean,
        covariance=covariance,
        iterations=checks.integer("iterations", iterations),
        **leaves,
    )
    return Discerner(model, rule, jnp.asarray(False))


@sharding.local
def imm(
    key: PRNGKeyArray,
    family: Family,
    *,
    process: float = 0.0,
    settling: float = 1e-3,
    stay: float = 0.8,
    floor: float = 0.0,
    relative: float = 0.003,
    breadth: float = 1.0,
    wariness: float = 1.0,
    offset: float = 1.0,
    iterations: int = 2,
) -> Discerner:
    """An interacting-multiple-model filter that is told the family's dwell, drift and outliers.

    `settling` is the process noise of the mode that follows a jump, and `stay` the chance that this lasts.
    `wariness` multiplies the chance of a jump. The other settings are those of `ekf`.
    """
    model, toward = _measure(family, key)
    leaves = _checked(
        process=process,
        settling=settling,
        stay=stay,
        floor=floor,
        relative=relative,
        breadth=breadth,
        wariness=wariness,
        offset=offset,
    )
    rule = IMM(
        toward, odds=Odds.of(family, model), iterations=checks.integer("iterations", iterations), **leaves
    )
    return Discerner(model, rule, jnp.asarray(False))


@sharding.local
def tune(
    discerner: Discerner,
    key: PRNGKeyArray,
    family: Family,
    *,
    jumps: int = 30,
    dwell: int | None = None,
    passes: int = 2,
    grid: Grid | None = None,
) -> Discerner:
    """The baseline with the settings that give the least summed error on a stream of training contexts.

    The search tries every value of one setting at a time, for `passes` rounds, from the present settings.
    `jumps` and `dwell` are those of `context.exam`.
    """
    grid = discerner.rule.GRID if grid is None else grid
    if unknown := [name for name in grid if name not in discerner.rule.GRID]:
        raise ValueError(f"grid has {unknown}, expected some of {list(discerner.rule.GRID)}")
    trials = [(i, value) for i, values in enumerate(grid.values()) for value in values]
    which, values = zip((-1, 0), *trials * checks.integer("passes", passes), strict=True)
    stream = context.exam(key, family, jumps, dwell)
    return _search(discerner, family, stream, tuple(grid), jnp.array(which), jnp.array(values, float))


@functools.partial(jax.jit, static_argnums=3)
def _search(
    discerner: Discerner,
    family: Family,
    stream: context.Exam,
    names: tuple[str, ...],
    which: Array,
    values: Array,
) -> Discerner:
    def using(settings: Array) -> Discerner:
        return discerner.replace(rule=discerner.rule.replace(**dict(zip(names, settings, strict=True))))

    def attempt(best: tuple[Array, Array], trial: tuple[Array, Array]) -> tuple[tuple[Array, Array], None]:
        settings = jnp.where(jnp.arange(len(names)) == trial[0], trial[1], best[0])
        _, guesses = context.track(using(settings), context.prior(using(settings)), stream.xs, stream.ys)
        loss = context.score(family, stream.replace(probes=few), guesses).summed
        return select(loss < best[1], (settings, loss), best), None

    few = jax.tree.map(lambda x: x[:16], stream.probes)
    start = jnp.stack([getattr(discerner.rule, name) for name in names]), jnp.full((), jnp.inf, float)
    return using(lax.scan(attempt, start, (which, values))[0][0])


@quick_jit
def _measure(family: Family, key: PRNGKeyArray) -> tuple[Model, Guess]:
    model, survey = measure(family, key)
    return model, survey.off_saddle(model)


def _checked(**settings: float) -> dict[str, Array]:
    return {name: checks.setting(name, value) for name, value in settings.items()}


@sharding.local
def _build(rule: type, key: PRNGKeyArray, family: Family, **settings: float) -> Discerner:
    model, toward = _measure(family, key)
    return Discerner(model, rule(toward, **_checked(**settings)), jnp.asarray(False))


def _forecast(model: Model, prior: Moments, x: PyTree, y: Outputs, floor: Array) -> Linearisation:
    output, jacobian = model.linearise(prior.mean, x, seen := jnp.isfinite(y))
    noise = jnp.where(seen, model.noise_variance(output) + floor + 1e-10, 0)
    return prior, model.difference(output, y), model.project(prior.covariance, jacobian), noise


def _correct(
    model: Model, forecast: Linearisation, x: PyTree, y: Outputs, relative: Scalar, iterations: int
) -> tuple[Moments, kalman.Correction]:
    """Kalman's update, with the model linearised anew at each result, as in Gauss and Newton's method."""
    prior, e, projection, noise = forecast
    noise = jnp.where(jnp.isfinite(y), noise + relative * (e**2).mean(), 1)
    if iterations > 1:  # with no noise, so exact a step would leave P indefinite in float32
        variance = jnp.abs(linalg.diagonal(prior.covariance))
        noise += linalg.matvec(projection.jacobian**2, _ROUNDING * variance)
        prior = kalman.predict(prior, _ROUNDING / 10 * variance)
        projection = projection.predict(_ROUNDING / 10 * variance)
    fit = kalman.correction(projection, -e, noise)
    for _ in range(iterations - 1):
        e, jacobian = _linearise(model, p := model.confine(prior.mean + fit.step, prior.mean), x, y)
        fit = kalman.correction(
            model.project(prior.covariance, jacobian), linalg.matvec(jacobian, p - prior.mean) - e, noise
        )
    posterior = kalman.update(prior, fit)
    return posterior.replace(mean=model.confine(posterior.mean, prior.mean)), fit


def _linearise(model: Model, p: Guess, x: PyTree, y: Outputs) -> tuple[Outputs, Float[Array, "m n"]]:
    output, jacobian = model.linearise(p, x, jnp.isfinite(y))
    return model.difference(output, y), jacobian
