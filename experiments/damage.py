"""A controller that survives damage: a cart-pole whose motor may reverse, and a craft that loses thrust."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray, PyTree
from matplotlib.figure import Figure

from experiments._report import Flags, Report, interval, launch
from jaxrl_tree import context, dhp, plot, tasks
from jaxrl_tree.baselines import lqr
from jaxrl_tree.context import control
from jaxrl_tree.tasks.plants import DT

STEPS, JUMP = 500, 250
OURS, LQR, TOLD, BLIND = "discerning", "LQR, told the context", "policy, told the context", "blind"


@dataclasses.dataclass(frozen=True)
class Study:
    """A plant and the conditions it is run in. It is lost when its first three coordinates pass `limits`."""

    name: str
    make: Callable[[Any, Any], control.Plant]  # from the noise and the friction
    conditions: dict[str, tuple[float, float]]
    limits: tuple[float, float, float]
    contexts: Callable[[PRNGKeyArray], PyTree]  # before and after the jump
    signals: dict[str, int]


def pole_contexts(key: PRNGKeyArray) -> PyTree:
    return jax.vmap(tasks.cart_pole().contexts)(jax.random.split(key))


def rotor_contexts(key: PRNGKeyArray) -> PyTree:
    """Whole, and then one rotor at 45 to 90%."""
    side, damage = jax.random.uniform(key, (2,))
    weak = jnp.array([1, 0.45 + 0.45 * damage])
    return {"left": jnp.where(side < 0.5, weak, 1), "right": jnp.where(side < 0.5, 1, weak)}


NOISES = {"as trained": (1.0, 0.0), "10x sensor noise": (10.0, 0.0)}
STUDIES = [
    Study(
        "cart_pole",
        tasks.cart_pole,
        NOISES | {"unmodelled friction": (1.0, 1.0)},
        (2.4, np.inf, 0.5),
        pole_contexts,
        {"position (m)": 0, "angle (rad)": 2},
    ),
    Study(
        "two_rotor",
        lambda noise, _: tasks.two_rotor(noise),
        NOISES,
        (2.4, 2.4, 1.0),
        rotor_contexts,
        {"x (m)": 0, "height (m)": 1},
    ),
]


def script(plant: control.Plant, key: PRNGKeyArray, contexts: PyTree) -> dict[str, Any]:
    """The context jumps half way, and the spin is kicked as it does."""
    kick = jax.random.uniform(jax.random.fold_in(key, 99), minval=-0.5, maxval=0.5)
    pushes = jnp.zeros((STEPS, len(plant.sensor_noise))).at[JUMP - 1, -1].set(kick)
    return {"contexts": jax.tree.map(lambda x: jnp.repeat(x, JUMP), contexts), "pushes": pushes}


def run_study(study: Study, flags: Flags, report: Report) -> None:
    config, episodes, plant = control.Config.create(), 256, study.make(1.0, 0.0)
    if flags.tiny:
        small = dhp.Config.create(num_steps=1000, hidden=(8,)), context.Config.create(num_steps=5, leaves=0)
        config, episodes = control.Config.create(policy=small[0], discerner=small[1]), 4
    settings = control.with_networks(config.policy, plant)
    blinkered = dataclasses.replace(plant.problem, observe=lambda pair: pair[0])

    @jax.jit
    def attach(key: PRNGKeyArray, learner: dhp.State, noise: Array) -> control.Controller:
        return control.attach_discerner(config, key, study.make(noise, 0.0), learner)[0]

    @jax.jit
    def learn_blind(key: PRNGKeyArray) -> dhp.State:
        """It may well be reported as diverged, and is run all the same."""
        return dhp.train(config.policy, key, blinkered)[0].replace(diverged=jnp.asarray(False))

    @jax.jit
    def play(controller: control.Controller, blind: Any, exam: Any, noise: Array, friction: Array) -> Any:
        world = study.make(noise, friction)

        def episode(key: PRNGKeyArray, contexts: PyTree, regulators: lqr.Regulator) -> dict[str, Any]:
            given = script(plant, key, contexts)
            feedbacks = {
                LQR: lambda t, y, c: jax.tree.map(lambda x: x[t // JUMP], regulators).action(y),
                TOLD: lambda t, y, c: control.policy(controller, plant, y, c),
                BLIND: lambda t, y, c: dhp.policy(config.policy, blind, blinkered, (y, c)),
            }
            names = [LQR] if blind is None else feedbacks
            runs = {name: control.rollout(feedbacks[name], key, world, STEPS, **given) for name in names}
            return runs | {
                OURS: control.simulate(controller, key, study.make(noise, 0.0), STEPS, world=world, **given)
            }

        return jax.vmap(episode)(*exam)

    scores: dict[tuple[str, str], list[tuple[float, float]]] = {}
    for seed, key in enumerate(flags.keys()):
        keys = jax.random.split(jax.random.fold_in(key, 97), episodes)
        contexts = jax.vmap(study.contexts)(jax.vmap(jax.random.fold_in, (0, None))(keys, 98))
        regulators = lqr.regulators(plant, jax.tree.map(jnp.ravel, contexts), 0.99)
        exam = keys, contexts, jax.tree.map(lambda x: x.reshape(episodes, 2, *x.shape[1:]), regulators)
        # The two halves of `control.train`, so that one policy serves every level of noise.
        learner, _ = dhp.train(settings, jax.random.fold_in(key, 0), plant.problem)
        blind = None if flags.tiny else learn_blind(key)
        for condition, (noise, friction) in study.conditions.items():
            runs = jax.device_get(play(attach(key, learner, noise), blind, exam, noise, friction))
            alive = {
                name: (np.abs(run.state[..., :3]) < study.limits).all((1, 2)) for name, run in runs.items()
            }
            for name, run in runs.items():
                both = alive[name] & alive[LQR]
                ratio = run.cost[both].sum() / runs[LQR].cost[both].sum() if both.any() else np.nan
                scores.setdefault((condition, name), []).append((alive[name].mean(), ratio))
            if seed == 0 and condition == "as trained":
                draw(study, runs, report)
    report.table(study.name, [summary(*where, *np.transpose(found)) for where, found in scores.items()])


def summary(condition: str, name: str, survival: np.ndarray, ratios: np.ndarray) -> dict[str, Any]:
    ratios = ratios[np.isfinite(ratios)]
    return {
        "condition": condition,
        "controller": name,
        "survival %": interval(100 * survival, 1),
        "worst seed": 100 * survival.min(),
        "cost / LQR": interval(ratios) if len(ratios) > 1 else None,
        "worst": ratios.max() if len(ratios) else None,
    }


def draw(study: Study, runs: dict[str, control.Trajectory], report: Report) -> None:
    """The episode whose context jumps furthest."""
    jumps = sum(np.abs(x[:, -1] - x[:, 0]) for x in jax.tree.leaves(runs[OURS].context))
    shown = {
        name: jax.tree.map(lambda x: x[np.argmax(jumps)], runs[name])
        for name in (OURS, LQR, BLIND)
        if name in runs
    }
    figure = Figure((9, 6), layout="constrained")
    *axes, last = figure.subplots(3, sharex=True)
    for ax, (label, index) in zip(axes, study.signals.items(), strict=True):
        plot.control.trajectories(ax, {name: run.state[:, index] for name, run in shown.items()}, jump=JUMP)
        reach = 2 * np.nan_to_num(np.abs(shown[OURS].state[:, index]).max(), nan=1, posinf=1)
        ax.set(ylabel=label, ylim=(-reach, reach))
    axes[0].legend(loc="upper left", bbox_to_anchor=(1, 1), fontsize="small", frameon=False)
    plot.context.guesses(last, shown[OURS].context, shown[OURS].guess)
    last.set_xlabel(f"step of {DT} s")
    report.figure(study.name, figure)
    if study.name == "two_rotor":
        ax = Figure((5, 4), layout="constrained").subplots()
        flights = {name: shown[name] for name in (OURS, BLIND)}
        plot.control.flight(ax, flights, DT).save(report.folder / "flight.gif", writer="pillow", dpi=80)


def main(flags: Flags, report: Report) -> None:
    for study in STUDIES[: 1 if flags.tiny else None]:
        run_study(study, flags, report)


if __name__ == "__main__":
    launch(main, Flags, __file__)
