"""Tune and ablate the default rule's constants. Only tuning seeds and tuning tasks are used.

A constant is a float with a public name in a file of `jaxrl_tree/tree/default/`, or a setting's default.
"""

import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any
from unittest import mock

import cma
import jax
import jax.numpy as jnp
import joblib
import numpy as np
from jaxtyping import PRNGKeyArray

from experiments._bandits import Measures, configure, player, rewards
from experiments._report import Flags, Report, launch, prepare
from jaxrl_tree import Record, tree
from jaxrl_tree.tasks import bandits
from jaxrl_tree.tasks.bandits import Bandit
from jaxrl_tree.tree.default import DefaultRule, cells, experts, rule, tails

Values = Mapping[str, float]
Scores = dict[str, dict[str, float]]  # by task and measure

OWNERS = {
    name: module
    for module in (tails, experts, cells, rule)
    for name, value in vars(module).items()
    if name.isupper() and name[0] != "_" and isinstance(value, float) and name != "STIMULUS_SD"
}
SETTINGS = "learning_rate", "min_noise", "tolerance", "exploration", "probation", "period"
DEFAULTS = {name: getattr(module, name) for name, module in OWNERS.items()} | {
    name: inspect.signature(tree.Config.create).parameters[name].default for name in SETTINGS
}
# Tasks that differ little from another are left out, and the other counts for more. So do the hardest.
_TWINS = "negaff spike spike10 xspike burst two2 decep2 nostim jackpot price50 bid20 dose20 cliff"
TASKS = tuple(
    name for group in ("bumps", "payoffs") for name in bandits.GROUPS[group] if name not in _TWINS.split()
)
WEIGHTS = dict.fromkeys(bandits.GROUPS["payoffs"], 2.5) | {
    "sine": 4.0,
    "neg": 2.0,
    "drift": 3.0,
    "rotated": 3.0,
}
SOLUTIONS = {"two": 2, "arm": 2, "three": 3}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings(Flags):
    """Flags."""

    seeds: int = 4
    """Seeds behind each row of the ablation."""
    first_seed: int = 0
    """Results are reported on seeds from 1000, so stay below that."""
    generations: int = 0
    """Of CMA-ES, each on a new seed. It prints the values that it ends on. 0 ablates the present ones."""
    constants: tuple[str, ...] = tuple(DEFAULTS)
    """Those to vary."""
    factors: tuple[float, ...] = (1 / 3, 3.0)
    """By which the ablation multiplies each."""


def _patched(method: Callable[..., Any]) -> Callable[..., Any]:
    def call(self: "TracedRule", *arguments: Any) -> Any:
        with contextlib.ExitStack() as patches:
            for name, value in self.constants.items():
                patches.enter_context(mock.patch.object(OWNERS[name], name, value))
            return method(self, *arguments)

    return call


class TracedRule(DefaultRule):
    """The default rule with its constants as leaves, so that one compilation serves any values."""

    constants: Any = None

    root = _patched(DefaultRule.root)
    policy = _patched(DefaultRule.policy)
    learn = _patched(DefaultRule.learn)
    fails = _patched(DefaultRule.fails)
    regrow = _patched(DefaultRule.regrow)
    review = _patched(DefaultRule.review)
    split = _patched(DefaultRule.split)


def learn(bandit: Bandit, key: PRNGKeyArray, num_steps: int, several: bool, **values: Any) -> Measures:
    """A run with these values."""
    config = configure(bandit, **{name: values.pop(name) for name in SETTINGS})
    config = config.replace(rule=TracedRule(**vars(config.rule), constants=values))
    state, history = tree.train(
        config, key, bandit.task, num_steps, record=Record(num_steps // 10, True, ["score"])
    )
    measures = rewards(jnp.asarray(history.score)) | {"leaves": state.leaves}
    if bandit.stimulus_dim > 2 or bandit.steps > 20_000:
        return measures

    def kept() -> jax.Array:
        return bandit.solutions_kept(key, lambda key, x: tree.act(config, state, key, x).response)

    return measures | {"solutions": jax.lax.cond(several, kept, lambda: jnp.zeros(()))}


@functools.cache
def _player(names: tuple[str, ...], steps: int | None) -> Callable[..., Measures]:
    prepare(tiny=steps is not None)
    return player(learn, names, steps)


def evaluate(
    values: Values, seeds: Sequence[int], names: tuple[str, ...] = TASKS, steps: int | None = None
) -> Scores:
    """Each task's measures, averaged over the seeds."""
    keys, play = jax.vmap(jax.random.key)(np.array(seeds)), _player(names, steps)
    values = {name: float(value) for name, value in {**DEFAULTS, **values}.items()}
    return {
        name: {
            key: float(np.maximum(x, 0).mean())
            for key, x in play(name, keys, several=name in SOLUTIONS, **values).items()
        }
        for name in names
    }


def objective(scores: Scores) -> float:
    """A weighted mean over tasks of the final score, the whole run's, and the share of the solutions kept."""
    parts = [(WEIGHTS.get(name, 1.0), (2 * row["final"] + row["whole"]) / 3) for name, row in scores.items()]
    parts += [(1.5, scores[name]["solutions"] / count) for name, count in SOLUTIONS.items() if name in scores]
    weights, terms = np.transpose(parts)
    return float(np.average(terms, weights=weights))


def search(flags: Settings, run: Callable[[list[Values], Sequence[int]], list[Scores]]) -> Values:
    """CMA-ES with a diagonal covariance, on the logarithms of the constants."""

    def values(point: np.ndarray) -> Values:
        return {name: DEFAULTS[name] * np.exp(x) for name, x in zip(flags.constants, point, strict=True)}

    options = {"CMA_diagonal": True, "popsize": 20, "seed": 1, "verbose": -9}
    strategy = cma.CMAEvolutionStrategy(np.zeros(len(flags.constants)), 0.25, options)
    for generation in range(flags.generations):
        points = strategy.ask()
        found = [
            objective(scores) for scores in run(list(map(values, points)), [flags.first_seed + generation])
        ]
        strategy.tell(points, [-x for x in found])
        print(
            generation,
            f"{np.median(found):.4f}",
            {k: float(f"{v:.3g}") for k, v in values(strategy.mean).items()},
            flush=True,
        )
    return values(strategy.mean)


def ablate(
    flags: Settings, run: Callable[[list[Values], Sequence[int]], list[Scores]]
) -> list[dict[str, Any]]:
    """For each change of one constant: what the objective loses, and the task that loses the most."""
    changes = [(name, factor) for name in flags.constants for factor in flags.factors]
    seeds = range(flags.first_seed, flags.first_seed + flags.seeds)
    base, *others = run([{}] + [{name: DEFAULTS[name] * factor} for name, factor in changes], seeds)
    rows = []
    for (name, factor), scores in zip(changes, others, strict=True):
        losses = {task: scores[task]["final"] - base[task]["final"] for task in base}
        worst = min(losses, key=losses.__getitem__)
        change = objective(scores) - objective(base)
        rows.append(
            {
                "constant": name,
                "value": DEFAULTS[name],
                "times": factor,
                "objective": change,
                "worst task": worst,
                "its final": losses[worst],
            }
        )
    return rows


def main(flags: Settings, report: Report) -> None:
    """Search, or ablate."""
    sizes: dict[str, Any] = {"names": TASKS[:1], "steps": 200} if flags.tiny else {}
    flags = dataclasses.replace(flags, constants=flags.constants[:2]) if flags.tiny else flags
    with joblib.Parallel(1 if flags.tiny else -1) as parallel:

        def run(candidates: list[Values], seeds: Sequence[int]) -> list[Scores]:
            return parallel(joblib.delayed(evaluate)(values, seeds, **sizes) for values in candidates)

        if flags.generations:
            found = search(flags, run)
            report.table(
                "search", [{"constant": name, "now": DEFAULTS[name], "found": x} for name, x in found.items()]
            )
        else:
            report.table("ablation", ablate(flags, run))


if __name__ == "__main__":
    from experiments import tuning  # by its name, so that worker processes can import what they are sent

    launch(tuning.main, tuning.Settings, __file__)
