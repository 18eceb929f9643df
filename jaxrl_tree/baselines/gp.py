"""Contextual Bayesian optimisation with one exact Gaussian process over (stimulus, response).

scikit-learn fits the hyperparameters of a Matérn kernel with a length for each coordinate. Between those
fits each trial adds a row to the inverse Cholesky factor, as a refit would cost n^3.
"""

import warnings

import numpy as np
from scipy import linalg

from jaxrl_tree.core import checks

_GROWTH = 1.5  # of the trials, from one fit of the hyperparameters to the next
_FITTED = 200  # the most trials in such a fit
_UNIFORM, _RECALLED = 48, 48  # candidates
_LOCAL = 32  # and more around the best of them, for the upper bound


class GaussianProcess:
    """Ask and tell, with stimuli and responses in [-1, 1].

    Args:
        dx, dy: their sizes.
        seed: of its random numbers.
        thompson: maximise a draw from the posterior, and not the upper confidence bound.
        width: multiplies the posterior's standard deviation in either.
        uniform: trials at the start whose responses are uniform.
    """

    def __init__(
        self, dx: int, dy: int, seed: int, *, thompson: bool, width: float, uniform: int = 5
    ) -> None:
        self._library = checks.optional("sklearn.gaussian_process", "data")
        kernels = self._library.kernels
        signal = kernels.ConstantKernel(1, (1e-2, 1e2)) * kernels.Matern(
            np.full(dx + dy, 0.5), (0.03, 20), 2.5
        )
        self._first = self._kernel = signal + kernels.WhiteKernel(0.01, (1e-4, 10))
        self._dy, self._thompson, self._width, self._uniform = dy, thompson, width, uniform
        self._random, self._due = np.random.default_rng(seed), uniform
        self._points, self._rewards = np.zeros((0, dx + dy)), np.zeros(0)
        self._factor = np.zeros((0, 0))

    def ask(self, x: np.ndarray) -> np.ndarray:
        """A response."""
        random, n = self._random, len(self._rewards)
        responses = random.uniform(-1, 1, (_UNIFORM, self._dy))
        if n < self._uniform:
            return responses[0]
        lengths = self._kernel.k1.k2.length_scale
        reach = np.minimum(lengths[len(x) :], 1)
        # Near the responses that were tried for the likest stimuli.
        near = np.argsort((((self._points[:, : len(x)] - x) / lengths[: len(x)]) ** 2).sum(1))[: 8 + n // 8]
        recalled = self._points[random.choice(near, _RECALLED), len(x) :]
        responses = np.vstack([responses, recalled + self._cloud(_RECALLED) * reach]).clip(-1, 1)
        factor = self._factor[:n, :n]
        white = factor @ ((self._rewards - self._rewards.mean()) / self._unit)

        def best(responses: np.ndarray) -> np.ndarray:
            points = np.column_stack([np.tile(x, (len(responses), 1)), responses])
            cross = self._kernel.k1(points, self._points) @ factor.T
            if self._thompson:
                covariance = self._kernel.k1(points) - cross @ cross.T + 1e-7 * np.eye(len(points))
                bonus = np.linalg.cholesky(covariance) @ random.normal(size=len(points))
            else:
                bonus = np.sqrt(np.maximum(self._kernel.k1.diag(points) - (cross**2).sum(1), 0))
            return responses[np.argmax(cross @ white + self._width * bonus)]

        found = best(responses)
        return (
            found
            if self._thompson
            else best(np.vstack([found, found + self._cloud(_LOCAL) * reach]).clip(-1, 1))
        )

    def tell(self, x: np.ndarray, response: np.ndarray, reward: float) -> None:
        """Take in a trial."""
        n, point = len(self._rewards), np.append(x, response)[None]
        self._points, self._rewards = np.vstack([self._points, point]), np.append(self._rewards, reward)
        if n + 1 >= self._due:
            self._refit()
        elif n >= self._uniform:
            solved = self._factor[:n, :n] @ self._kernel.k1(point, self._points[:n])[0]
            pivot = np.sqrt(self._kernel.diag(point)[0] - solved @ solved)
            self._factor[n, : n + 1] = np.append(-solved @ self._factor[:n, :n], 1) / pivot

    def _cloud(self, count: int) -> np.ndarray:
        """Steps of many sizes, in length scales."""
        return self._random.normal(size=(count, self._dy)) * np.geomspace(0.01, 0.5, count)[:, None]

    def _refit(self) -> None:
        """By maximum likelihood, from the last fit and, while that is cheap, from the first guess too."""
        n, self._unit = len(self._rewards), self._rewards.std() or 1.0
        # Half of the sample is spread evenly over the logarithm of time, as the early trials vary the most.
        early = np.geomspace(1, n, _FITTED // 2).astype(int) - 1
        rows = np.union1d(early, self._random.permutation(n)[: _FITTED if n <= _FITTED else _FITTED // 2])
        sample = self._points[rows], (self._rewards[rows] - self._rewards.mean()) / self._unit
        with warnings.catch_warnings(action="ignore"):  # of a length that ends on its bound
            starts = (self._kernel, self._first)[: 1 + (n < _FITTED)]
            fits = [self._library.GaussianProcessRegressor(kernel).fit(*sample) for kernel in starts]
        self._kernel = max(fits, key=lambda fit: fit.log_marginal_likelihood_value_).kernel_
        self._due = int(_GROWTH * n) + 1
        lower = linalg.cholesky(self._kernel(self._points), lower=True)
        self._factor = np.pad(linalg.solve_triangular(lower, np.eye(n), lower=True), (0, self._due - n))
