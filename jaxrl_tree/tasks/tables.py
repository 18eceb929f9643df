"""A table as a bandit: a random row's features are the stimulus, and the response guesses its target."""

import dataclasses
import os
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxrl_tree.core import checks, values
from jaxrl_tree.tasks import csv_file
from jaxrl_tree.tasks.bandits import Bandit
from jaxrl_tree.tasks.csv_file import Dialect
from jaxrl_tree.tree import Task

MIN_ROWS = 10
MAX_CATEGORIES = 32  # in one column of text


@dataclasses.dataclass(frozen=True)
class Table:
    """Features, with NaN where one is missing, and a target.

    The loss is |response - target|, with the target scaled to [0, 1].
    """

    features: Float[np.ndarray, "rows dx"]
    target: Float[np.ndarray, " rows"]

    def __post_init__(self) -> None:
        for name, given in values.aligned(vars(self)).items():
            object.__setattr__(self, name, values.exact(name, given))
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
        if np.isinf(self.features).any() or not np.isfinite(self.target).all():
            raise ValueError("the target must be finite, and the features finite or missing")
        if np.ptp(self.target) == 0:
            raise ValueError(f"the target must vary, but it is always {self.target[0]:g}")

    def _arrays(self) -> tuple[Array, Array]:
        # Centred while still in float64, so that a timestamp keeps its differences.
        features = self.features - np.nanmedian(self.features, 0)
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
        features, target = (np.nan_to_num(np.asarray(x, np.float64)) for x in self._arrays())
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


def read_csv(path: str | os.PathLike[str], target: str, **dialect: str) -> Table:
    """A file with a header. Every column but `target` is a feature, and rows with no target are left out.

    Args:
        path: the file.
        target: a column of numbers or flags.
        dialect: `separator`, `decimal` and `encoding`, if they are not ",", "." and UTF-8.
    """
    written = Dialect(**dialect)
    frame = csv_file.read_frame(path, [target], written).dropna(subset=target)
    if unnamed := [name for name in frame if name.startswith("Unnamed: ")]:
        place = int(unnamed[0].split()[-1]) + 1
        raise ValueError(f"column {place} of {path} has no name: name it, or drop it if it is an index")
    answers = csv_file.numbers(path, frame.pop(target), written)
    features = [_features(path, column, written) for _, column in frame.dropna(axis=1, how="all").items()]
    return Table(np.column_stack([np.zeros((len(answers), 0)), *features]), answers)


def _features(path: str | os.PathLike[str], column: Any, dialect: Dialect) -> np.ndarray:
    """Numbers and flags as they are, and a column for each category of text."""
    cells = column.dropna().map(lambda cell: values.category(cell) if isinstance(cell, str) else None)
    # Text with no letter, such as 1,5 or $3, or with a number among it, is numbers that were misread.
    if cells.isna().any() or not cells.str.contains(r"[^\W\d_]").all():
        return csv_file.numbers(path, column, dialect)
    if (count := cells.nunique()) > min(MAX_CATEGORIES, len(cells) // 2):
        raise ValueError(
            f"column {column.name!r} of {path} has {count} different texts, such as {cells.iloc[0]!r}, which "
            "is too many for categories: drop it, or make it numbers"
        )
    values.refuse_lookalikes(f"column {column.name!r} of {path}", cells.unique())
    return cells.reindex(column.index).to_numpy(object)[:, None] == np.array(sorted(set(cells)), object)
