"""Play a table as a bandit: the tree guesses a row's target, and hears only how far off it was."""

import dataclasses
import functools
import sys
from pathlib import Path

import jax
import numpy as np
from jaxtyping import PRNGKeyArray

from experiments._bandits import configure
from experiments._report import Flags, Report, interval, launch
from jaxrl_tree import Record, tree
from jaxrl_tree.core import checks
from jaxrl_tree.tasks import tables
from jaxrl_tree.tasks.csv_file import Dialect
from jaxrl_tree.tree.config import MAX_STIMULI


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings(Flags, Dialect):
    """Flags."""

    csv: Path | None = None
    """A file of numbers, flags and categories, with a header. By default, scikit-learn's diabetes data."""
    target: str | None = None
    """The column of that file to guess. All the others are features."""
    steps: int = 20_000
    """Decisions between exams."""
    exams: int = 5
    """How many times to examine the tree on the held-out rows."""


def main(flags: Settings, report: Report) -> None:
    """Losses are mean absolute errors, with the target scaled to [0, 1]."""
    if (flags.csv is None) != (flags.target is None):
        sys.exit("give both --csv and --target, or neither")
    dialect = {field.name: getattr(flags, field.name) for field in dataclasses.fields(Dialect)}
    try:
        table = tables.read_csv(flags.csv, str(flags.target), **dialect) if flags.csv else tables.diabetes()
        checks.integer("the number of features", table.features.shape[1], 1, MAX_STIMULI)
    except ValueError as error:
        sys.exit(str(error))
    print("{} rows with a target, and {} features".format(*table.features.shape))
    keys, steps = flags.keys(), 100 if flags.tiny else flags.steps

    @jax.jit
    def play(key: PRNGKeyArray) -> tuple[jax.Array, jax.Array]:
        bandit = table.bandit(key)
        config, record = configure(bandit), Record(steps, mean=True, fields=["score"])

        def stretch(state: tree.State, _: None) -> tuple[tree.State, tuple[jax.Array, jax.Array]]:
            state, history = tree.run(
                config, state, jax.random.fold_in(key, 1), bandit.task, steps, record=record
            )
            return state, (
                jax.numpy.asarray(history.score)[0],
                bandit.examine(functools.partial(tree.greedy, config, state)),
            )

        return jax.lax.scan(stretch, tree.init(config), length=flags.exams)[1]

    learning, held_out = np.transpose([play(key) for key in keys], (1, 2, 0))
    so_far = np.cumsum(learning, 0) / np.arange(1, flags.exams + 1)[:, None]
    rows = [
        {
            "learner": f"tree, {(i + 1) * steps} steps",
            "held out": interval(held_out[i]),
            "while learning": interval(so_far[i]),
        }
        for i in range(flags.exams)
    ]
    references = zip(
        ("best constant", "least squares"),
        np.transpose([table.references(key) for key in keys]),
        strict=True,
    )
    report.table(
        "losses", rows + [{"learner": name, "held out": interval(loss)} for name, loss in references]
    )


if __name__ == "__main__":
    launch(main, Settings, __file__)
