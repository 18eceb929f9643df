"""Learn from many decisions at once: a batch as it arrives, or a whole log."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from jaxrl_tree.core import checks
from jaxrl_tree.core.pytree import Struct
from jaxrl_tree.core.xla import fusion
from jaxrl_tree.tree.config import Config
from jaxrl_tree.tree.learner import Decision, Info, State, update


class Log(Struct):
    """Past decisions of any policy, one to a row. Make one with `create`.

    Attributes:
        stimulus: what was seen.
        response: what was drawn, before any clipping to the bounds (a tree's `Decision.raw`).
        reward: what was earned.
        log_prob: the log density with which the response was drawn, in the user's units.
    """

    stimulus: Float[Array, "rows dx"]
    response: Float[Array, "rows dy"]
    reward: Float[Array, " rows"]
    log_prob: Float[Array, " rows"]

    @classmethod
    def create(
        cls,
        stimulus: ArrayLike,
        response: ArrayLike,
        reward: ArrayLike,
        density: ArrayLike | None = None,
        *,
        log_prob: ArrayLike | None = None,
    ) -> "Log":
        """Check the shapes. Give either `density`, such as 1 / (high - low) for uniform draws, or its log."""
        stimulus = checks.array("stimulus", stimulus, (None, None))
        rows = len(stimulus)
        if (density is None) == (log_prob is None):
            raise ValueError("give exactly one of density and log_prob")
        if density is not None:
            density = checks.array("density", density, (rows,))
            if not checks.is_traced(density) and len(bad := np.flatnonzero(np.asarray(density) <= 0)):
                raise ValueError(f"density must be positive, but row {bad[0]} has {density[bad[0]]:g}")
            log_prob = jnp.log(density)
        response, reward = (
            checks.array("response", response, (rows, None)),
            checks.array("reward", reward, (rows,)),
        )
        return cls(stimulus, response, reward, checks.array("log_prob", log_prob, (rows,)))


@jax.jit
def update_batch(
    config: Config, state: State, key: PRNGKeyArray, decisions: Decision, rewards: Float[ArrayLike, " batch"]
) -> tuple[State, Info]:
    """`update` on each decision in turn, such as those from `vmap(act)`. There is an `Info` row for each."""
    stimulus = checks.array("decisions.stimulus", decisions.stimulus, (None, config.stimulus_dim))
    rewards = checks.array("rewards", rewards, (len(stimulus),))

    def step(state: State, row: tuple[Decision, Array]) -> tuple[State, Info]:
        return update(config, state, jax.random.fold_in(key, state.step), *row)

    def consume(state: State) -> tuple[State, Info]:
        return lax.scan(step, state, (decisions, rewards))

    return fusion.one_kernel(consume, state) if config.fuse else consume(state)


@functools.partial(jax.jit, static_argnames="passes")
def fit(config: Config, state: State, key: PRNGKeyArray, log: Log, *, passes: int = 3) -> tuple[State, Info]:
    """Learn from a log in `passes` shuffled passes. The result does not depend on the order of its rows.

    Each row counts once in `state.step`. The `Info` is that of the last pass, in the log's order.
    """
    passes = checks.integer("passes", passes)
    stimulus = checks.array("log.stimulus", log.stimulus, (None, config.stimulus_dim))
    raw = checks.array("log.response", log.response, (len(stimulus), config.response_dim))
    log = Log.create(stimulus, raw, log.reward, log_prob=log.log_prob)
    canonical = jnp.lexsort(jnp.column_stack([stimulus, raw, log.reward, log.log_prob]).T)
    decisions = Decision(stimulus, jnp.clip(raw, config.low[None], config.high[None]), raw, log.log_prob)

    def one_pass(current: State, key: PRNGKeyArray) -> tuple[State, Info]:
        shuffle_key, learn_key = jax.random.split(key)
        order = jax.random.permutation(shuffle_key, canonical)
        current = current.replace(step=state.step, skipped=state.skipped)
        rows = jax.tree.map(lambda x: x[order], (decisions, log.reward))
        current, info = update_batch(config, current, learn_key, *rows)
        return current, jax.tree.map(lambda x: x.at[order].set(x), info)

    fitted, info = lax.scan(one_pass, state, jax.random.split(key, passes))
    return fitted, jax.tree.map(lambda x: x[-1], info)
