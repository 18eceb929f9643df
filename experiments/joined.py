"""The two papers with no equations: a pendulum whose mass, length and motor direction change unannounced."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray
from matplotlib.animation import FuncAnimation
from matplotlib.figure import Figure

from experiments._report import Flags, Report, interval, launch
from jaxrl_tree import Record, context, episodes
from jaxrl_tree.episodes import Environment
from jaxrl_tree.tasks.environments import changing_pendulum

BLIND, TOLD, INFORMED = "blind", "told the context", "acts on the guess"
CHANGE = 100  # the step of a test episode at which the context is drawn again


@dataclasses.dataclass(frozen=True, kw_only=True)
class JoinedFlags(Flags):
    seeds: int = 3
    """How many seeds to run."""
    steps: int = 40_000
    """Of each agent."""


def told(inner: Environment) -> Environment:
    """With the true context in the observation."""

    def seen(world: Any, observation: Array, *rest: Any) -> Any:
        return world, jnp.append(observation, world["context"]), *rest

    return dataclasses.replace(
        inner, reset=lambda key: seen(*inner.reset(key)), step=lambda *given: seen(*inner.step(*given))
    )


def remembering(steps: int, inner: Environment) -> Environment:
    """With the last steps' actions and changes of the observation in it."""

    def seen(world: Any, observation: Array, past: Array) -> Any:
        return (world, observation, past), jnp.append(observation, past)

    def step(key: PRNGKeyArray, old: Any, action: Array) -> Any:
        world, observation, *rest = inner.step(key, old[0], action)
        return *seen(world, observation, jnp.concatenate([action, observation - old[1], old[2][:-4]])), *rest

    return dataclasses.replace(
        inner, reset=lambda key: seen(*inner.reset(key), jnp.zeros(4 * steps)), step=step
    )


def animate(agents: dict[str, tuple[episodes.State, Environment]], report: Report) -> None:
    """The first test episode whose motor reverses."""

    def angles(state: episodes.State, world: Environment, key: PRNGKeyArray) -> Array:
        def step(carry: Any, key: PRNGKeyArray) -> Any:
            return world.advance(key, carry[0], episodes.greedy(state, carry[1]))[:2], carry[1][:2]

        return jax.lax.scan(step, world.begin(key), jax.random.split(key, 2 * CHANGE))[1]

    def reverses(key: PRNGKeyArray) -> bool:
        world = changing_pendulum(CHANGE)
        first = world.begin(key)[0]
        last = world.advance(
            jax.random.split(key, 2 * CHANGE)[CHANGE - 1],
            first | {"time": jnp.int32(CHANGE - 1)},
            jnp.zeros(1),
        )[0]
        return bool(first["context"][2] != last["context"][2])

    key, figure = (
        next(filter(reverses, jax.random.split(jax.random.key(0), 32))),
        Figure((7.5, 2.9), layout="constrained"),
    )
    paths, rods = [np.asarray(angles(*each, key)) for each in agents.values()], []
    for ax, name in zip(figure.subplots(1, len(agents)), agents, strict=True):
        rods += ax.plot([], [], "o-", linewidth=5, markevery=[0])
        ax.set(xlim=(-1.1, 1.1), ylim=(-1.1, 1.1), aspect=1, xticks=[], yticks=[], title=name)

    def draw(t: int) -> list[Any]:
        figure.suptitle(
            f"step {t}" + (": a new mass and length, and the motor is reversed" if t >= CHANGE else "")
        )
        for rod, path in zip(rods, paths, strict=True):
            rod.set(data=([0, path[t, 1]], [0, path[t, 0]]), color="C3" if t >= CHANGE else "C0")
        return rods

    FuncAnimation(figure, draw, range(0, 2 * CHANGE, 2), interval=100).save(
        report.folder / "pendulum.gif", writer="pillow", dpi=70
    )


def main(flags: JoinedFlags, report: Report) -> None:
    steps, config = 1000 if flags.tiny else flags.steps, episodes.Config.create()
    plain = changing_pendulum(), changing_pendulum(CHANGE)
    views = {BLIND: plain, TOLD: tuple(map(told, plain))}
    views |= {f"sees the last {n} steps": tuple(remembering(n, each) for each in plain) for n in (1, 2, 4)}
    scores: dict[str, list] = {}
    for seed, key in enumerate(flags.keys()):
        agents: dict[str, tuple[episodes.State, Environment]] = {}
        for name in [BLIND] if flags.tiny else [*views, INFORMED]:
            if name == INFORMED:
                recordings = dict(list(episodes.recordings(agents[BLIND][0]).items())[:100])
                discerner = context.learn(key, recordings, dwell=2 * CHANGE)
            worlds = (
                tuple(episodes.inform(each, discerner) for each in plain) if name == INFORMED else views[name]
            )
            state = episodes.train(config, key, worlds[0], steps, record=Record(steps))[0]
            agents[name] = state, worlds[1]
            scores.setdefault(name, []).append(
                [episodes.evaluate(state, jax.random.key(10**6), each, 256).mean() for each in worlds]
            )
        if seed == 0 and not flags.tiny:
            animate({name: agents[name] for name in (BLIND, INFORMED, TOLD)}, report)
    found = {name: np.array(each) for name, each in scores.items()}
    least, most = found[BLIND].mean(0), found.get(TOLD, found[BLIND] + 1).mean(0)
    rows = [
        {
            "agent": name,
            "change": change,
            "return": interval(each[:, i], 0),
            "gap closed %": 100 * (each[:, i].mean() - least[i]) / (most - least)[i],
        }
        for i, change in enumerate(("between episodes", "half way through too"))
        for name, each in found.items()
    ]
    report.table("returns", rows)


if __name__ == "__main__":
    launch(main, JoinedFlags, __file__)
