"""A linear mixed-effects model, fitted by maximum likelihood in NumPy's float64.

    z = J (mean + b_u) + noise,     b_u ~ N(0, Omega),     var(noise) = v = additive^2 + (relative f)^2

For each unit, let G = J' J / v and T = (I + G Omega)^-1. Then g = T J'(z - J mean) / v gives the unit's mode
Omega g, its covariance C = T' Omega, and the residuals r. Neither G nor Omega is ever inverted, so a unit may
have one row, and a parameter no spread. The deviance, -2 log likelihood, and its gradient are

    D = sum(log v + r^2 / v) + sum(g' Omega g - log det T)
    dD / dOmega = sum(T G - g g'),      dD / dlog v = 1 - (r^2 + J C J') / v
"""

import dataclasses
from typing import NamedTuple

import numpy as np
import scipy.optimize

_NUDGE = 1e-3  # the search starts this far from a singular Omega, which is a saddle
_ITERATIONS = 100


class Groups:
    """Sums over the readings of each unit, in time proportional to the readings."""

    def __init__(self, sizes: np.ndarray) -> None:
        self.firsts, self.unit = np.cumsum(sizes) - sizes, np.repeat(np.arange(len(sizes)), sizes)
        alike = (np.flatnonzero(sizes == size) for size in np.unique(sizes))
        self._blocks = [(units, self.firsts[units, None] + np.arange(sizes[units[0]])) for units in alike]

    def sum(self, x: np.ndarray) -> np.ndarray:
        """Along the first axis."""
        return np.add.reduceat(x, self.firsts)

    def gram(self, rows: np.ndarray) -> np.ndarray:
        """J' J of each unit."""
        out = np.empty((len(self.firsts), rows.shape[1], rows.shape[1]))
        for units, index in self._blocks:
            out[units] = rows[index].mT @ rows[index]
        return out

    def quadratic(self, rows: np.ndarray, matrices: np.ndarray) -> np.ndarray:
        """j C j' of each reading, with its unit's C."""
        out = np.empty(len(rows))
        for units, index in self._blocks:
            out[index] = (rows[index] @ matrices[units] * rows[index]).sum(-1)
        return out


class Solution(NamedTuple):
    """At one Omega and noise, with the mean at its best.

    Attributes:
        deviance: D.
        mean: by generalised least squares.
        information: the inverse of its covariance.
        pulls: g.
        residuals: r.
        variance: v.
        uncertainty: J C J'.
        slope: dD / dOmega.
    """

    deviance: float
    mean: np.ndarray
    information: np.ndarray
    pulls: np.ndarray
    residuals: np.ndarray
    variance: np.ndarray
    uncertainty: np.ndarray
    slope: np.ndarray


@dataclasses.dataclass(frozen=True)
class Linear:
    """The readings.

    Attributes:
        groups: their units.
        z: their values.
        jacobian: J.
        outputs: f, with a column for each output.
        kept: which of them count.
    """

    groups: Groups
    z: np.ndarray
    jacobian: np.ndarray
    outputs: np.ndarray
    kept: np.ndarray

    def solve(self, covariance: np.ndarray, noise: np.ndarray) -> Solution:
        """`noise` has two rows: each output's additive standard deviation, and its relative one."""
        groups, jacobian, variance = self.groups, self.jacobian, variances(noise, self.outputs).sum(0).ravel()
        weight = self.kept / variance
        gram = groups.gram(jacobian * np.sqrt(weight)[:, None])
        inflated = np.eye(len(covariance)) + gram @ covariance
        shrink = np.linalg.inv(inflated)
        precisions, pulls = shrink @ gram, _times(shrink, groups.sum(jacobian * (weight * self.z)[:, None]))
        information = precisions.sum(0)
        mean = np.linalg.solve(information, pulls.sum(0))
        pulls = pulls - precisions @ mean
        modes = pulls @ covariance
        residuals = self.z - (jacobian * (mean + modes)[groups.unit]).sum(1)
        deviance = (self.kept * np.log(variance) + weight * residuals**2).sum()
        deviance += (pulls * modes).sum() + np.linalg.slogdet(inflated)[1].sum()
        uncertainty = groups.quadratic(jacobian, shrink.mT @ covariance)
        slope = information - pulls.T @ pulls
        return Solution(deviance, mean, information, pulls, residuals, variance, uncertainty, slope)

    def maximise(
        self, covariance: np.ndarray, noise: np.ndarray, varying: np.ndarray, floor: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """The best Omega and noise, from these.

        Only the `varying` parameters have a spread. A noise of 0 stays so, and none goes below its `floor`.
        The unknowns are log noise, and a triangular factor K in Omega = L K K' L', for the starting root L.
        """
        errors = 1 / np.diag(self.solve(covariance, noise).information)
        nudged = covariance + _NUDGE * np.diag(np.diag(covariance) + errors)
        start = np.eye(len(varying))[:, varying] @ np.linalg.cholesky(nudged[np.ix_(varying, varying)])
        lower, free, units = np.tril_indices(varying.sum()), noise > 0, len(self.groups.firsts)
        pace = np.sqrt(units / np.maximum(self.kept.sum(), 1))  # so that all unknowns are about as well known

        def unpack(unknowns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            factor, levels = np.eye(varying.sum()), noise.copy()
            factor[lower] += unknowns[: len(lower[0])]
            levels[free] *= np.exp(pace * unknowns[len(lower[0]) :])
            return start @ factor, levels

        def objective(unknowns: np.ndarray) -> tuple[float, np.ndarray]:
            root, levels = unpack(unknowns)
            found = self.solve(root @ root.T, levels)
            excess = (
                self.kept * (1 - (found.residuals**2 + found.uncertainty) / found.variance) / found.variance
            )
            by_noise = (variances(levels, self.outputs) * excess.reshape(self.outputs.shape)).sum(1)
            gradient = np.append((start.T @ found.slope @ root)[lower], pace * by_noise[free])
            return found.deviance / units, 2 * gradient / units

        least = np.minimum(np.log(floor[free] / noise[free]), 0) / pace
        bounds = [(None, None)] * len(lower[0]) + [(low, 10 / pace) for low in least]
        options = {"maxiter": _ITERATIONS, "ftol": 1e-11}
        best = scipy.optimize.minimize(
            objective, np.zeros(len(bounds)), jac=True, bounds=bounds, options=options
        )
        root, levels = unpack(best.x)
        return root @ root.T, levels


def variances(noise: np.ndarray, outputs: np.ndarray) -> np.ndarray:
    """The additive and the relative part of v, stacked."""
    return (noise[:, None] * np.stack([np.ones_like(outputs), outputs])) ** 2


def _times(matrices: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    return (matrices @ vectors[..., None])[..., 0]
