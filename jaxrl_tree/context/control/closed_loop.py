"""Running a controller: step by step on a rig, or as one program on a simulated plant."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from jaxrl_tree.context import discerner
from jaxrl_tree.context.control import observer
from jaxrl_tree.context.control.controller import Controller, policy
from jaxrl_tree.context.control.plant import Plant
from jaxrl_tree.core import checks, loop, sharding, values
from jaxrl_tree.core.pytree import Struct
from jaxrl_tree.core.ravel import ravel
from jaxrl_tree.core.xla import fusion
from jaxrl_tree.dhp.problem import Action, conform
from jaxrl_tree.filtering.two_stage import Filtered

_START, _CONTEXT, _SENSOR = range(3)  # tags of the random streams


class Estimate(Struct):
    """What a running controller knows.

    Attributes:
        belief: about the context; `belief.params` is the guess.
        filtered: the plant's state, with the sensors' noise reduced.
        info: what became of the latest reading.
    """

    belief: discerner.Belief
    filtered: Filtered
    info: discerner.Info


class Trajectory(Struct):
    """An episode in closed loop. Every leaf has the steps along its first axis.

    Attributes:
        state: the true state before the action.
        action: what the controller did.
        cost: what that cost.
        context: the true context.
        guess: the context that the controller acted on.
        changed: its probability that the context had just jumped.
    """

    state: PyTree
    action: Float[Array, "time action_dim"]
    cost: Float[Array, " time"]
    context: PyTree
    guess: PyTree
    changed: Float[Array, " time"] | None


@sharding.local
def start(controller: Controller, plant: Plant, reading: PyTree) -> Estimate:
    """The estimate from a first reading of the state. What is missing from it is taken as the mean start."""
    belief, flat = discerner.prior(controller.discerner), plant.flat("reading", reading)
    missing = ~jnp.isfinite(flat)
    info = discerner.Info(missing.all(), missing.sum(dtype=jnp.int32), jnp.asarray(False))
    flat = jnp.where(jnp.isfinite(flat), flat, controller.policy.units.state.centre[: len(flat)])
    return Estimate(belief, Filtered.of(flat, ravel(belief.params)), info)


@jax.jit
def act(controller: Controller, plant: Plant, estimate: Estimate) -> Action:
    """The action for the estimated state in the guessed context."""
    return policy(controller, plant, plant.nested(estimate.filtered.state), estimate.belief.params)


@sharding.local
def observe(
    controller: Controller, plant: Plant, estimate: Estimate, action: Action, reading: PyTree
) -> Estimate:
    """Take in the action that was applied and the reading that followed. NaN marks a missing value."""
    discerner.refuse_foreign(controller.discerner, estimate.belief)
    action = conform("action", action, jax.ShapeDtypeStruct((plant.action_dim,), values.precision()))
    return _observe(controller, plant, estimate, action, conform("reading", reading, plant.zeros[0]))


@jax.jit
def _observe(
    controller: Controller, plant: Plant, estimate: Estimate, action: Action, reading: PyTree
) -> Estimate:
    x, y = (estimate.filtered, action), ravel(reading)
    belief, info = discerner.observe(controller.discerner, estimate.belief, x, y)
    changed = jnp.zeros(()) if belief.changed is None else belief.changed
    return Estimate(belief, observer.observe(plant, controller.slack, belief.params, x, y, changed), info)


@sharding.local
def simulate(
    controller: Controller,
    key: PRNGKeyArray,
    plant: Plant,
    num_steps: int,
    *,
    world: Plant | None = None,
    contexts: PyTree = None,
    pushes: PyTree = None,
) -> Trajectory:
    """One episode in closed loop. The controller is told nothing of the context, or of when it jumps.

    Args:
        controller: from `train`.
        key: for the start, the contexts and the sensors' noise.
        plant: the controller's model.
        num_steps: the length of the episode.
        world: the plant that is really run, if it differs from the model.
        contexts: the context of each step, stacked. By default a new one is drawn every `dwell` steps.
        pushes: what is added to the state after each step, stacked.
    """
    world = world or plant
    return _simulate(controller, plant, world, _script(key, world, num_steps, contexts, pushes))


@sharding.local
def rollout(
    feedback: Callable[[Array, PyTree, PyTree], Action],
    key: PRNGKeyArray,
    plant: Plant,
    num_steps: int,
    *,
    contexts: PyTree = None,
    pushes: PyTree = None,
) -> Trajectory:
    """The episode of `simulate` under `feedback(step, reading, true context) -> action`, for comparison."""

    def decide(held: PyTree, context: PyTree) -> tuple[Action, None, None]:
        return feedback(held[0], held[1], context), None, None

    def take(held: PyTree, action: Action, reading: PyTree) -> PyTree:
        return held[0] + 1, reading

    script = _script(key, plant, num_steps, contexts, pushes)
    return _play(plant, script, lambda reading: (jnp.int32(0), reading), decide, take)


class _Script(Struct):
    """All of an episode that no controller can change."""

    start: PyTree
    contexts: PyTree
    errors: Float[Array, "readings n"]
    pushes: Float[Array, "time n"]


def _script(key: PRNGKeyArray, world: Plant, num_steps: int, contexts: PyTree, pushes: PyTree) -> _Script:
    num_steps = checks.integer("num_steps", num_steps, 1, loop.MAX_STEPS)

    def stacked(name: str, given: PyTree, one: PyTree) -> PyTree:
        like = jax.tree.map(lambda x: jax.ShapeDtypeStruct((num_steps, *x.shape), x.dtype), one)
        return None if given is None else conform(name, given, like)

    state, context = world.zeros
    return _draw(
        key, world, num_steps, stacked("contexts", contexts, context), stacked("pushes", pushes, state)
    )


@functools.partial(jax.jit, static_argnums=2)
def _draw(key: PRNGKeyArray, world: Plant, num_steps: int, contexts: PyTree, pushes: PyTree) -> _Script:
    noise = world.sensor_noise
    if contexts is None:
        periods = (jnp.arange(num_steps).astype(float) / world.dwell).astype(int)
        contexts = jax.vmap(lambda i: world.problem.start(loop.stream(key, _CONTEXT, i))[1])(periods)
    errors = noise[None] * jax.random.normal(loop.stream(key, _SENSOR, 0), (num_steps + 1, len(noise)))
    pushes = jnp.zeros_like(errors[1:]) if pushes is None else jax.vmap(ravel)(pushes)
    return _Script(world.problem.start(loop.stream(key, _START, 0))[0], contexts, errors, pushes)


@jax.jit
def _simulate(controller: Controller, plant: Plant, world: Plant, script: _Script) -> Trajectory:
    def decide(estimate: Estimate, context: PyTree) -> tuple[Action, PyTree, Array | None]:
        return act(controller, plant, estimate), estimate.belief.params, estimate.belief.changed

    first, take = (functools.partial(function, controller, plant) for function in (start, observe))
    return _play(world, script, first, decide, take)


def _play(world: Plant, script: _Script, first: Callable, decide: Callable, take: Callable) -> Trajectory:
    """Run a controller that holds `first(reading)`, acts by `decide`, and learns what followed by `take`."""

    def step(carry: tuple[PyTree, PyTree], given: tuple[PyTree, Array, Array]) -> tuple[PyTree, Trajectory]:
        (state, held), (context, error, push) = carry, given
        action, guess, changed = decide(held, context)
        action = world.problem.clip(action)
        following = world.advance(context, ravel(state), action)
        cost = conform("cost", world.cost(state, action, world.nested(following)), jnp.zeros(()))
        held = take(held, action, world.nested(following + push + error))
        return (world.nested(following + push), held), Trajectory(
            state, action, cost, context, guess, changed
        )

    carry = script.start, first(world.nested(ravel(script.start) + script.errors[0]))
    given = script.contexts, script.errors[1:], script.pushes
    return fusion.one_kernel(lambda carry, given: lax.scan(step, carry, given)[1], carry, given)
