"""A controller that survives damage: a cart-pole whose motor may reverse, and a craft that loses thrust."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PRNGKeyArray, PyTree
from matplotlib.figure import Figure

from experiments import _rivals
from experiments._report import Flags, Report, interval, launch
from experiments._rivals import EKF_LQR, OURS, Trial
from jaxrl_tree import context, plot, tasks
from jaxrl_tree.baselines import lqr
from jaxrl_tree.context import control
from jaxrl_tree.tasks.plants import DT

STEPS, JUMP = 500, 250
LQR, TRAINED = "LQR, told the context", "our policy and a trained discerner"
LOST = 20.0  # what an episode that is lost counts for when a rival is tuned; a usual one costs under 2


@dataclasses.dataclass(frozen=True, eq=False)
class Study:
    """A plant and the conditions it is run in. It is lost when its first three coordinates pass `limits`."""

    name: str
    conditions: dict[str, tuple[control.Plant, control.Plant]]  # the model and the world
    limits: tuple[float, float, float]
    contexts: Callable[[PRNGKeyArray], PyTree]  # before and after the jump
    signals: dict[str, int]

    def script(self, key: PRNGKeyArray) -> dict[str, Any]:
        """The context jumps half way, and the spin is kicked as it does."""
        kick = jax.random.uniform(jax.random.fold_in(key, 99), minval=-0.5, maxval=0.5)
        pushes = jnp.zeros((STEPS, len(self.plant.state_noise))).at[JUMP - 1, -1].set(kick)
        contexts = self.contexts(jax.random.fold_in(key, 98))
        return {"contexts": jax.tree.map(lambda x: jnp.repeat(x, JUMP), contexts), "pushes": pushes}

    @property
    def plant(self) -> control.Plant:
        """The one that the policy is trained on."""
        return self.conditions["as trained"][0]

    def alive(self, run: control.Trajectory) -> np.ndarray:
        """For each episode."""
        return (np.abs(run.state[..., :3]) < self.limits).all((1, 2))

    def loss(self, run: control.Trajectory) -> float:
        """The mean cost."""
        return np.where(self.alive(run), run.cost.sum(1), LOST).mean()


def pole_contexts(key: PRNGKeyArray) -> PyTree:
    return jax.vmap(tasks.cart_pole().contexts)(jax.random.split(key))


def rotor_contexts(key: PRNGKeyArray) -> PyTree:
    """Whole, and then one rotor at 45 to 90%."""
    side, damage = jax.random.uniform(key, (2,))
    weak = jnp.array([1, 0.45 + 0.45 * damage])
    return {"left": jnp.where(side < 0.5, weak, 1), "right": jnp.where(side < 0.5, 1, weak)}


POLE, NOISY_POLE, CRAFT, NOISY_CRAFT = (
    make(noise) for make in (tasks.cart_pole, tasks.two_rotor) for noise in (1, 10)
)
HIDDEN = POLE.replace(measure=lambda state: state[::2], noise=0.002)
STUDIES = [
    Study(
        "cart_pole",
        {
            "as trained": (POLE, POLE),
            "position and angle alone": (HIDDEN, HIDDEN),
            "10x sensor noise": (NOISY_POLE, NOISY_POLE),
            "unmodelled friction": (POLE, tasks.cart_pole(friction=1.0)),
        },
        (2.4, np.inf, 0.5),
        pole_contexts,
        {"position (m)": 0, "angle (rad)": 2},
    ),
    Study(
        "two_rotor",
        {"as trained": (CRAFT, CRAFT), "10x sensor noise": (NOISY_CRAFT, NOISY_CRAFT)},
        (2.4, 2.4, 1.0),
        rotor_contexts,
        {"x (m)": 0, "height (m)": 1},
    ),
]


@functools.partial(jax.jit, static_argnums=(0, 1))
def regulated(script: Callable[..., Any], world: control.Plant, keys: PRNGKeyArray, regulators: Any) -> Any:
    """Episodes under a regulator for each half, which reads the whole state."""

    def episode(key: PRNGKeyArray, both: lqr.Regulator) -> control.Trajectory:
        def feedback(t: Any, reading: Any, _: Any) -> Any:
            return jax.tree.map(lambda x: x[t // JUMP], both).action(reading)

        return control.rollout(feedback, key, world, STEPS, **script(key))

    return jax.vmap(episode)(keys, jax.tree.map(lambda x: x.reshape(len(keys), 2, *x.shape[1:]), regulators))


def run_study(study: Study, flags: Flags, report: Report) -> None:
    learners, episodes, rows = _rivals.policies(study.plant, flags), 4 if flags.tiny else 128, []
    exams, paper = _rivals.exams(flags, episodes), control.Config.create(discerner=context.Config.create())
    for condition, (plant, world) in list(study.conditions.items())[: 1 if flags.tiny else None]:
        recurrent = study.name == "cart_pole" and condition in ("as trained", "position and angle alone")
        trial = Trial(plant, world, STEPS, study.script, study.loss, recurrent and not flags.tiny)
        runs, chosen = trial.compare(learners, episodes, flags)
        if plant is POLE and not flags.tiny:
            trained = (
                control.attach_discerner(paper, key, plant, x)[0]
                for key, x in zip(flags.keys(), learners[1:], strict=True)
            )
            runs[TRAINED] = jax.device_get(list(map(trial.ours, trained, exams)))
        told = []
        for keys, run in zip(exams, runs[OURS], strict=True):
            contexts = jax.tree.map(lambda x: x[:, ::JUMP].ravel(), run.context)
            regulators = lqr.regulators(study.plant, contexts, _rivals.DISCOUNT)
            told.append(
                jax.device_get(regulated(study.script, POLE if world is HIDDEN else world, keys, regulators))
            )
        for name, seeds in runs.items():
            scores = []
            for run, best in zip(seeds, told, strict=False):
                both = study.alive(run) & study.alive(best)
                scores.append(
                    (
                        study.alive(run).mean(),
                        run.cost[both].sum() / best.cost[both].sum() if both.any() else np.nan,
                    )
                )
            rows.append(summary(condition, name, *np.transpose(scores)) | {"settings": chosen.get(name)})
        report.table(study.name, rows)
        if condition == "as trained":
            draw(study, {OURS: runs[OURS][0], LQR: told[0], EKF_LQR: runs[EKF_LQR][0]}, report)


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
    shown = jax.tree.map(lambda x: x[np.argmax(jumps)], runs)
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
        flights = {name: shown[name] for name in (OURS, EKF_LQR)}
        plot.control.flight(ax, flights, DT).save(report.folder / "flight.gif", writer="pillow", dpi=80)


def main(flags: Flags, report: Report) -> None:
    for study in STUDIES[: 1 if flags.tiny else None]:
        run_study(study, flags, report)


if __name__ == "__main__":
    launch(main, Flags, __file__)
