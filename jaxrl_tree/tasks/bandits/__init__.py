"""Contextual bandits with known answers. Responses are in [-1.5, 1.5], and the best score is 1.

`GROUPS` sorts the names. The tree's defaults were tuned on `bumps` and `payoffs`, and never on `unseen`.
`rigs` are for the frugal rule.
"""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from jaxrl_tree.tasks.bandits import bumps, payoffs, rigs
from jaxrl_tree.tasks.bandits.bandit import BOUND, Bandit
from jaxrl_tree.tree import ClosedLoop

__all__ = ["BOUND", "GROUPS", "NAMES", "Bandit", "make", "oscillator"]

GROUPS = {
    "bumps": bumps.NAMES,
    "payoffs": tuple(payoffs.TUNED),
    "unseen": tuple(payoffs.UNSEEN),
    "rigs": tuple(rigs.RIGS),
}
NAMES = tuple(name for group in GROUPS.values() for name in group)


def make(name: str, key: PRNGKeyArray, horizon: int = 20_000) -> Bandit:
    """One of `NAMES`. `key` draws its constants, and its changes are timed by `horizon`."""
    if name not in NAMES:
        raise ValueError(f"name must be one of {', '.join(NAMES)}; got {name!r}")
    if name in bumps.NAMES:
        return bumps.make(name, key, horizon)
    return (rigs.RIGS[name] if name in rigs.RIGS else (payoffs.TUNED | payoffs.UNSEEN)[name]).bandit(key)


def oscillator(period: int = 20) -> tuple[ClosedLoop, Any]:
    """Generate a sine wave from one's own last two responses; also returns the first world.

    The reward is high for a step along the wave that those two are on, nudged toward an amplitude of 1.
    """
    turn = 2 * jnp.pi / period

    def advance(key: PRNGKeyArray, past: Array, response: Array) -> tuple[Array, Array]:
        sine, cosine = past[1], (past[1] * jnp.cos(turn) - past[0]) / jnp.sin(turn)
        target = jnp.sin(jnp.arctan2(sine, cosine) + turn)
        target = 0.8 * (sine * jnp.cos(turn) + cosine * jnp.sin(turn)) + 0.2 * target
        return jnp.array([past[1], response[0]]), -((response[0] - jnp.clip(target, -1.2, 1.2)) ** 2)

    return ClosedLoop(lambda key, past: past, advance), jnp.zeros(2)
