"""The default tree on tasks that are made to break it."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jaxtyping import PRNGKeyArray

from experiments._bandits import Learner, Measures, configure, play_tree, player
from experiments._report import Flags, Report, interval, launch
from jaxrl_tree import tree
from jaxrl_tree.tasks import bandits
from jaxrl_tree.tasks.bandits import Bandit


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings(Flags):
    """Flags."""

    tasks: tuple[str, ...] = tuple(name for name in bandits.NAMES if name not in bandits.GROUPS["rigs"])
    """Names from `jaxrl_tree.tasks.bandits.NAMES`."""
    steps: int | None = None
    """Decisions in a run. By default each task has its own number."""


def from_log(bandit: Bandit, key: PRNGKeyArray, num_steps: int) -> Measures:
    """Fit a log of uniform responses that is sorted by stimulus."""
    case_key, response_key, reward_key, fit_key = jax.random.split(key, 4)
    stimuli, hidden = jax.vmap(bandit.task.draw)(jax.random.split(case_key, num_steps), jnp.arange(num_steps))
    responses = jax.random.uniform(response_key, (num_steps, 1), minval=-bandits.BOUND, maxval=bandits.BOUND)
    rewards = jax.vmap(bandit.task.reward)(jax.random.split(reward_key, num_steps), hidden, responses)
    log = tree.Log.create(stimuli, responses, rewards, jnp.full(num_steps, 0.5 / bandits.BOUND))
    config, order = configure(bandit), jnp.argsort(jnp.asarray(stimuli)[:, 0])
    state, _ = tree.fit(config, tree.init(config), fit_key, jax.tree.map(lambda x: x[order], log))
    return {"greedy": bandit.examine(functools.partial(tree.greedy, config, state)), "leaves": state.leaves}


def row(name: str, measures: Measures) -> dict[str, str]:
    """One line of the table."""
    cells = {"task": name}
    if "final" in measures:
        cells |= {"final": interval(measures["final"]), "worst seed": f"{measures['final'].min():.2f}"}
    digits = {"whole": 3, "greedy": 3, "solutions": 2, "leaves": 0}
    return cells | {key: f"{measures[key].mean():.{n}f}" for key, n in digits.items() if key in measures}


def main(flags: Settings, report: Report) -> None:
    """Every task; then sine with late rewards, and from a log."""
    names, steps = (flags.tasks[:1], 200) if flags.tiny else (flags.tasks, flags.steps)
    play = player(play_tree, names, steps)
    rows = [row(name, play(name, flags.keys())) for name in names]
    others: dict[str, Learner] = {
        f"sine, {delay} steps late": functools.partial(play_tree, delay=delay)
        for delay in (100, 1000)[flags.tiny :]
    }
    for name, learner in (others | {"sine, from a log": from_log}).items():
        rows.append(row(name, player(learner, ["sine"], steps)("sine", flags.keys())))
    report.table("stress", rows)


if __name__ == "__main__":
    launch(main, Settings, __file__)
