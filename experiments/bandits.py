"""The tree, untuned, beside baselines that are tuned on each task."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import PRNGKeyArray

from experiments import _cats
from experiments._bandits import Measures, play_tree, player, rewards
from experiments._report import Flags, Report, interval, launch
from jaxrl_tree.baselines import policies
from jaxrl_tree.tasks import bandits
from jaxrl_tree.tasks.bandits import Bandit

MAIN = "sine two step arm lin8 switch decep decep2 noisy neg sine3 surf hetero distr"
MLP_GRID = {"rate": (1e-3, 3e-3, 1e-2), "entropy": (0.05, 0.12, 0.2, 0.3)}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings(Flags):
    """Flags."""

    tasks: tuple[str, ...] = tuple(MAIN.split())
    """Names from `jaxrl_tree.tasks.bandits.NAMES`."""
    steps: int = 20_000
    """Decisions in a run."""
    cats: bool = False
    """Add Vowpal Wabbit CATS, on tasks with one response. It needs the `peers` extra."""


def mlp(bandit: Bandit, key: PRNGKeyArray, num_steps: int, **settings: Any) -> Measures:
    """The neural policy."""
    return rewards(policies.NeuralPolicy(**settings).play(bandit, key, num_steps))


def blind(policy: Callable[..., jax.Array]) -> Callable[..., Measures]:
    """A policy that does not learn."""
    return lambda bandit, key, num_steps: rewards(policy(bandit, key, num_steps))


def tuned(
    play: Callable[..., Measures], name: str, grid: dict[str, Sequence[Any]], seeds: int
) -> dict[str, Any]:
    """The settings with the best sum of whole-run and final score, on seeds from 0."""
    keys = jax.vmap(jax.random.key)(np.arange(seeds))
    options = [dict(zip(grid, values, strict=True)) for values in itertools.product(*grid.values())]
    return max(options, key=lambda settings: sum(x.mean() for x in play(name, keys, **settings).values()))


def main(flags: Settings, report: Report) -> None:
    """One table of final scores, one of whole-run scores, and the baselines' winning settings."""
    names, steps = (flags.tasks[:1], 200) if flags.tiny else (flags.tasks, flags.steps)
    learners: dict[str, Callable[..., Measures]] = {
        "default": play_tree,
        "paper": functools.partial(play_tree, rule="paper"),
        "MLP": mlp,
        "constant": blind(policies.best_constant),
        "uniform": blind(policies.uniform),
    }
    plays = {method: player(learner, names, steps) for method, learner in learners.items()}
    if flags.cats:
        plays["CATS"] = functools.partial(_cats.play_named, num_steps=steps)
    tuning: dict[str, tuple[Any, int]] = {"MLP": (MLP_GRID, 3), "CATS": (_cats.GRID, 1)}

    tables: dict[str, list[dict[str, str]]] = {"final": [], "whole": [], "tuned": []}
    for name in names:
        for table in tables.values():
            table.append({"task": name})
        for method, play in plays.items():
            if method == "CATS" and len(bandits.make(name, flags.keys()[0]).low) > 1:
                continue
            settings = tuned(play, name, *tuning[method]) if method in tuning else {}
            measures = play(name, flags.keys(), **settings)
            for measure in "final", "whole":
                tables[measure][-1][method] = interval(measures[measure], 2)
            if settings:
                tables["tuned"][-1][method] = ", ".join(f"{key} {value}" for key, value in settings.items())
        print(tables["final"][-1], flush=True)
    for title, rows in tables.items():
        report.table(title, rows)


if __name__ == "__main__":
    launch(main, Settings, __file__)
