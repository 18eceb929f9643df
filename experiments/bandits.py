"""The tree, untuned, beside baselines that are tuned on each task."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import joblib
import numpy as np
from jaxtyping import PRNGKeyArray

from experiments import _cats
from experiments._bandits import Learner, Measures, play_tree, player, rewards
from experiments._report import Flags, Report, interval, launch, prepare
from experiments._search import Ladder, climb
from jaxrl_tree.baselines import grids, policies
from jaxrl_tree.tasks import bandits

BUMPS = "sine two step arm lin8 switch decep decep2 noisy neg sine3 surf hetero distr"
PAYOFFS = "price10 price2 bid5 dose10 cliff bump3 glitch"
TASKS = (*BUMPS.split(), *PAYOFFS.split(), *bandits.GROUPS["unseen"])

BINS = 1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128
TILINGS = Ladder((1, 2, 4, grids.MAX_TILINGS), 4)
COSTLY = "MLP", "CATS"  # their searches look at the next value only; the others look three away
LADDERS = {
    "MLP": {
        "rate": Ladder.around(3e-3, 2),
        "entropy": Ladder.around(0.1, 2),
        "final": Ladder((0.0, 0.1, 1.0), 0.1),
        "batch": Ladder((1, 4, 16, 64, 256, 1024, 4096), 16),
    },
    "Thompson": {
        "bins": Ladder(BINS, 4),
        "arms": Ladder((2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64), 12),
        "width": Ladder.around(1.0, 1.5),
        "memory": Ladder((1, 2, 4, 8, 16, 64, 256, 1e3, 1e4, 1e9), 256),
    },
    "SmoothCB": {
        "gamma": Ladder.around(1.0, 2),
        "bandwidth": Ladder.around(0.05, 1.5),
        "bins": Ladder(BINS, 6),
        "rate": Ladder.around(0.25, 2),
        "patience": Ladder.around(100.0, 4),
        "tilings": TILINGS,
    },
    "CATS": {
        "bins": Ladder((0, *BINS), 8),
        "bandwidth": Ladder.around(0.1, 2, top=1),
        "rate": Ladder.around(0.05, 3),
        "epsilon": Ladder.around(0.05, 3, top=1),
        "tilings": TILINGS,
    },
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings(Flags):
    """Flags."""

    tasks: tuple[str, ...] = TASKS
    """Names from `jaxrl_tree.tasks.bandits.NAMES`, whose stimuli lie in [-1, 1]."""
    methods: tuple[str, ...] = ("default", "paper", "MLP", "Thompson", "SmoothCB", "constant", "uniform")
    """Add CATS for Vowpal Wabbit, on tasks with one response. It needs the `peers` extra."""


def trained(make: Callable[..., Any]) -> Learner:
    """A baseline that learns, from its settings."""
    return lambda bandit, key, num_steps, **settings: rewards(make(**settings).play(bandit, key, num_steps))


def blind(policy: Callable[..., jax.Array]) -> Learner:
    """A policy that does not learn."""
    return lambda bandit, key, num_steps: rewards(policy(bandit, key, num_steps))


@functools.cache
def _player(
    method: str, names: tuple[str, ...], steps: int | None, batch: int | None
) -> Callable[..., Measures]:
    if method == "CATS":
        return functools.partial(_cats.play_named, num_steps=steps)
    learners: dict[str, Learner] = {
        "default": play_tree,
        "paper": functools.partial(play_tree, rule="paper"),
        "MLP": trained(functools.partial(policies.NeuralPolicy, batch=batch or 1)),
        "Thompson": trained(grids.Thompson),
        "SmoothCB": trained(grids.SmoothCB),
        "constant": blind(policies.best_constant),
        "uniform": blind(policies.uniform),
    }
    return player(learners[method], names, steps)


def compete(flags: Settings, method: str, name: str) -> dict[str, str]:
    """Tune one method for the sum of its two scores on seeds from 0, and then play the reporting seeds."""
    prepare(flags.tiny)
    if method == "CATS" and len(bandits.make(name, jax.random.key(0)).low) > 1:
        return {}

    def play(keys: PRNGKeyArray, batch: int | None = None, **settings: Any) -> Measures:
        settings = settings if method == "CATS" else jax.tree.map(float, settings)
        return _player(method, flags.tasks, 200 if flags.tiny else None, batch)(name, keys, **settings)

    def score(**settings: Any) -> float:
        measures = play(jax.vmap(jax.random.key)(np.arange(1 if method == "CATS" else 3)), **settings)
        return float(np.nan_to_num(measures["final"] + measures["whole"], nan=-np.inf).mean())

    ladders = dict(list(LADDERS.get(method, {}).items())[: 1 if flags.tiny else None])
    settings = climb(score, ladders, 1 if method in COSTLY else 3) if ladders else {}
    measures = play(flags.keys(), **settings)
    cells = {measure: interval(measures[measure], 2) for measure in ("final", "whole")}
    cells["tuned"] = ", ".join(f"{key} {value:g}" for key, value in settings.items())
    print(name, method, cells, flush=True)
    return cells


def main(flags: Settings, report: Report) -> None:
    """One table of final scores, one of whole-run scores, and the baselines' winning settings."""
    flags = dataclasses.replace(flags, tasks=flags.tasks[:1]) if flags.tiny else flags
    pairs = [(method, name) for method in flags.methods for name in flags.tasks]
    found = joblib.Parallel(1 if flags.tiny else -1)(joblib.delayed(compete)(flags, *pair) for pair in pairs)
    cells = dict(zip(pairs, found, strict=True))
    for title in "final", "whole", "tuned":
        rows = [
            {"task": name} | {method: cells[method, name].get(title, "") for method in flags.methods}
            for name in flags.tasks
        ]
        report.table(title, rows)


if __name__ == "__main__":
    from experiments import bandits as script  # by its name, so that workers can import what they are sent

    launch(script.main, script.Settings, __file__)
