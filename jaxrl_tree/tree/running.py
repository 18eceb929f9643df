"""Whole runs as one program."""

from collections.abc import Callable
from typing import Any

import jax
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray, PyTree

from jaxrl_tree.core import checks, loop
from jaxrl_tree.core.loop import EVERYTHING, Record
from jaxrl_tree.core.pytree import Struct, static
from jaxrl_tree.tree import learner
from jaxrl_tree.tree.config import Config
from jaxrl_tree.tree.state import State, init, public

_OBSERVE, _ACT, _REWARD, _LEARN = range(4)  # the random streams


class Task(Struct):
    """A contextual bandit.

    Attributes:
        draw: `(key, step) -> (stimulus, hidden)`, where `hidden` is any pytree that the reward needs.
        reward: `(key, hidden, response) -> reward`.
        score: optionally `(hidden, response) -> score`: a measure for the history that the tree never sees,
            such as the reward without its noise.
    """

    draw: Callable[[PRNGKeyArray, Int[Array, ""]], tuple[ArrayLike, Any]] = static()
    reward: Callable[[PRNGKeyArray, Any, Array], ArrayLike] = static()
    score: Callable[[Any, Array], ArrayLike] | None = static(default=None)


class ClosedLoop(Struct):
    """A task whose world, any pytree, carries over, so that a stimulus can hold past responses.

    Attributes:
        observe: `(key, world) -> stimulus`.
        advance: `(key, world, response) -> (world, reward)`.
    """

    observe: Callable[[PRNGKeyArray, Any], ArrayLike] = static()
    advance: Callable[[PRNGKeyArray, Any, Array], tuple[Any, ArrayLike]] = static()


class History(Struct):
    """A row per step, or as `Record` says. `score` is None unless the task has one; flags are `Info`'s."""

    reward: Float[Array, " rows"]
    score: Float[Array, " rows"] | None
    stimulus: Float[Array, "rows dx"]
    response: Float[Array, "rows dy"]
    leaves: Int[Array, " rows"]
    grew: Bool[Array, " rows"]
    pruned: Bool[Array, " rows"]
    full: Bool[Array, " rows"]
    skipped: Bool[Array, " rows"]


@public(static=("num_steps", "record", "progress"))
def run(
    config: Config,
    state: State,
    key: PRNGKeyArray,
    task: Task,
    num_steps: int,
    *,
    record: Record = EVERYTHING,
    progress: bool = False,
) -> tuple[State, History]:
    """Act and learn for `num_steps` more steps. With the same key, a run cut in two is the same run."""
    keys = _streams(key)

    def step(state: State) -> tuple[State, History]:
        stimulus, hidden = task.draw(jax.random.fold_in(keys[_OBSERVE], state.step), state.step)
        state, _, row = _step(
            config, state, keys, stimulus, lambda key, y: (None, task.reward(key, hidden, y))
        )
        score = None if task.score is None else checks.array("score", task.score(hidden, row.response), ())
        return state, row.replace(score=score)

    return loop.scan(
        step, state, num_steps, record, progress=progress, fuse=config.fuse, in_turn=not config.has_density
    )


def train(
    config: Config,
    key: PRNGKeyArray,
    task: Task,
    num_steps: int,
    *,
    record: Record = EVERYTHING,
    progress: bool = False,
) -> tuple[State, History]:
    """`run` from `init`."""
    return run(config, init(config), key, task, num_steps, record=record, progress=progress)


@public(static=("num_steps", "record", "progress"))
def run_closed_loop(
    config: Config,
    state: State,
    key: PRNGKeyArray,
    task: ClosedLoop,
    world: PyTree,
    num_steps: int,
    *,
    record: Record = EVERYTHING,
    progress: bool = False,
) -> tuple[State, PyTree, History]:
    """`run` from this world, returning the last one too. A response earns its own step's reward only."""
    keys = _streams(key)

    def step(carry: tuple[State, PyTree]) -> tuple[tuple[State, PyTree], History]:
        state, world = carry
        stimulus = task.observe(jax.random.fold_in(keys[_OBSERVE], state.step), world)
        state, world, row = _step(config, state, keys, stimulus, lambda key, y: task.advance(key, world, y))
        return (state, world), row

    (state, world), history = loop.scan(
        step,
        (state, world),
        num_steps,
        record,
        progress=progress,
        fuse=config.fuse,
        in_turn=not config.has_density,
    )
    return state, world, history


def _streams(key: PRNGKeyArray) -> list[PRNGKeyArray]:
    """The first half of `loop.stream`, taken out of the loop."""
    return [jax.random.fold_in(key, tag) for tag in (_OBSERVE, _ACT, _REWARD, _LEARN)]


def _step(
    config: Config,
    state: State,
    streams: list[PRNGKeyArray],
    stimulus: ArrayLike,
    outcome: Callable[[PRNGKeyArray, Array], tuple[PyTree, ArrayLike]],
) -> tuple[State, PyTree, History]:
    """One fresh decision: who made it is known, so it needs neither a density nor a weight."""
    keys = [jax.random.fold_in(stream, state.step) for stream in streams]
    state = learner.anchored(config, state, stimulus)
    relative, x = learner.prepare(config, state, stimulus)
    visit, response, _, trial = learner.respond(config, state, keys[_ACT], x)
    world, reward = outcome(keys[_REWARD], response)
    reward = checks.array("reward", reward, ())
    stimulus = checks.array("stimulus", stimulus, (config.stimulus_dim,))
    state, info = learner.learn(config, state, keys[_LEARN], relative, visit, trial, reward)
    row = History(
        reward, None, stimulus, response, state.leaves, info.grew, info.pruned, info.full, info.skipped
    )
    return state, world, row
