"""DHP against known optima: random unstable linear plants, the cart-pole, and gymnax's pendulum."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray, PyTree

from experiments._report import Flags, Report, interval, launch
from jaxrl_tree import dhp, tasks
from jaxrl_tree.baselines import lqr

EPISODES = 256


def linear_errors(
    config: dhp.Config, key: PRNGKeyArray, a: Array, b: Array, gain: Array, value: Array
) -> Array:
    """The relative RMS errors of the policy and of the costate, over fresh starts."""
    problem = tasks.linear(a, b)
    state, _ = dhp.train(config, key, problem)
    starts = jax.vmap(problem.reset)(jax.random.split(jax.random.fold_in(key, 1), 1024))

    def error(answer: Callable[..., Array], matrix: Array) -> Array:
        learned, exact = jax.vmap(lambda s: answer(config, state, problem, s))(starts), starts @ matrix.T
        return jnp.linalg.norm(learned - exact) / jnp.linalg.norm(exact)

    return jnp.stack([error(dhp.policy, -gain), error(dhp.costate, 2 * value)])


def linear(flags: Flags, report: Report, size: dict[str, Any]) -> None:
    rows, errors = [], jax.jit(linear_errors)
    for name, hidden in [("affine", ()), ("default", (32, 32))][: 1 if flags.tiny else None]:
        config, found = dhp.Config.create(0.95, hidden=hidden, **size), []
        for seed, key in enumerate(flags.keys(), flags.first_seed):
            a, b = tasks.unstable_matrices(seed)
            found.append(errors(config, key, a, b, *lqr.riccati(a, b, np.eye(6), 0.95)))
        for part, column in zip(("policy", "costate"), np.transpose(found), strict=True):
            rows.append(
                {"networks": name, "of": part, "median error": np.median(column), "worst": column.max()}
            )
    report.table("linear", rows)


def episodes(problem: dhp.Problem, feedback: Callable[[PyTree], Array], key: PRNGKeyArray, steps: int) -> Any:
    """The states and the summed cost of each episode."""

    def episode(key: PRNGKeyArray) -> tuple[PyTree, Array]:
        def step(s: PyTree, key: PRNGKeyArray) -> tuple[PyTree, Any]:
            following, cost, _ = problem.step(key, s, problem.clip(feedback(s)))
            return following, (s, cost)

        states, costs = jax.lax.scan(step, problem.start(key), jax.random.split(key, steps))[1]
        return states, costs.sum()

    return jax.vmap(episode)(jax.random.split(jax.random.fold_in(key, 1), EPISODES))


@functools.partial(jax.jit, static_argnums=3)
def trained(config: dhp.Config, key: PRNGKeyArray, problem: dhp.Problem, steps: int) -> Any:
    """`episodes` under a freshly trained policy, and whether training reported divergence."""
    state, _ = dhp.train(config, key, problem)
    anyway = state.replace(diverged=jnp.asarray(False))
    return *episodes(
        problem, functools.partial(dhp.policy, config, anyway, problem), key, steps
    ), state.diverged


def cart_pole(flags: Flags, report: Report) -> None:
    plant, rows = tasks.cart_pole(), []
    problem = plant.fixed(tasks.TEXTBOOK_POLE)
    contexts = jax.tree.map(lambda x: jnp.array([x]), tasks.TEXTBOOK_POLE)
    regulator = jax.tree.map(lambda x: x[0], lqr.regulators(plant, contexts, 0.99))
    optimum = jax.jit(lambda key: episodes(problem, regulator.action, key, 500)[1].mean())
    methods = {
        "default": dhp.Config.create(),
        "no critic": dhp.Config.create(bootstrap=False),
        "paper": dhp.Config.paper(),
    }
    for name, config in methods.items():
        seeds = flags.seeds * (2 if name == "default" else 1)
        balanced, ratios, flagged = [], [], 0
        for key in map(jax.random.key, range(flags.first_seed, flags.first_seed + seeds)):
            states, costs, diverged = trained(config, key, problem, 500)
            balanced.append(bool((np.abs(states)[..., [0, 2]] < [2.4, 0.5]).all()))
            ratios += [costs.mean() / optimum(key)] * balanced[-1]
            flagged += int(diverged)
        rows.append(
            {
                "method": name,
                "seeds that balance every episode": f"{sum(balanced)} of {seeds}",
                "reported as diverged": flagged,
                "their cost / LQR": interval(np.array(ratios)) if len(ratios) > 1 else None,
                "worst": np.max(ratios) if ratios else None,
            }
        )
    report.table("cart_pole", rows)


def pendulum(flags: Flags, report: Report) -> None:
    problem, rows = tasks.from_gymnax("Pendulum-v1"), []
    for name, config in {
        "default": dhp.Config.create(),
        "no critic": dhp.Config.create(bootstrap=False),
    }.items():
        returns = [-trained(config, key, problem, 200)[1].mean() for key in flags.keys()]  # noqa: SIM118
        rows.append(
            {"method": name, "mean return": interval(np.array(returns), 0), "worst seed": np.min(returns)}
        )
    report.table("pendulum", rows)


def main(flags: Flags, report: Report) -> None:
    linear(flags, report, {"num_steps": 500} if flags.tiny else {})
    if not flags.tiny:  # each plant is a compilation; the tests run these two
        cart_pole(flags, report)
        pendulum(flags, report)


if __name__ == "__main__":
    launch(main, Flags, __file__)
