"""A kiln whose operators run 10 degrees hot: learn from their log, and improve on them safely."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from experiments._bandits import RULES
from experiments._report import Flags, Report, interval, launch
from jaxrl_tree import tree

LOW, HIGH, HOT, MAX_STEP = [850.0], [1150.0], 10.0, 7.5
EXAM = np.linspace(10.2, 19.8, 50)[:, None]
Best = Callable[[Array], Array]


def straight(moisture: Array) -> Array:
    """The best temperature."""
    return 800 + 15 * moisture


def curved(moisture: Array) -> Array:
    """That of another clay."""
    return 1000 + 80 * jnp.sin(moisture / 1.5)


# The best temperature, the rows, and the operators' spread; None is uniform over the whole range.
LOGS: dict[str, tuple[Best, int, float | None]] = {
    "spread 5": (straight, 2000, 5),
    "spread 5, 200 rows": (straight, 200, 5),
    "spread 2": (straight, 2000, 2),
    "spread 15": (straight, 2000, 15),
    "no spread": (straight, 2000, 0),
    "uniform": (straight, 2000, None),
    "curved, spread 3": (curved, 2000, 3),
    "curved, no spread": (curved, 2000, 0),
}


@functools.cache
def task(best: Best, driest: float = 10, wettest: float = 20) -> tree.Task:
    """The reward is minus the error in degrees, read with a noise of 1. The score is that error."""

    def draw(key: PRNGKeyArray, step: Array) -> tuple[Array, Array]:
        moisture = jax.random.uniform(key, (1,), minval=driest, maxval=wettest)
        return moisture, best(moisture[0])

    return tree.Task(
        draw,
        lambda key, ideal, y: jax.random.normal(key) - abs(y[0] - ideal),
        lambda ideal, y: abs(y[0] - ideal),
    )


def operators(seed: int, best: Best, rows: int, spread: float | None) -> tree.Log:
    """Their log, sorted by moisture, with no densities."""
    random = np.random.default_rng(seed)
    moisture = np.sort(random.uniform(10, 20, (rows, 1)), 0)
    ideal = np.asarray(best(jnp.asarray(moisture)))
    chosen = random.uniform(LOW, HIGH, (rows, 1)) if spread is None else random.normal(ideal + HOT, spread)
    return tree.Log.create(moisture, chosen, random.normal(-abs(chosen - ideal)[:, 0]))


def own_log(seed: int, rule: str) -> tree.Log:
    """That of a tree's first 2,000 trials."""
    history = tree.train(RULES[rule](1, LOW, HIGH), jax.random.key(seed), task(straight), 2000)[1]
    return tree.Log.create(history.stimulus, history.response, history.reward)


@functools.partial(jax.jit, static_argnums=2)
def error(config: tree.Config, state: tree.State, best: Best) -> Array:
    """The mean error of the greedy temperature."""
    return abs(
        jax.lax.map(functools.partial(tree.greedy, config, state), EXAM) - best(jnp.asarray(EXAM))
    ).mean()


def from_log(name: str, best: Best, logs: dict[int, tree.Log], rules: list[str]) -> dict[str, str]:
    """One row: the log's own error, and each rule's after `fit`, with its worst seed."""
    row = {
        "log": name,
        "its error": f"{np.mean([abs(x.response - best(x.stimulus)).mean() for x in logs.values()]):.1f}",
    }
    for rule in rules:
        config = RULES[rule](1, LOW, HIGH)
        states = (
            tree.fit(config, tree.init(config), jax.random.key(seed), log)[0] for seed, log in logs.items()
        )
        errors = np.array([error(config, state, best) for state in states])
        row[rule] = f"{errors.mean():.1f} ({errors.max():.1f})"
    return row


def safely(rule: str, logged: bool, seeds: range, steps: int) -> dict[str, str]:
    """One row: from the operators' log over all moistures, or from their setting for one moisture."""
    config = RULES[rule](1, LOW, HIGH, max_step=MAX_STEP, start=None if logged else [straight(15) + HOT])  # type: ignore[arg-type]
    errors = []
    for seed in seeds:
        key, state = jax.random.key(seed), tree.init(config)
        if logged:
            state, _ = tree.fit(config, state, key, operators(seed, straight, 200, 0))
        errors.append(
            tree.run(config, state, key, task(straight, *((10, 20) if logged else (15, 15))), steps)[1].score
        )
    found = np.array(errors)
    return {
        "rule": rule,
        "from": "a log with no spread" if logged else "start=",
        "first 200": interval(found[:, :200].mean(1), 1),
        "last 200": interval(found[:, -200:].mean(1), 1),
        "worst trial": f"{found.max():.0f}",
    }


def main(flags: Flags, report: Report) -> None:
    """Errors are in degrees."""
    seeds, rules = range(flags.first_seed, flags.first_seed + flags.seeds), ["frugal", "default", "paper"]
    cases = {name: (case[0], {seed: operators(seed, *case) for seed in seeds}) for name, case in LOGS.items()}
    if flags.tiny:
        cases, rules = dict(list(cases.items())[1:2]), rules[:1]
    else:
        cases |= {
            f"a {rule} tree's own": (straight, {seed: own_log(seed, rule) for seed in seeds})
            for rule in rules[:2]
        }
    report.table("logs", [from_log(name, *case, rules) for name, case in cases.items()])
    starts = [(rule, logged) for rule in rules[:2] for logged in (False, True)[: 2 - flags.tiny]]
    report.table("safe", [safely(*start, seeds, 20 if flags.tiny else 1000) for start in starts])


if __name__ == "__main__":
    launch(main, Flags, __file__)
