"""The state as seen through noisy sensors, when the model that filters them is itself being discerned.

Predicting from the raw last reading biases the discerner: the action depends on that reading's noise, and so
does the prediction's error. A filtered state has no such fault, but it was filtered with some guess of the
context. So it is kept as a function of the context, to first order, as in Friedland's two-stage filter.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.tree_util import Partial
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from jaxrl_tree.context.control.plant import Plant, Vector
from jaxrl_tree.context.family import Family
from jaxrl_tree.core import linalg
from jaxrl_tree.core.pytree import Struct
from jaxrl_tree.dhp.problem import Action, ravel, unravel
from jaxrl_tree.dhp.units import Scale

_GAIN = 0.2  # the least share of a reading's news that is believed
_DOUBT = 4.0  # news of more than this many standard deviations is a disturbance, and is believed more
_PROBES = 64


class Filtered(Struct):
    """The state, if the context is c: `state + slope (c - context)`."""

    state: Vector
    slope: Float[Array, "n k"]
    context: Float[Array, " k"]

    @classmethod
    def of(cls, reading: Vector, context: PyTree) -> "Filtered":
        """From a first reading, which owes nothing to the context."""
        flat = ravel(context)
        return cls(reading, jnp.zeros((len(reading), len(flat))), flat)


def predict(plant: Plant, context: PyTree, x: tuple[Filtered, Action]) -> Vector:
    """The next reading: the model whose parameters the discerner guesses."""
    filtered, action = x
    state = filtered.state + linalg.matvec(filtered.slope, ravel(context) - filtered.context)
    return plant.advance(context, state, action)


def correct(
    plant: Plant, slack: Vector, context: PyTree, x: tuple[Filtered, Action], reading: Vector, changed: Array
) -> Filtered:
    """Take in a reading, given the newest guess. Where it is missing, the prediction stands."""
    flat, noise = ravel(context), plant.sensor_noise
    forecast, push = jax.linearize(lambda c: predict(plant, unravel(c, context), x), flat)
    slope = lax.map(push, jnp.eye(len(flat))).T
    news = reading - forecast
    # The steady Kalman gain of a random walk with steps of size `slack`. NaN, from 0 / 0, loses every fmax.
    steady = 2 / (1 + jnp.sqrt(1 + 4 * (noise / slack) ** 2))
    disturbed = 1 - (_DOUBT * noise / news) ** 2
    gain = jnp.fmax(jnp.fmax(steady, disturbed), jnp.maximum(_GAIN, changed))
    gain = jnp.where(jnp.isfinite(reading), gain, 0)
    state = jnp.where(gain == 1, reading, forecast + jnp.where(gain > 0, gain * news, 0))
    return Filtered(state, jnp.nan_to_num((1 - gain[:, None]) * slope, posinf=0, neginf=0), flat)


def family(plant: Plant, key: PRNGKeyArray, actions: Scale, mismatch: Array) -> tuple[Family, Vector]:
    """Next-state prediction from the plant's starts, under random actions of the given size.

    Also returns the slack: the error allowed to one step of the model, `mismatch` times the context's effect.
    """
    noise, slack = _errors(plant, key, actions, mismatch)
    model, inputs = Partial(predict, plant), Partial(_inputs, plant, actions)
    return Family(model, plant.contexts, inputs, noise, dwell=plant.dwell), slack


def _inputs(plant: Plant, actions: Scale, key: PRNGKeyArray) -> tuple[Filtered, Action]:
    keys = jax.random.split(key)
    state, context = plant.problem.start(keys[0])
    action = actions.centre + actions.unit * jax.random.normal(keys[1], actions.centre.shape)
    return Filtered.of(ravel(state), context), plant.problem.clip(action)


@jax.jit
def _errors(plant: Plant, key: PRNGKeyArray, actions: Scale, mismatch: Array) -> tuple[Vector, Vector]:
    """The standard deviation of a prediction's error in the true context, and the slack within it."""
    noise = plant.sensor_noise

    def effects(state: Vector, action: Action, context: Array, other: Array, sign: Vector) -> Array:
        """On the next state: of another context, and of an error in this state."""
        here, there = (unravel(c, plant.zeros[1]) for c in (context, other))
        moved = plant.advance(there, state, action), plant.advance(here, state + sign * noise, action)
        return jnp.stack(moved) - plant.advance(here, state, action)[None]

    starts, tried = jax.vmap(Partial(_inputs, plant, actions))(jax.random.split(key, _PROBES))
    signs = jnp.asarray(np.random.default_rng(0).choice([-1.0, 1.0], starts.state.shape))
    found = jax.vmap(effects)(starts.state, tried, starts.context, jnp.roll(starts.context, 1, 0), signs)
    # Halved: a difference of two contexts has twice the variance of one, and filtering halves a reading's.
    of_context, carried = jnp.nanmean(found**2, 0) / 2
    slack = mismatch * jnp.sqrt(of_context)
    return jnp.sqrt(noise**2 + carried + slack**2), slack
