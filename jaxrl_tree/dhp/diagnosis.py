"""Why training failed: find the first thing that is not finite, before blaming the learning rate."""

import collections

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, PRNGKeyArray, PyTree

from jaxrl_tree.core.pytree import all_finite
from jaxrl_tree.core.ravel import is_key, ravel, unravel
from jaxrl_tree.dhp.config import Config
from jaxrl_tree.dhp.learner import State, policy
from jaxrl_tree.dhp.problem import Problem

_EPISODES, _STEPS = 32, 200
_RUNAWAY = 1e4  # units of state past which an overflow is an effect, and no cause

_KINK = "A norm, a square root or a power has no derivative at 0: add a tiny number inside it"
_DOMAIN = "Look for a logarithm, a root or a division outside its domain"
_CAUSES = (
    ("the state from reset", _DOMAIN),
    ("the observation", _DOMAIN),
    ("the state from dynamics", _DOMAIN),
    ("the cost", f"{_DOMAIN}, and make any penalty finite"),
    ("the derivative of dynamics", _KINK),
    ("the derivative of the cost", _KINK),
    ("the derivative of observe", _KINK),
)


def symptom(config: Config, key: PRNGKeyArray, problem: Problem, state: State) -> str:
    """What is wrong with a learner that has diverged, and what to try."""
    faults, states, actions = _play(config, state.replace(diverged=jnp.asarray(False)), key, problem)
    firsts = [
        (i, *found[0]) for i, episode in enumerate(np.asarray(faults)) if len(found := np.argwhere(episode))
    ]
    if not firsts:
        return (
            "the cost runs away from most starts. Try lower rates, more steps, a discount nearer to 1 or a "
            "longer lookahead, and check that the actions can hold the plant at all."
        )
    kind, count = collections.Counter(first[2] for first in firsts).most_common(1)[0]
    where = next(first[:2] for first in firsts if first[2] == kind)
    s = jax.tree.map(lambda x: "a key" if is_key(x) else np.asarray(x)[where].tolist(), states)
    action, (what, hint) = np.asarray(actions)[where], _CAUSES[kind]
    if problem.low is None:
        hint += ". If some actions are not allowed, give the problem low and high"
    elif ((action <= problem.low) | (action >= problem.high)).any():
        hint += ". That action is on a bound, so narrow low and high if it is not allowed"
    return (
        f"{what} is not finite in {count} of {_EPISODES} episodes, as in the state {s} "
        f"under the action {action.tolist()}. {hint}."
    )


@jax.jit
def _play(config: Config, state: State, key: PRNGKeyArray, problem: Problem) -> tuple[Array, PyTree, Array]:
    """For each episode and step: which of the `_CAUSES` hold, the state and the action."""

    def advance(carry: tuple[PyTree, Array], key: PRNGKeyArray) -> tuple[tuple[PyTree, Array], PyTree]:
        s, over = carry
        action = policy(config, state, problem, s)
        following, cost, done = problem.step(key, s, action)

        def slopes(function: PyTree, *points: PyTree) -> PyTree:
            def flat(*vectors: Array) -> Array:
                return function(*map(unravel, vectors, points))

            return jax.jacrev(flat, range(len(points)))(*map(ravel, points))

        parts = (
            ravel(s),
            problem.actor_inputs(s),
            ravel(following),
            cost,
            slopes(lambda s, action: ravel(problem.move(key, s, action)), s, action),
            slopes(problem.charge, s, action, following),
            slopes(problem.actor_inputs, s),
        )
        over |= jnp.abs(state.units.state.standardise(ravel(s))).max() > _RUNAWAY
        return (following, over | done), (~over & ~jnp.stack(list(map(all_finite, parts))), s, action)

    def episode(keys: PRNGKeyArray) -> PyTree:
        return lax.scan(advance, (problem.start(keys[0]), jnp.asarray(False)), keys[1:])[1]

    return jax.vmap(episode)(jax.random.split(key, (_EPISODES, 1 + _STEPS)))
