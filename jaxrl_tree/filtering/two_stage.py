"""A measured state, filtered under a context that is still being guessed (Friedland's two-stage filter).

The filtered state depends on the guess with which it was predicted. So it is kept as a function of the
context, to first order, and a better guess corrects it afterwards.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxrl_tree.core import linalg
from jaxrl_tree.core.pytree import Struct

Vector = Float[Array, " n"]
Context = Float[Array, " k"]


class Filtered(Struct):
    """The state, if the context is c: `state + slope (c - context)`."""

    state: Vector
    slope: Float[Array, "n k"]
    context: Context

    @classmethod
    def of(cls, reading: Vector, context: Context) -> "Filtered":
        """From a first reading, which owes nothing to the context."""
        return cls(reading, jnp.zeros((len(reading), len(context))), context)

    def at(self, context: Context) -> Vector:
        """The state under another guess."""
        return self.state + linalg.matvec(self.slope, context - self.context)


def predict(prior: Filtered, step: Callable[[Context, Vector], Vector], context: Context) -> Filtered:
    """One step of `step(context, state)`, linearised about the newest guess."""
    state, push = jax.linearize(lambda c: step(c, prior.at(c)), context)
    return Filtered(state, lax.map(push, jnp.eye(len(context))).T, context)


def update(prior: Filtered, reading: Vector, gain: Vector) -> Filtered:
    """s <- s + gain (reading - s), for each coordinate. Where none was read, the prediction stands."""
    gain = jnp.where(jnp.isfinite(reading), gain, 0)
    state = jnp.where(
        gain == 1, reading, prior.state + jnp.where(gain > 0, gain * (reading - prior.state), 0)
    )
    slope = jnp.nan_to_num((1 - gain[:, None]) * prior.slope, posinf=0, neginf=0)
    return Filtered(state, slope, prior.context)


def steady_gain(process: Vector, noise: Vector) -> Vector:
    """The gain at which a Kalman filter settles, for a random walk. Both are standard deviations."""
    return 2 / (1 + jnp.sqrt(1 + 4 * (noise / process) ** 2))
