"""Vowpal Wabbit's continuous-action learner, CATS, on a bandit with one response."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from experiments._bandits import Measures, rewards
from jaxrl_tree.baselines import grids
from jaxrl_tree.core import checks
from jaxrl_tree.tasks import bandits


def workspace(
    bandwidth: float, rate: float, epsilon: float = 0.05, seed: int = 0, more: Sequence[str] = ()
) -> Any:
    """A learner over [0, 3], as CATS does not learn negative actions. Its grid suits its kernel."""
    actions = 2 ** max(1, round(np.log2(3.2 / bandwidth)))
    options = f"--cats {actions} --bandwidth {bandwidth} --min_value 0 --max_value 3 -l {rate}"
    return checks.optional("vowpalwabbit", "peers").Workspace(
        arg_list=[*options.split(), "--epsilon", str(epsilon), "--random_seed", str(seed), "--quiet", *more]
    )


def features(stimuli: np.ndarray, bins: int, tilings: int) -> list[str]:
    """Stimuli in [-1, 1], as the tiles that hold them, or raw if there are no `bins`."""
    if not bins:
        return [" ".join(f"x{j}:{x:.5f}" for j, x in enumerate(stimulus)) for stimulus in stimuli.tolist()]
    rows = np.asarray(_tiles(stimuli, bins, tilings))[:, :tilings].reshape(len(stimuli), -1)
    return [" ".join(map(str, row)) for row in rows.tolist()]


_tiles = jax.jit(jax.vmap(grids.tiles, (0, None, None)))


@functools.lru_cache(maxsize=1)  # tuning plays one seed many times
def _table(name: str, seed: tuple[int, ...], num_steps: int) -> Any:
    return jax.device_get(_outcomes(name, jax.random.wrap_key_data(jnp.array(seed, jnp.uint32)), num_steps))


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
    name: str, keys: PRNGKeyArray, *, num_steps: int | None, bins: int, tilings: int, **settings: float
) -> Measures:
    """Like `_bandits.player`. Responses are rounded to 0.01, a tenth of the narrowest bump."""
    runs, num_steps = [], num_steps or bandits.make(name, keys[0]).steps
    for key in keys:
        stimuli, paid, scored = _table(name, tuple(jax.random.key_data(key).tolist()), num_steps)
        learner, scores = (
            workspace(**settings, seed=int(jax.random.bits(key) >> 1), more=()),
            np.zeros(num_steps),
        )
        # CATS learns far better from centred costs, so it is told the middle of the mean rewards' range.
        sample = paid[::10]
        best = sample[np.arange(len(sample)), scored[::10].argmax(1)].mean()
        middle, unit = float(best + sample.mean()) / 2, float(sample.std())
        for t, context in enumerate(features(stimuli, bins, tilings)):
            action, density = learner.predict(f"| {context}")
            column = round(action * 100)
            learner.learn(f"ca {action}:{(middle - paid.item(t, column)) / unit}:{density} | {context}")
            scores[t] = scored[t, column]
        learner.finish()
        runs.append(rewards(scores))
    return jax.tree.map(lambda *x: np.array(x), *runs)
