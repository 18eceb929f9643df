"""`EpisodicAgent` on Gymnasium's MuJoCo tasks, beside a tuned SAC."""

import dataclasses
import functools
from typing import Any

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import io_callback
from jaxtyping import Array, PRNGKeyArray

from experiments import _peers
from experiments._report import Flags, Report, launch
from jaxrl_tree import EpisodicAgent, episodes

GOALS = {"InvertedPendulum-v5": 950, "Reacher-v5": -5, "Hopper-v5": 1000}
EPISODES = 10


@dataclasses.dataclass(frozen=True, kw_only=True)
class RobotFlags(Flags):
    seeds: int = 10
    """How many seeds to run. SAC runs the first three."""
    steps: int = 20_000
    """Of each run."""
    tasks: tuple[str, ...] = tuple(GOALS)
    """Which tasks. They need the `peers` extra, and so does SAC."""
    methods: tuple[str, ...] = ("tree",)
    """Any of tree and SAC."""


def mean_return(name: str, policy: Any) -> float:
    """Over the same starts for every method."""
    world, total = gymnasium.make(name), 0.0
    for episode in range(EPISODES):
        observation, over = world.reset(seed=10**6 + episode)[0], False
        while not over:
            observation, reward, terminated, truncated, _ = world.step(np.asarray(policy(observation)))
            total, over = total + float(reward), terminated or truncated
    return total / EPISODES


def bridged(name: str) -> episodes.Environment:
    """For rejax. The simulator lives on the host and resets itself, so that `reset` only reads it."""
    world: Any = gymnasium.make(name)
    latest, like = [world.reset(seed=0)[0]], jnp.zeros(world.observation_space.shape)

    def step(action: np.ndarray) -> np.ndarray:
        observation, reward, terminated, truncated, _ = world.step(np.asarray(action))
        latest[0] = world.reset()[0] if terminated or truncated else observation
        return np.append(latest[0], [reward, terminated or truncated]).astype(np.float32)

    def advance(key: PRNGKeyArray, _: Array, action: Array) -> Any:
        out = io_callback(step, jax.ShapeDtypeStruct((len(like) + 2,), like.dtype), action)
        return out[:-2], out[:-2], out[-2], out[-1] > 0

    return episodes.Environment(
        lambda key: (like, like), advance, world.action_space.low, world.action_space.high
    )


def ours(name: str, seed: int, marks: list[int]) -> _peers.Curve:
    def advance(agent: EpisodicAgent, before: int, after: int) -> EpisodicAgent:
        agent.learn(after - before, progress=False)
        return agent

    agent = EpisodicAgent(gymnasium.make(name), seed)
    return _peers.timed(agent, advance, lambda agent: mean_return(name, agent.greedy), marks)


def sac(name: str) -> _peers.Peer:
    world = bridged(name)
    return _peers.Peer("SAC", lambda _: world, functools.partial(mean_return, name), on_host=True)


def main(flags: RobotFlags, report: Report) -> None:
    rows, steps = [], 1000 if flags.tiny else flags.steps
    marks = [steps] if flags.tiny else list(range(steps // 4, steps + 1, steps // 4))
    for name in ["Pendulum-v1"] if flags.tiny else flags.tasks:
        for method in flags.methods:
            if method == "SAC":
                peer = sac(name)
                chosen = peer.tuned(None, marks[:2])
                curves = [peer.curve(key, None, marks, **chosen) for key in flags.keys()[:3]]
            else:
                EpisodicAgent(gymnasium.make(name)).learn(1000, progress=False)  # compiles
                chosen, curves = {}, [ours(name, flags.first_seed + i, marks) for i in range(flags.seeds)]
            rows.append(
                {"task": name, "method": method, **_peers.summary(curves, GOALS.get(name, 0)), **chosen}
            )
            report.table("returns", rows)


if __name__ == "__main__":
    launch(main, RobotFlags, __file__)
