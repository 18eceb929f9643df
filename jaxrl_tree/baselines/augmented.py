"""What an engineer would build: an extended Kalman filter over state and context, with a regulator.

It is told all that the controller is: the model, the noise, and the spread of contexts and starts.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, PyTree

from jaxrl_tree.context.control import Controller, Estimator, Plant, controller, joint
from jaxrl_tree.core import linalg
from jaxrl_tree.core.pytree import Struct, all_finite, select
from jaxrl_tree.core.ravel import ravel, unravel
from jaxrl_tree.dhp import Course, setpoints
from jaxrl_tree.dhp.problem import Action
from jaxrl_tree.filtering import kalman
from jaxrl_tree.filtering.kalman import Moments

_SWEEPS = 8  # of the Riccati recursion in each step, from the last step's value
_FIRST_SWEEPS = 400


class Tuning(Struct):
    """The filter's random walks, as standard deviations in units of each coordinate's spread.

    Attributes:
        context: one for each parameter.
        state: a multiple of the context's effect on one step.
    """

    context: Float[Array, " k"]
    state: Float[Array, ""]


class Held(Struct):
    """What the feedback carries: the filter's Gaussian, the last action, the signals and a value matrix."""

    gaussian: Moments
    action: Action
    course: Course
    value: Float[Array, "n n"]


def update(
    scales: Estimator,
    plant: Plant,
    tuning: Tuning,
    old: Moments,
    action: Action,
    signal: PyTree,
    reading: Array,
) -> Moments:
    """One step of the filter, on z = (context, state) in the units of `scales`."""
    k = len(scales.low)
    mean, push = jax.linearize(joint.stepper(scales, plant, action, signal), old.mean)
    declared = plant.state_noise / scales.units.spread[k:]
    noise = jnp.append(tuning.context**2, (tuning.state * scales.slack) ** 2 + declared**2 + 1e-12)
    prior = kalman.predict(old, noise, lax.map(push, jnp.eye(len(mean))).T)
    covariance = (prior.covariance + prior.covariance.T) / 2
    new = joint.correct(scales, plant, Moments(mean, covariance), reading, 0 * scales.readings)[0]
    return select(all_finite(new), new, old)


def feedback(
    scales: Estimator, plant: Plant, tuning: Tuning, policy: Controller | float
) -> tuple[Callable[..., tuple[Action, Held]], Held]:
    """The `feedback` and the first `memory` for `control.rollout`.

    Args:
        scales: from `Estimator.create`, with a `mismatch` of 1.
        plant: the model.
        tuning: of the filter.
        policy: a controller whose policy acts on the filter's estimate, or the discount of an LQR. That is
            solved anew for each estimate, about the plant's setpoint, or else about the state 0.
    """
    k, n = scales.sizes
    units = scales.units.part(k, k + n), scales.actions
    aimed = plant if plant.error else plant.replace(error=lambda state, *_: ravel(state))

    def act(t: Array, reading: PyTree, truth: PyTree, *rest: Any) -> tuple[Action, Held]:
        *given, held = rest
        signal, y = ravel(given), ravel(reading)
        last = plant.nested_signal(held.course.signals[0])
        first = joint.correct(scales, plant, held.gaussian, y, 0 * scales.readings)[0]
        gaussian = select(t == 0, first, update(scales, plant, tuning, held.gaussian, held.action, last, y))
        z = scales.units.restore(gaussian.mean)
        context, state = unravel(z[:k], plant.zeros[1]), z[k:]
        course = select(t == 0, Course.begin(state, signal), held.course.advance(state, signal))
        if isinstance(policy, Controller):
            action, value = controller.steer(policy, plant, state, context, course), held.value
        else:
            goal = controller.target(aimed, state, context, course, units)
            sweeps = jnp.where(t == 0, _FIRST_SWEEPS, _SWEEPS)
            gain, value = _regulator(plant, context, goal, given, policy, held.value, sweeps)
            action = plant.problem.clip(goal.action - linalg.matvec(gain, state - goal.state))
        if plant.error is not None:
            course = course.replace(expected=plant.advance(context, state, action, *given))
        return action, Held(gaussian, action, course, value)

    signal = ravel(plant.blank_signal)
    prior = Moments(jnp.zeros(k + n), jnp.eye(k + n))
    return act, Held(prior, scales.actions.centre, Course.begin(jnp.zeros(n), signal), jnp.zeros((n, n)))


def _regulator(
    plant: Plant,
    context: PyTree,
    goal: setpoints.Target,
    signal: list,
    discount: Any,
    value: Array,
    sweeps: Array,
) -> tuple[Array, Array]:
    """The gain and the value matrix, after more sweeps of the Riccati recursion about the target."""
    n, point = len(goal.state), jnp.append(goal.state, goal.action)

    def step(point: Array) -> Array:
        return plant.advance(context, point[:n], point[n:], *signal)

    def cost(point: Array) -> Array:
        return plant.charge(plant.nested(point[:n]), point[n:], plant.nested(step(point)), *signal)

    def columns(function: Callable[[Array], Array]) -> Array:
        return lax.map(jax.linearize(function, point)[1], jnp.eye(len(point)))

    moves, weights = columns(step), columns(jax.grad(cost)) / 2

    def sweep(_: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        total = weights + discount * linalg.matmul(moves, linalg.matmul(carry[1], moves.T))
        root = linalg.solve_lower(linalg.cholesky(total[n:, n:]), jnp.eye(len(point) - n))
        gain = linalg.matmul(linalg.matmul(root, root.T), total[n:, :n])
        value = total[:n, :n] - linalg.matmul(total[:n, n:], gain)
        return gain, (value + value.T) / 2

    start = jnp.zeros((len(point) - n, n)), value
    solved = lax.fori_loop(0, sweeps, sweep, start)
    return select(all_finite(solved), solved, start)
