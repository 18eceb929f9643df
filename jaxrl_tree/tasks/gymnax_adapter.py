"""A gymnax environment as a `dhp.Problem`, which `episodes` takes too."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray, PyTree

from jaxrl_tree import dhp
from jaxrl_tree.core import checks


def from_gymnax(environment: Any, params: Any = None) -> dhp.Problem:
    """Turn an environment's transition gradients on, and minimise its negated reward.

    The plant state is `{"state": the environment's state, "reward": the last reward, "done": terminated}`.
    The actor sees the environment's observation. A time limit is not an end, so the critic looks past it.

    Args:
        environment: a gymnax environment with continuous actions, or its name.
        params: its parameters; by default its own.
    """
    gymnax = checks.optional("gymnax", "gymnax")
    env = gymnax.make(environment)[0] if isinstance(environment, str) else environment
    params = env.default_params if params is None else params
    space = env.action_space(params)
    if not isinstance(space, gymnax.environments.spaces.Box):
        raise ValueError(f"{env.name} has {type(space).__name__} actions, expected a continuous Box")
    env = env.with_transition_gradients() if env.supports_transition_gradients else env

    def reset(key: PRNGKeyArray) -> PyTree:
        return {"state": env.reset_env(key, params)[1], "reward": 0.0, "done": False}

    def dynamics(key: PRNGKeyArray, s: PyTree, action: Array) -> PyTree:
        _, state, reward, done, _ = env.step_env(key, s["state"], action.reshape(space.shape), params)
        return {"state": state, "reward": reward, "done": done}

    low, high = (jnp.broadcast_to(bound, space.shape).ravel() for bound in (space.low, space.high))
    return dhp.Problem(
        dynamics,
        cost=lambda s, action, following: -following["reward"],
        reset=reset,
        action_dim=low.size,
        observe=lambda s: env.observe(jax.random.key(0), s["state"], None, params),
        done=lambda s: s["done"],
        low=low,
        high=high,
        max_steps=int(params.max_steps_in_episode),
    )
