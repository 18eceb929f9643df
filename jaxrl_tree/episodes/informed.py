"""The two papers with no equations: learn a context from an agent's transitions, and act on its guess."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray, PyTree

from jaxrl_tree import context
from jaxrl_tree.core.ravel import ravel
from jaxrl_tree.dhp.problem import Action
from jaxrl_tree.episodes import environment as environments
from jaxrl_tree.episodes.environment import Environment
from jaxrl_tree.episodes.running import Given, State


def recordings(state: State) -> dict[int, tuple[np.ndarray, np.ndarray]]:
    """The replay's episodes, for `context.learn`: x is (observation, action), y the observation's change."""
    replay = state.learner.replay
    rows = replay.at(jnp.arange(int(replay.size))[::-1])
    xs = np.concatenate([rows.observation, state.learner.tree_config.units.restore(rows.action)], 1)
    starts = np.flatnonzero(rows.time[1:] == 0) + 1
    return dict(
        enumerate(
            zip(
                np.split(xs, starts),
                np.split(np.asarray(rows.following - rows.observation), starts),
                strict=True,
            )
        )
    )


def inform(environment: Given, discerner: context.Discerner) -> Environment:
    """The environment, with the discerner's guess joined to the end of every observation.

    The discerner's x and y are those of `recordings`. Its belief starts afresh with each episode.
    """
    inner = environments.of(environment)

    def seen(world: PyTree, observation: Array, belief: context.Belief) -> tuple[Any, Array]:
        return (world, observation, belief), jnp.append(observation, ravel(belief.params))

    def step(key: PRNGKeyArray, old: Any, action: Action) -> tuple[Any, Array, Array, Array]:
        world, observation, reward, terminated = inner.advance(key, old[0], action)
        belief = context.observe(discerner, old[2], jnp.append(old[1], action), observation - old[1])[0]
        return *seen(world, observation, belief), reward, terminated

    prior = context.prior(discerner)
    return Environment(
        lambda key: seen(*inner.begin(key), prior), step, inner.low, inner.high, inner.max_steps
    )
