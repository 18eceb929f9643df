"""Learn from many decisions at once: a batch as it arrives, or a whole log."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from jaxrl_tree.core import checks, values
from jaxrl_tree.core.pytree import Struct
from jaxrl_tree.core.xla import fusion
from jaxrl_tree.tree.config import Config
from jaxrl_tree.tree.learner import Decision, Info, update
from jaxrl_tree.tree.state import State, public


class Log(Struct):
    """Past decisions of any policy, one to a row. Make one with `create`.

    Values that came from NumPy or pandas stay NumPy's float64, so that an offset costs them no digits.

    Attributes:
        stimulus: what was seen.
        response: what was drawn, before any clipping to the bounds (a tree's `Decision.raw`).
        reward: what was earned.
        log_prob: the log density with which the response was drawn, in the user's units.
    """

    stimulus: Float[Any, "rows dx"]
    response: Float[Any, "rows dy"]
    reward: Float[Any, " rows"]
    log_prob: Float[Any, " rows"]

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
        if (density is None) == (log_prob is None):
            raise ValueError("give exactly one of density and log_prob")
        given = values.aligned(
            {
                "stimulus": stimulus,
                "response": response,
                "reward": reward,
                "density": density,
                "log_prob": log_prob,
            }
        )

        def column(name: str, *shape: int | None) -> Any:
            rounded = checks.precise(name, given[name], shape).value
            return rounded if isinstance(rounded, jax.Array) else values.exact(name, given[name])

        rows = len(stimuli := column("stimulus", None, None))
        if density is None:
            logs = column("log_prob", rows)
        else:
            densities = column("density", rows)
            if not checks.is_traced(densities) and len(bad := np.flatnonzero(np.asarray(densities) <= 0)):
                raise ValueError(f"density must be positive, but row {bad[0]} has {densities[bad[0]]:g}")
            logs = densities.__array_namespace__().log(densities)
        return cls(stimuli, column("response", rows, None), column("reward", rows), logs)


@public("decisions", "rewards")
def update_batch(
    config: Config, state: State, key: PRNGKeyArray, decisions: Decision, rewards: Float[Any, " batch"]
) -> tuple[State, Info]:
    """`update` on each decision in turn, such as those from `vmap(act)`. There is an `Info` row for each."""
    stimulus = checks.array("decisions.stimulus", decisions.stimulus, (None, config.stimulus_dim))
    rewards = checks.precise("rewards", rewards, (len(stimulus),))

    def step(state: State, row: tuple[Decision, Array]) -> tuple[State, Info]:
        return update(config, state, jax.random.fold_in(key, state.step), *row)

    def consume(state: State) -> tuple[State, Info]:
        return lax.scan(step, state, (decisions, rewards))

    return fusion.one_kernel(consume, state) if config.fuse else consume(state)


@public("log", static=("passes",))
def fit(config: Config, state: State, key: PRNGKeyArray, log: Log, *, passes: int = 3) -> tuple[State, Info]:
    """Learn from a log in `passes` shuffled passes. The result does not depend on the order of its rows.

    Each row counts once in `state.step`. The `Info` is that of the last pass, in the log's order.
    """
    passes = checks.integer("passes", passes)
    rows = len(checks.array("log.stimulus", log.stimulus, (None, config.stimulus_dim)))
    raw = checks.array("log.response", log.response, (rows, config.response_dim))
    for name in "reward", "log_prob":
        checks.array(f"log.{name}", getattr(log, name), (rows,))
    canonical = jnp.lexsort(jnp.column_stack(jax.tree.leaves(log)).T)
    decisions = Decision(log.stimulus, config.clip(raw), raw, log.log_prob)

    def one_pass(current: State, key: PRNGKeyArray) -> tuple[State, Info]:
        shuffle_key, learn_key = jax.random.split(key)
        order = jax.random.permutation(shuffle_key, canonical)
        current = current.replace(step=state.step, skipped=state.skipped)
        rows = jax.tree.map(lambda x: x[order], (decisions, log.reward))
        current, info = update_batch(config, current, learn_key, *rows)
        return current, jax.tree.map(lambda x: x.at[order].set(x), info)

    fitted, info = lax.scan(one_pass, state, jax.random.split(key, passes))
    return fitted, jax.tree.map(lambda x: x[-1], info)
