"""Vowpal Wabbit's continuous-action learner, CATS, on a bandit with one response."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from experiments._bandits import Measures, rewards
from jaxrl_tree.core import checks
from jaxrl_tree.tasks import bandits

GRID = {"bandwidth": (0.025, 0.05, 0.1), "rate": (0.015, 0.05, 0.15), "bins": (0, 16)}


def workspace(bandwidth: float, rate: float, seed: int = 0, more: Sequence[str] = ()) -> Any:
    """A learner over [0, 3], as CATS does not learn negative actions. Its grid suits its kernel."""
    actions = 2 ** round(np.log2(3.2 / bandwidth))
    options = f"--cats {actions} --bandwidth {bandwidth} --min_value 0 --max_value 3 --epsilon 0.05 -l {rate}"
    return checks.optional("vowpalwabbit", "peers").Workspace(
        arg_list=[*options.split(), "--random_seed", str(seed), "--quiet", *more]
    )


def features(stimulus: np.ndarray, bins: int) -> str:
    """A stimulus in [-1, 1], raw or as one-hot bins."""
    if bins:
        return " ".join(f"x{j}_{int((x + 1) * bins / 2)}" for j, x in enumerate(stimulus.tolist()))
    return " ".join(f"x{j}:{x:.5f}" for j, x in enumerate(stimulus.tolist()))


@functools.partial(jax.jit, static_argnums=(0, 2))
def _outcomes(name: str, key: PRNGKeyArray, num_steps: int) -> tuple[Any, Array, Array]:
    """Each step's stimulus, and the reward and score of 301 responses: one call, not one per step."""
    task_key, case_key, reward_key = jax.random.split(key, 3)
    bandit = bandits.make(name, task_key, num_steps)
    responses = jnp.linspace(-bandits.BOUND, bandits.BOUND, 301)[:, None]
    stimuli, hidden = jax.vmap(bandit.task.draw)(jax.random.split(case_key, num_steps), jnp.arange(num_steps))
    pay = jax.vmap(jax.vmap(bandit.task.reward, (None, None, 0)), (0, 0, None))
    score = jax.vmap(jax.vmap(bandit.score, (None, 0)), (0, None))
    return (
        stimuli,
        jnp.asarray(pay(jax.random.split(reward_key, num_steps), hidden, responses)),
        score(hidden, responses),
    )


def play_named(
    name: str, keys: PRNGKeyArray, *, num_steps: int, bandwidth: float, rate: float, bins: int
) -> Measures:
    """Like `_bandits.player`. Responses are rounded to 0.01, a tenth of the narrowest bump."""
    runs = []
    for key in keys:
        stimuli, paid, scored = jax.device_get(_outcomes(name, key, num_steps))
        learner, scores = workspace(bandwidth, rate, int(jax.random.bits(key) >> 1)), np.zeros(num_steps)
        # CATS learns far better from centred costs, so it is told the middle of the rewards' range.
        middle = (paid.max(1).mean() + paid.mean()) / 2
        for t, stimulus in enumerate(stimuli):
            context = features(stimulus, bins)
            action, density = learner.predict(f"| {context}")
            column = round(action * 100)
            learner.learn(f"ca {action}:{middle - paid[t, column]}:{density} | {context}")
            scores[t] = scored[t, column]
        learner.finish()
        runs.append(rewards(scores))
    return jax.tree.map(lambda *x: np.array(x), *runs)
