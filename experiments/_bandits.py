"""Play many bandits over many seeds, with one compilation for all those of one shape."""

import dataclasses
import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, PRNGKeyArray

from jaxrl_tree import Record, tree
from jaxrl_tree.core import loop
from jaxrl_tree.core.xla import fusion, masked
from jaxrl_tree.tasks import bandits
from jaxrl_tree.tasks.bandits import Bandit

Measures = dict[str, Any]
Learner = Callable[..., Measures]  # (bandit, key, num_steps, **settings)
RULES: dict[str, Callable[..., tree.Config]] = {
    "default": tree.Config.create,
    "paper": tree.Config.paper,
    "frugal": tree.Config.frugal,
}


def rewards(scores: Array | np.ndarray) -> Measures:
    """The mean score over a whole run, and over its last tenth."""
    return {"whole": scores.mean(), "final": scores[-max(1, len(scores) // 10) :].mean()}


def configure(bandit: Bandit, rule: str = "default", **settings: Any) -> tree.Config:
    """A tree for this bandit."""
    return RULES[rule](bandit.stimulus_dim, bandit.low, bandit.high, **settings)


def play_tree(
    bandit: Bandit, key: PRNGKeyArray, num_steps: int, rule: str = "default", delay: int = 0
) -> Measures:
    """The scores of a run, the greedy score on the exam, and the number of solutions kept."""
    config, (run_key, exam_key) = configure(bandit, rule), jax.random.split(key)
    if delay:
        state, scores = _run_late(config, run_key, bandit, num_steps, delay)
    else:
        state, history = tree.train(config, run_key, bandit.task, num_steps, record=Record(fields=["score"]))
        scores = jnp.asarray(history.score)
    return rewards(scores) | {
        "greedy": bandit.examine(functools.partial(tree.greedy, config, state)),
        "solutions": bandit.solutions_kept(exam_key, lambda key, x: tree.act(config, state, key, x).response),
        "leaves": state.leaves,
    }


def _run_late(
    config: tree.Config, key: PRNGKeyArray, bandit: Bandit, num_steps: int, delay: int
) -> tuple[tree.State, Array]:
    """Every reward reaches the tree `delay` decisions after its own."""

    def step(carry: tuple[tree.State, Any], t: Array) -> tuple[tuple[tree.State, Any], Array]:
        state, queue = carry
        keys = jax.random.split(loop.stream(key, 0, t), 4)
        stimulus, hidden = bandit.task.draw(keys[0], t)
        decision = tree.act(config, state, keys[1], stimulus)
        state, _ = tree.update(config, state, keys[2], *masked.read(queue, t % delay))
        queue = masked.write(
            queue, (decision, bandit.task.reward(keys[3], hidden, decision.response)), t % delay
        )
        return (state, queue), bandit.score(hidden, decision.response)

    state = tree.init(config)
    row = jax.eval_shape(tree.act, config, state, key, jnp.zeros(config.stimulus_dim)), jnp.zeros(())
    nothing_yet = jax.tree.map(lambda x: jnp.full((delay, *x.shape), jnp.nan), row)
    (state, _), scores = fusion.one_kernel(
        lambda start: lax.scan(step, start, jnp.arange(num_steps)), (state, nothing_yet)
    )
    return state, scores


def _one_of(choices: Sequence[Bandit], index: Array) -> Bandit:
    def switch(part: Callable[[Bandit], Callable[..., Any]]) -> Callable[..., Any]:
        return functools.partial(lax.switch, index, [part(bandit) for bandit in choices])

    task = tree.Task(
        switch(lambda b: b.task.draw), switch(lambda b: b.task.reward), switch(lambda b: b.score)
    )
    return dataclasses.replace(
        choices[0], task=task, exam=switch(lambda b: b.exam), solution=switch(lambda b: b.solution)
    )


def player(
    learner: Learner, names: Sequence[str], num_steps: int | None = None, horizon: int | None = None
) -> Callable[..., Measures]:
    """`play(name, keys, **settings)` gives each of the learner's measures, with one value per key.

    By default a run has the task's own length, and its changes are timed by that, unless by a `horizon`.
    """
    groups = defaultdict(list)
    for name in names:
        bandit = bandits.make(name, jax.random.key(0))
        shapes = str(jax.eval_shape(bandit.exam, 0))
        groups[shapes, len(bandit.low), num_steps or bandit.steps].append(name)

    @functools.partial(jax.jit, static_argnums=0)
    def once(group: tuple[str, ...], index: Array, key: PRNGKeyArray, settings: dict[str, Any]) -> Measures:
        task_key, run_key = jax.random.split(key)
        steps = num_steps or bandits.make(group[0], task_key).steps
        return learner(
            _one_of([bandits.make(name, task_key, horizon or steps) for name in group], index),
            run_key,
            steps,
            **settings,
        )

    def play(name: str, keys: PRNGKeyArray, **settings: Any) -> Measures:
        group = next(tuple(group) for group in groups.values() if name in group)
        return jax.tree.map(
            lambda *x: np.array(x), *(once(group, group.index(name), key, settings) for key in keys)
        )

    return play
