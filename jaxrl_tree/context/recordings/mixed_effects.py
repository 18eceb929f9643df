"""A nonlinear mixed-effects fit by first-order conditional estimation (Lindstrom and Bates, 1990).

Two steps alternate. Each unit's parameters move to their posterior mode. The model is then linearised at
those modes, and `linear` gives the population's mean, covariance and noise. Between such fits, wild readings
and odd units are set aside.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import scipy.stats

from jaxrl_tree.context.recordings.linear import Groups, Linear, Solution, variances
from jaxrl_tree.core import values

KINDS = {"additive": (True, False), "proportional": (False, True), "both": (True, True)}

_CONVERGED = 1e-3  # a gain in deviance that is not worth another round
_ROUNDS, _STEPS, _HALVINGS, _SCREENINGS = 40, 50, 6, 12
_SETBACK = 1.0  # the alternation does not descend exactly, so a step may raise the deviance by this much
_SUSPECT = 10.0  # a reading this many times further from the median than nine in ten is left out at first
_WILD = 6.0  # robust standard deviations from its forecast
_ODD = 1e-3  # the chance that a sound population has a unit set aside
_ROUNDING = 8  # the least noise, in roundings of the readings

# From each unit's parameters to the outputs (rows, m), readings less outputs (flat), and their Jacobian.
Evaluate = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray, np.ndarray]]


class Undetermined(Exception):
    """The readings say nothing of this direction among the parameters."""


class Estimate(NamedTuple):
    """The population's mean, covariance and noise (see `Linear.solve`), and each unit's parameters."""

    mean: np.ndarray
    covariance: np.ndarray
    noise: np.ndarray
    modes: np.ndarray


class Result(NamedTuple):
    """The fit.

    Attributes:
        estimate: the population and its units.
        solution: of the model linearised there.
        pooled: the one set of parameters that best fits all the readings kept.
        kept: which readings those are.
        odd: which units were set aside.
        converged: whether the estimate had stopped moving.
    """

    estimate: Estimate
    solution: Solution
    pooled: np.ndarray
    kept: np.ndarray
    odd: np.ndarray
    converged: bool


def fit(
    evaluate: Evaluate,
    groups: Groups,
    ys: np.ndarray,
    guess: np.ndarray,
    varying: np.ndarray,
    kind: str | None,
) -> Result:
    """Fit the readings (rows, m). With no `kind` of noise, the Bayesian information criterion chooses one."""
    seen, gaps = np.isfinite(ys).ravel(), np.abs(ys - np.nanmedian(ys, 0))
    usual = _usual(gaps)
    kept = seen & ~(gaps > _SUSPECT * np.where(usual > 0, usual, np.inf)).ravel()
    size = np.maximum(np.nanmedian(np.abs(ys), 0), usual)
    size = np.where(size > 0, size, 1)
    floor = _ROUNDING * np.finfo(values.precision()).eps * np.stack([size, np.ones_like(size)])
    problem = _Problem(evaluate, groups, kept, varying, floor)

    weight = np.tile(np.where(usual > 0, usual, size) ** -2.0, len(ys))
    estimate = problem.first_estimate(problem.pool(guess, weight))
    estimate = estimate._replace(noise=problem.only(kind or "both", estimate.noise))
    odd = np.zeros(len(groups.firsts), bool)
    for _ in range(_SCREENINGS):
        estimate, linear, converged = problem.converge(estimate)
        solution = linear.solve(estimate.covariance, estimate.noise)
        kept = _ordinary(groups, solution, problem.kept, seen & ~odd[groups.unit], ys.shape)
        if (kept == problem.kept).all():
            odd |= _odd(groups, solution, estimate.covariance, kept, seen, varying.sum())
            if ((kept := kept & ~odd[groups.unit]) == problem.kept).all():
                break
        problem = dataclasses.replace(problem, kept=kept)
    if kind is None:
        linear = problem.linearise(estimate)
        estimate = min((problem.rival(linear, estimate, each) for each in KINDS), key=lambda pair: pair[0])[1]
    estimate, linear, converged = problem.converge(estimate)
    solution = linear.solve(estimate.covariance, estimate.noise)
    everything = dataclasses.replace(problem, kept=problem.kept | (seen & odd[groups.unit]))
    pooled = problem.pool(
        estimate.mean, np.tile(estimate.noise[0] ** 2 + (estimate.noise[1] * size) ** 2, len(ys)) ** -1
    )
    return Result(everything.with_modes(estimate), solution, pooled, problem.kept, odd, converged)


@dataclasses.dataclass(frozen=True)
class _Problem:
    """The steps, on one choice of readings."""

    evaluate: Evaluate
    groups: Groups
    kept: np.ndarray
    varying: np.ndarray
    floor: np.ndarray

    def everyone(self, params: np.ndarray) -> np.ndarray:
        return np.broadcast_to(params, (len(self.groups.firsts), params.shape[-1]))

    def pool(self, start: np.ndarray, weight: np.ndarray) -> np.ndarray:
        """Least squares, with one set of parameters for all units."""
        one, eye = Groups(np.array([len(weight)])), np.eye(len(start))
        moves = _descend(
            lambda moves: self.evaluate(self.everyone(start + moves)),
            one,
            self.kept * weight,
            eye,
            0 * eye[:1],
            0,
        )
        return start + moves[0]

    def first_estimate(self, pooled: np.ndarray) -> Estimate:
        """Spreads at which each parameter alone would explain what the pooled fit leaves."""
        outputs, residuals, jacobian = self.evaluate(self.everyone(pooled))
        squares = np.ma.masked_where(~self.kept, residuals**2).reshape(outputs.shape).mean(0).filled(0)
        left = np.maximum(np.sqrt(squares), self.floor[0])
        rows = (jacobian / np.tile(left, len(outputs))[:, None])[self.kept]
        effect = np.sqrt((rows**2).mean(0))
        _, singular, directions = np.linalg.svd(np.linalg.qr(rows / np.where(effect > 0, effect, 1), "r"))
        if len(singular) < len(pooled) or not singular[-1] > 1e-6 * singular[0]:
            raise Undetermined(directions[-1], pooled)
        level = np.sqrt(np.nanmean(outputs**2, 0)) + left
        noise = np.maximum(np.stack([left, left / level]) / 2, self.floor)
        return Estimate(pooled, np.diag(self.varying / effect**2) / len(pooled), noise, self.everyone(pooled))

    def only(self, kind: str, noise: np.ndarray) -> np.ndarray:
        """A noise of this kind. The floor stays under a proportional one, for outputs of 0."""
        additive, proportional = KINDS[kind]
        return np.stack([noise[0] if additive else self.floor[0], noise[1] * proportional])

    def rival(self, linear: Linear, both: Estimate, kind: str) -> tuple[float, Estimate]:
        """The information criterion of a kind of noise, and the estimate under it."""
        level = np.sqrt(np.mean(linear.outputs**2, 0)) + self.floor[0]
        total = np.hypot(both.noise[0], both.noise[1] * level)
        start = both.noise if kind == "both" else self.only(kind, np.stack([total, total / level]))
        covariance, noise = linear.maximise(both.covariance, start, self.varying, self.floor)
        penalty = sum(KINDS[kind]) * noise.shape[1] * np.log(self.kept.sum())
        return linear.solve(covariance, noise).deviance + penalty, both._replace(
            covariance=covariance, noise=noise
        )

    def with_modes(self, estimate: Estimate) -> Estimate:
        """Each unit at its posterior mode, searched for from the nearest point that the population allows."""
        scale = np.sqrt(np.diag(estimate.covariance))
        safe = np.where(scale > 0, scale, 1)
        spectrum, axes = np.linalg.eigh(estimate.covariance / np.outer(safe, safe))
        root = axes * np.sqrt(np.maximum(spectrum, 0))
        start = (estimate.modes - estimate.mean) / safe @ np.linalg.pinv(root, 1e-6).T
        root = scale[:, None] * root

        def evaluate(draws: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
            return self.evaluate(estimate.mean + draws @ root.T)

        outputs = np.nan_to_num(self.evaluate(estimate.modes)[0])
        weight = self.kept / variances(estimate.noise, outputs).sum(0).ravel()
        return estimate._replace(
            modes=estimate.mean + _descend(evaluate, self.groups, weight, root, start, 1) @ root.T
        )

    def linearise(self, estimate: Estimate) -> Linear:
        """About the modes, with the present mean as the origin."""
        outputs, residuals, jacobian = self.evaluate(estimate.modes)
        z = residuals + (jacobian * (estimate.modes - estimate.mean)[self.groups.unit]).sum(1)
        lost = ~np.isfinite(z) & ~self.kept
        z, jacobian = np.where(lost, 0, z), np.where(lost[:, None], 0, jacobian)
        return Linear(self.groups, z, jacobian, np.nan_to_num(outputs, posinf=0, neginf=0), self.kept)

    def converge(self, estimate: Estimate) -> tuple[Estimate, Linear, bool]:
        """Alternate the two steps. A step is shortened while it makes the fit worse."""

        def judge(estimate: Estimate) -> tuple[Estimate, Linear, float]:
            linear = self.linearise(estimate := self.with_modes(estimate))
            if not np.isfinite(linear.z).all():
                return estimate, linear, np.inf
            found = linear.solve(estimate.covariance, estimate.noise)
            return estimate, linear, found.deviance + found.mean @ found.information @ found.mean

        (estimate, linear, deviance), share, last_gain = judge(estimate), 1.0, np.inf
        for _ in range(_ROUNDS):
            covariance, noise = linear.maximise(estimate.covariance, estimate.noise, self.varying, self.floor)
            best = linear.solve(covariance, noise)
            if (gain := deviance - best.deviance) < _CONVERGED:
                return estimate, linear, True
            share, last_gain = share / 2 if gain > last_gain else min(1.5 * share, 1), gain
            mean = estimate.mean + best.mean
            aim = Estimate(mean, covariance, noise, mean + best.pulls @ covariance)
            for step in share * 0.5 ** np.arange(_HALVINGS):
                trial = judge(
                    Estimate(*(old + step * (new - old) for old, new in zip(estimate, aim, strict=True)))
                )
                if trial[2] < deviance + _SETBACK:
                    break
            else:  # the linearisation leads nowhere better
                return estimate, linear, True
            estimate, linear, deviance = trial
        return estimate, linear, gain < _SETBACK


def _descend(
    evaluate: Evaluate, groups: Groups, weight: np.ndarray, root: np.ndarray, start: np.ndarray, prior: float
) -> np.ndarray:
    """Each unit's u that minimises sum(weight residual^2) + prior |u|^2, by Levenberg and Marquardt's method.

    `evaluate` takes u, and its Jacobian is in parameters that move by `root` u.
    """
    scale, eye = np.sqrt(weight)[:, None], np.eye(start.shape[1])

    def measure(u: np.ndarray) -> list[np.ndarray]:
        _, residuals, jacobian = evaluate(u)
        rows = np.where(scale > 0, np.column_stack([jacobian @ root, residuals]), 0) * scale
        gram = groups.gram(rows)
        cost = np.where(np.isfinite(gram).all((1, 2)), gram[:, -1, -1] + prior * (u**2).sum(1), np.inf)
        gram[cost == np.inf] = 0
        return [cost, u, gram[:, :-1, :-1] + prior * eye, gram[:, :-1, -1] - prior * u]

    def keep_better(old: list[np.ndarray], new: list[np.ndarray]) -> np.ndarray:
        better = new[0] < old[0]
        for held, found in zip(old, new, strict=True):
            held[better] = found[better]
        return better

    best, damping = measure(start.copy()), np.full(len(start), 1e-12)
    keep_better(best, measure(0 * start))
    for _ in range(_STEPS if prior else 10 * _STEPS):
        cost, u, curvature, pull = best
        damped = curvature + eye * (damping[:, None, None] * curvature + 1e-300)
        step = np.linalg.solve(damped, pull[..., None])[..., 0]
        if not ((step * pull).sum(1) > 1e-7 * (cost + prior)).any():
            break
        damping = np.where(keep_better(best, measure(u + step)), damping / 10, np.maximum(10 * damping, 1e-4))
        damping = np.clip(damping, 1e-12, 1e12)
    return best[1]


def _usual(sizes: np.ndarray) -> np.ndarray:
    """What nine in ten do not exceed, in each column."""
    return np.nanquantile(sizes, 0.9, axis=0, method="lower")


def _ordinary(
    groups: Groups, found: Solution, kept: np.ndarray, seen: np.ndarray, shape: tuple
) -> np.ndarray:
    """The readings that lie near the forecast which all the others make for them."""
    spread = found.variance + np.where(kept, -found.uncertainty, found.uncertainty)
    errors = np.abs(found.residuals) / np.sqrt(np.maximum(spread, 1e-3 * found.variance))
    usual = np.maximum(_usual(np.where(seen, errors, np.nan).reshape(shape)) / 1.645, 0.1)
    errors = np.where(seen, (errors.reshape(shape) / usual).ravel(), 0)
    # A wild reading drags its unit's fit away from the others, so the worst of a unit go first.
    worst = np.maximum.reduceat(np.where(kept, errors, 0), groups.firsts)[groups.unit]
    return seen & ((errors < _WILD) | (kept & (errors < 0.8 * worst)))


def _odd(
    groups: Groups, found: Solution, covariance: np.ndarray, kept: np.ndarray, seen: np.ndarray, size: int
) -> np.ndarray:
    """Units that are mostly wild, and the one furthest from the others if chance does not explain it.

    Among U Gaussian units, a squared Mahalanobis distance over U - 1 is Beta(size / 2, (U - size - 1) / 2).
    """
    counts = groups.sum(kept.astype(int))
    odd, units = 2 * counts < groups.sum(seen.astype(int)), (counts > 0).sum()
    if size and units > size + 4:
        distances = (found.pulls @ covariance * found.pulls).sum(1) / (units - 1)
        odd[distances.argmax()] |= (
            scipy.stats.beta.sf(distances.max(), size / 2, (units - size - 1) / 2) < _ODD / units
        )
    return odd
