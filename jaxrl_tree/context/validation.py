"""Whether training has helped. Where a Kalman filter is already right, it can only add noise."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, PyTree

from jaxrl_tree.context.model import Model
from jaxrl_tree.core.pytree import Struct, all_finite, select

_SURE = 1.5  # standard errors by which training must win
_NUMBERS = 2**22  # in the covariances of the episodes that run side by side
_LOST = 1e6  # the most that an episode's summed squared error counts


class Episodes(Struct):
    """Readings of one context each.

    Attributes:
        xs: the inputs.
        ys: the readings.
        targets: what the guess held before each reading is scored on; NaN where it is not scored.
    """

    xs: PyTree
    ys: Float[Array, "*episodes time m"]
    targets: Float[Array, "*episodes time m"]


def improves(rule: Any, rivals: PyTree, model: Model, episodes: Episodes) -> Bool[Array, ""]:
    """Whether the second of two stacked weights beats the first, by a paired test on the episodes' errors."""

    def error(weights: PyTree, episode: Episodes) -> Array:
        rival = rule.replace(weights=weights)

        def step(guess: Any, row: Episodes) -> tuple[Any, Array]:
            output, seen = model.output(guess.mean, row.xs), jnp.isfinite(row.ys)
            new = rival.step(model, guess, row.xs, model.difference(output, row.ys), seen)[0]
            loss = (model.difference(output, row.targets) ** 2).sum()
            return select(seen.any() & all_finite(new), new, guess), loss

        return jnp.sqrt(jnp.fmin(lax.scan(step, rival.fresh(model), episode)[1].sum(), _LOST))

    both = functools.partial(jax.vmap(error, (0, None)), rivals)
    if len(episodes.ys) * len(model.centre) ** 2 > _NUMBERS:
        first, second = lax.map(both, episodes).T
    else:
        first, second = jax.vmap(both)(episodes).T
    gain = first - second
    return gain.mean() > _SURE * gain.std(ddof=1) / len(gain) ** 0.5
