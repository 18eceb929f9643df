"""Whole runs of DHP, and the verdict on how they ended."""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, PRNGKeyArray

from jaxrl_tree.core import checks, loop
from jaxrl_tree.core.pytree import select
from jaxrl_tree.dhp import jacobians, trainer
from jaxrl_tree.dhp.config import Config
from jaxrl_tree.dhp.learner import Info, State, init, policy, update
from jaxrl_tree.dhp.problem import Problem

_UPDATE, _TRIAL = range(2)  # tags of the random streams
_TRIALS = 32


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
    trainer.refuse_diverged(state, symptom, state, history)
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


def update_key(key: PRNGKeyArray, state: State) -> PRNGKeyArray:
    """The key that a run gives to the next update."""
    return loop.stream(key, _UPDATE, state.step)


def judge(config: Config, state: State, key: PRNGKeyArray, problem: Problem) -> State:
    """Play some episodes, and set `diverged` if training is over and the plant runs away in most."""
    state, keys = (
        state.replace(diverged=jnp.asarray(False)),
        jax.random.split(loop.stream(key, _TRIAL, state.step), _TRIALS),
    )
    lost = jax.vmap(functools.partial(_runs_away, config, state, problem))(keys)
    return state.replace(diverged=config.failed(state.actor, lost.sum() > _TRIALS // 2))


def symptom(state: State) -> str:
    """What is wrong with a learner that has diverged, and what to try."""
    return (
        "the cost runs away or is not finite from most starts. Try lower rates, more steps, a discount "
        "nearer to 1 or a longer lookahead, and check that the actions can hold the plant at all."
    )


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
        return update(config, state, update_key(key, state), problem)

    state, history = loop.scan(step, state, num_steps, record, progress=progress)
    return judge(config, state, key, problem), history


def _runs_away(config: Config, state: State, problem: Problem, key: PRNGKeyArray) -> Bool[Array, ""]:
    """Whether the mean cost of one episode passes the ceiling."""

    def advance(carry: tuple) -> tuple:
        t, s, total, _ = carry
        following, cost, done = problem.step(jax.random.fold_in(key, t), s, policy(config, state, problem, s))
        return t + 1, select(done, s, following), total + cost, done

    start = jnp.int32(1), problem.start(jax.random.fold_in(key, 0)), jnp.zeros(()), jnp.asarray(False)
    t, _, total, _ = lax.while_loop(lambda c: (c[0] <= config.episode_length) & ~c[3], advance, start)
    return ~(total / (t - 1).astype(float) <= state.units.ceiling)
