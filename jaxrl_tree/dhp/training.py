"""Whole runs of DHP, and the verdict on how they ended."""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, PRNGKeyArray, PyTree

from jaxrl_tree.core import checks, loop
from jaxrl_tree.core.pytree import select
from jaxrl_tree.dhp import jacobians
from jaxrl_tree.dhp.config import Config
from jaxrl_tree.dhp.learner import Info, State, init, policy, update
from jaxrl_tree.dhp.problem import Problem

_UPDATE, _TRIAL = range(2)  # tags of the random streams
_TRIALS = 32


class Diverged(FloatingPointError):
    """Training ended in something unusable. `state` and `history` are kept for a look at why."""

    def __init__(self, message: str, state: PyTree = None, history: PyTree = None) -> None:
        super().__init__(message)
        self.state, self.history = state, history


def run(
    config: Config,
    state: State,
    key: PRNGKeyArray,
    problem: Problem,
    num_steps: int,
    *,
    record: loop.Record = loop.EVERYTHING,
    progress: bool = False,
) -> tuple[State, Info]:
    """Make `num_steps` updates. With the same key, a run cut in two is the same run.

    Raises:
        Diverged: if `config.num_steps` updates are done and the plant still runs away from most starts.
            Under `jit` or `vmap`, `state.diverged` is set instead, and `policy` answers NaN.
    """
    num_steps = checks.integer("num_steps", num_steps, 0, loop.MAX_STEPS)
    state, history = _run(config, state, key, problem, num_steps, record, progress)
    if not checks.is_traced(state.diverged) and state.diverged:
        raise Diverged(
            f"training diverged: after {state.step} updates ({state.actor.skipped} skipped as not finite), "
            "the cost runs away or is not finite from most starts. Try lower rates, more steps, a discount "
            "nearer to 1 or a longer lookahead, and check that the actions can hold the plant at all.",
            state,
            history,
        )
    return state, history


def train(
    config: Config,
    key: PRNGKeyArray,
    problem: Problem,
    *,
    record: loop.Record = loop.EVERYTHING,
    progress: bool = False,
) -> tuple[State, Info]:
    """`init`, then `run` for `config.num_steps` updates, both with `key`.

    Raises:
        ValueError: if a Jacobian of the plant is all zero.
        Diverged: as `run` does.
    """
    jacobians.refuse_detached(problem, key)
    state = init(config, key, problem)
    flat = jacobians.refuse_flat(problem, key, state.units)
    state, history = run(config, state, key, problem, config.num_steps, record=record, progress=progress)
    return state.replace(diverged=state.diverged | flat), history


@functools.partial(jax.jit, static_argnums=(4, 5, 6))
def _run(
    config: Config,
    state: State,
    key: PRNGKeyArray,
    problem: Problem,
    num_steps: int,
    record: loop.Record,
    progress: bool,
) -> tuple[State, Info]:
    def step(state: State) -> tuple[State, Info]:
        return update(config, state, loop.stream(key, _UPDATE, state.step), problem)

    state = state.replace(diverged=jnp.asarray(False))
    state, history = loop.scan(step, state, num_steps, record, progress=progress)
    keys = jax.random.split(loop.stream(key, _TRIAL, state.step), _TRIALS)
    lost = jax.vmap(functools.partial(_runs_away, config, state, problem))(keys)
    stalled = state.actor.skipped > state.step // 2
    diverged = (state.step >= config.num_steps) & (stalled | (lost.sum() > _TRIALS // 2))
    return state.replace(diverged=diverged), history


def _runs_away(config: Config, state: State, problem: Problem, key: PRNGKeyArray) -> Bool[Array, ""]:
    """Whether the mean cost of one episode passes the ceiling."""

    def advance(carry: tuple) -> tuple:
        t, s, total, _ = carry
        following, cost, done = problem.step(jax.random.fold_in(key, t), s, policy(config, state, problem, s))
        return t + 1, select(done, s, following), total + cost, done

    start = jnp.int32(1), problem.start(jax.random.fold_in(key, 0)), jnp.zeros(()), jnp.asarray(False)
    t, _, total, _ = lax.while_loop(lambda c: (c[0] <= config.episode_length) & ~c[3], advance, start)
    return ~(total / (t - 1).astype(float) <= state.units.ceiling)
