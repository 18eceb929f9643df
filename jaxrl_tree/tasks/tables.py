"""A table as a bandit: a random row's features are the stimulus, and the response guesses its target."""

import dataclasses
import os

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxrl_tree.core import checks
from jaxrl_tree.tasks.bandits import Bandit
from jaxrl_tree.tree import Task

MIN_ROWS = 10


@dataclasses.dataclass(frozen=True)
class Table:
    """Features, and a target. The loss is |response - target|, with the target scaled to [0, 1]."""

    features: Float[np.ndarray, "rows dx"]
    target: Float[np.ndarray, " rows"]

    def __post_init__(self) -> None:
        if (
            self.features.ndim != 2
            or self.target.shape != self.features.shape[:1]
            or not self.features.shape[1]
        ):
            raise ValueError(
                f"features has shape {self.features.shape} and target {self.target.shape}, "
                "expected (rows, at least 1) and (rows,)"
            )
        if len(self.target) < MIN_ROWS:
            raise ValueError(f"a table needs at least {MIN_ROWS} rows, got {len(self.target)}")
        if not (np.isfinite(self.features).all() and np.isfinite(self.target).all()):
            raise ValueError("features and target must be finite")
        if np.ptp(self.target) == 0:
            raise ValueError(f"the target must vary, but it is always {self.target[0]:g}")

    def _arrays(self) -> tuple[Array, Array]:
        # Centred while still in float64, so that a timestamp keeps its differences.
        features = self.features - np.median(self.features, 0)
        return jnp.asarray(features, float), jnp.asarray(
            (self.target - self.target.min()) / np.ptp(self.target), float
        )

    def _split(self, key: PRNGKeyArray) -> tuple[Int[Array, " training"], Int[Array, " held_out"]]:
        order = jax.random.permutation(key, len(self.target))
        return order[len(order) // 5 :], order[: len(order) // 5]

    def bandit(self, key: PRNGKeyArray) -> Bandit:
        """The score is the loss, and the reward its negative. `key` holds out a fifth of the rows."""
        (features, target), (training, held_out) = self._arrays(), self._split(key)

        def draw(key: PRNGKeyArray, step: Array) -> tuple[Array, Array]:
            row = training[jax.random.randint(key, (), 0, len(training))]
            return features[row], target[row]

        def loss(answer: Array, response: Array) -> Array:
            return jnp.abs(response[0] - answer)

        def exam(case: Array) -> tuple[Array, Array]:
            return features[held_out[case]], target[held_out[case]]

        task = Task(draw, lambda key, answer, response: -loss(answer, response), loss)
        return Bandit(task, features.shape[1], (0.0,), (1.0,), exam, len(held_out))

    def references(self, key: PRNGKeyArray) -> tuple[float, float]:
        """On that key's exam: the losses of the best constant, and of least squares told the targets."""
        features, target = (np.asarray(x, np.float64) for x in self._arrays())
        training, held_out = map(np.asarray, self._split(key))
        design = np.column_stack([features / np.maximum(features.std(0), 1e-300), np.ones(len(target))])
        fitted = np.clip(design[held_out] @ np.linalg.lstsq(design[training], target[training])[0], 0, 1)
        constant, least_squares = (
            np.abs(target[held_out] - guess).mean() for guess in (np.median(target[training]), fitted)
        )
        return float(constant), float(least_squares)


def diabetes() -> Table:
    """The 442 patients of Efron, Hastie, Johnstone and Tibshirani (2004), as bundled with scikit-learn."""
    return Table(*checks.optional("sklearn.datasets", "data").load_diabetes(return_X_y=True, scaled=False))


def read_csv(path: str | os.PathLike[str], target: str) -> Table:
    """A UTF-8, comma-separated file with a header. Every column but `target` is a feature."""
    pandas = checks.optional("pandas", "data")
    try:
        with open(path, "rb") as file:  # as a file, so that a path is never taken for a URL
            cells = pandas.read_csv(file, header=None, dtype=str, skipinitialspace=True).dropna(how="all")
    except ValueError as error:
        raise ValueError(f"{path} is not a UTF-8, comma-separated table: {error}") from None
    cells = cells.dropna(axis=1, how="all")
    if cells.empty:
        raise ValueError(f"{path} is empty")
    names, rows = [name.strip() for name in cells.iloc[0].fillna("")], cells.iloc[1:]
    if names.count(target) != 1:
        raise ValueError(f"{path} must have one column {target!r}; split at commas, its columns are {names}")
    if "" in names:
        raise ValueError(
            f"column {names.index('') + 1} of {path} has no name: name it, or drop it if it is an index"
        )
    values = rows.apply(pandas.to_numeric, errors="coerce").to_numpy(float)
    if len(bad := np.argwhere(~np.isfinite(values))):
        row, column = bad[0]
        cell = "nothing" if pandas.isna(rows.iat[row, column]) else repr(rows.iat[row, column])
        raise ValueError(
            f"column {names[column]!r} of {path} must hold finite numbers, but data row {row + 1} has {cell}"
        )
    return Table(np.delete(values, names.index(target), 1), values[:, names.index(target)])
