"""The paper's closed loop: a trained discerner guesses the context, and an observer filters the state.

Predicting from the raw last reading biases the discerner: the action depends on that reading's noise, and so
does the prediction's error. A filtered state has no such fault, but it was filtered with some guess of the
context. `filtering.two_stage` therefore keeps it as a function of the context.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array, PRNGKeyArray, PyTree

from jaxrl_tree.context import discerner
from jaxrl_tree.context.control.controller import Controller
from jaxrl_tree.context.control.plant import Plant, Vector
from jaxrl_tree.context.discerner import Belief, Discerner, Info
from jaxrl_tree.context.family import Family
from jaxrl_tree.context.model import Program
from jaxrl_tree.core.calibration import Calibration
from jaxrl_tree.core.ravel import ravel, unravel
from jaxrl_tree.dhp.problem import Action
from jaxrl_tree.filtering import two_stage
from jaxrl_tree.filtering.two_stage import Filtered

_LEAST_GAIN = 0.2  # the share of an innovation that is always believed
_DISTURBANCE = 4.0  # an innovation of more standard deviations than this is believed more
_PROBES = 64


def refuse_hidden(plant: Plant) -> None:
    """Raise if the plant needs the `Estimator`."""
    for name in "measure", "signals":
        if getattr(plant, name) is not None:
            raise ValueError(
                f"a trained discerner cannot be used with {name}=: leave discerner= out of the config"
            )


def start(controller: Controller, plant: Plant, reading: Vector) -> tuple[Belief, Filtered, Info]:
    """From a first reading. What is missing from it is taken as the mean start."""
    belief, missing = discerner.prior(_discerner(controller, plant)), ~jnp.isfinite(reading)
    state = jnp.where(missing, controller.policy.units.state.centre[: len(reading)], reading)
    info = Info(missing.all(), missing.sum(dtype=jnp.int32), jnp.asarray(False))
    return belief, Filtered.of(state, ravel(belief.params)), info


def advance(
    controller: Controller, plant: Plant, belief: Belief, filtered: Filtered, action: Action, reading: Vector
) -> tuple[Belief, Filtered, Info]:
    """Guess the context, and then filter the state under that guess."""
    belief, info = discerner.observe(_discerner(controller, plant), belief, (filtered, action), reading)
    changed = jnp.zeros(()) if belief.changed is None else belief.changed
    return belief, observe(plant, controller.slack, belief.params, (filtered, action), reading, changed), info


def _discerner(controller: Controller, plant: Plant) -> Discerner:
    """A discerner that was loaded with no model takes the plant's."""
    trained = controller.discerner
    assert isinstance(trained, Discerner)
    if trained.model.program is not None:
        return trained
    mine = family(plant, controller.policy.units.action, controller.slack)
    key = jax.random.key(0)
    program, fixed = Program.of(mine, *jax.eval_shape(lambda: (mine.context(key), mine.inputs(key))))  # type: ignore[misc]
    return trained.replace(model=trained.model.replace(program=program, fixed=fixed))


def forecast(plant: Plant, context: PyTree, x: tuple[Filtered, Action]) -> Vector:
    """The next reading: the model whose parameters the discerner guesses."""
    filtered, action = x
    return plant.advance(context, filtered.at(ravel(context)), action)


def observe(
    plant: Plant, slack: Vector, context: PyTree, x: tuple[Filtered, Action], reading: Vector, changed: Array
) -> Filtered:
    """Take in a reading, given the newest guess. Where it is missing, the prediction stands."""
    (filtered, action), noise = x, plant.sensor_noise
    prior = two_stage.predict(
        filtered, lambda c, s: plant.advance(unravel(c, context), s, action), ravel(context)
    )
    # An action or a guess that is not finite predicts nothing, so the last state stands until it is read.
    lost = ~jnp.isfinite(prior.state)
    prior = prior.replace(state=jnp.where(lost, filtered.state, prior.state))
    disturbed = 1 - (_DISTURBANCE * noise / (reading - prior.state)) ** 2
    gain = jnp.fmax(two_stage.steady_gain(slack, noise), disturbed)  # NaN, from 0 / 0, loses every fmax
    return two_stage.update(
        prior, reading, jnp.fmax(gain, jnp.fmax(jnp.where(lost, 1, _LEAST_GAIN), changed))
    )


def family(plant: Plant, actions: Calibration, noise: Vector) -> Family:
    """Next-state prediction from the plant's starts, under random actions of the given size."""
    return Family(
        Partial(forecast, plant), plant.contexts, Partial(_inputs, plant, actions), noise, dwell=plant.dwell
    )


def _inputs(plant: Plant, actions: Calibration, key: PRNGKeyArray) -> tuple[Filtered, Action]:
    keys = jax.random.split(key)
    state, context, _ = plant.draw(keys[0])
    action = actions.centre + actions.spread * jax.random.normal(keys[1], actions.centre.shape)
    return Filtered.of(ravel(state), ravel(context)), plant.problem.clip(action)


@jax.jit
def errors(plant: Plant, key: PRNGKeyArray, actions: Calibration, mismatch: Array) -> tuple[Vector, Vector]:
    """The standard deviation of a prediction's error in the true context, and the slack within it.

    The slack is the error allowed to one step of the model: `mismatch` times the context's effect.
    """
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
    slack = jnp.hypot(mismatch * jnp.sqrt(of_context), plant.state_noise)
    return jnp.sqrt(noise**2 + carried + slack**2), slack
