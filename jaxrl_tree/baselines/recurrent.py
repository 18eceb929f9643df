"""A recurrent policy that never names the context: a GRU over readings, signals and its own last action.

It is trained on the plant's own contexts, jumps and sensors, to imitate a teacher that sees the true state
and context, on the states that its own actions lead to (DAgger: Ross, Gordon and Bagnell, 2011).
"""

import functools
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from jax import lax
from jaxtyping import Array, PRNGKeyArray, PyTree

from jaxrl_tree.context.control import Controller, Plant, policy
from jaxrl_tree.core.calibration import Calibration
from jaxrl_tree.core.pytree import Struct, select, static
from jaxrl_tree.core.ravel import ravel
from jaxrl_tree.dhp.problem import Action

_BATCH, _UNROLL = 32, 32
_LIFE = 300  # the mean steps of an episode
_FAR = 10.0  # spreads of the starts at which one is given up
_TAUGHT = 0.2  # the share of training over which the teacher hands the plant over


class _Cell(nn.Module):
    width: int
    outputs: int

    @nn.compact
    def __call__(self, hidden: Array, x: Array) -> tuple[Array, Array]:
        hidden, _ = nn.GRUCell(self.width, param_dtype=x.dtype)(hidden, x)
        both = jnp.append(hidden, x)
        features = jnp.append(both, jnp.tanh(nn.Dense(self.width, param_dtype=x.dtype)(both)))
        return hidden, nn.Dense(self.outputs, kernel_init=nn.initializers.zeros, param_dtype=x.dtype)(
            features
        )


class Pupil(Struct):
    """The weights, and the units of what it sees, of how much that changes in a step, and of its actions."""

    width: int = static()
    weights: PyTree
    seen: Calibration
    change: Array
    actions: Calibration

    @property
    def memory(self) -> tuple[Array, Array, Action]:
        """The first `memory` for `control.rollout`: the hidden state, the last input and the last action."""
        return jnp.zeros(self.width), jnp.full_like(self.change, jnp.nan), self.actions.centre

    def feedback(self, plant: Plant) -> Callable[..., tuple[Action, Any]]:
        """For `control.rollout`."""

        def act(t: Array, reading: PyTree, truth: PyTree, *rest: Any) -> tuple[Action, Any]:
            action, memory = self.step(ravel((reading, rest[:-1])), rest[-1])
            return action, (*memory, plant.problem.clip(action))

        return act

    def step(self, seen: Array, memory: tuple[Array, Array, Action]) -> tuple[Action, tuple[Array, Array]]:
        """The action, and the memory without it."""
        hidden, before, last = memory
        change = jnp.clip(jnp.nan_to_num((seen - before) / self.change), -_FAR, _FAR)
        x = jnp.concatenate([self.seen.standardise(seen), change, self.actions.standardise(last)])
        hidden, output = _Cell(self.width, len(last)).apply(self.weights, hidden, x)
        return self.actions.restore(output), (hidden, seen)  # type: ignore[arg-type]


@functools.partial(jax.jit, static_argnames=("width", "num_steps"))
def train(
    key: PRNGKeyArray,
    plant: Plant,
    teacher: Controller,
    rate: float,
    *,
    width: int = 64,
    num_steps: int = 3000,
) -> Pupil:
    """Adam, with truncated backpropagation through the network's own past."""
    keys, actions = jax.random.split(key, 3), teacher.policy.units.action
    states = teacher.policy.units.state.part(0, len(plant.state_noise))

    def look(world: tuple) -> Array:
        return jnp.append(plant.sense(world[0]), ravel(world[2]))

    def draw(key: PRNGKeyArray) -> tuple:
        state, context, signal = plant.draw(key)
        return ravel(state), context, signal

    worlds = jax.vmap(draw)(jax.random.split(keys[0], _BATCH))
    moved = jax.vmap(lambda s, c, w: (plant.advance(c, s, actions.centre, w), c, w))(*worlds)
    seen = Calibration.of(jax.vmap(look)(worlds))
    change = (jax.vmap(look)(moved) - jax.vmap(look)(worlds)).std(0)
    inputs = jnp.zeros(2 * len(change) + plant.action_dim)
    weights = _Cell(width, plant.action_dim).init(keys[1], jnp.zeros(width), inputs)
    pupil = Pupil(width, weights, seen, jnp.where(change > 0, change, seen.spread), actions)
    optimiser = optax.chain(
        optax.clip_by_global_norm(1.0), optax.adam(optax.cosine_decay_schedule(rate, num_steps))
    )
    unguided = plant.replace(error=None)

    def advance(weights: PyTree, taught: Array, carry: tuple, key: PRNGKeyArray) -> tuple[tuple, Array]:
        (state, context, signal), memory = carry
        fresh_key, noise_key, dice_key = jax.random.split(key, 3)
        dice, fresh = jax.random.uniform(dice_key, (4,)), draw(fresh_key)
        sizes = jnp.concatenate([plant.state_noise, plant.sensor_noise, 0 * ravel(signal)])
        push, error = jnp.split(sizes * jax.random.normal(noise_key, sizes.shape), [len(state)])
        action, memory = pupil.replace(weights=weights).step(look(carry[0]) + error, memory)
        wanted = policy(teacher, unguided, plant.nested(state), context, signal)
        # Past a bound that the teacher is on too, the pupil is right.
        right = plant.problem.clip(action) == wanted
        loss = jnp.where(right, 0, optax.huber_loss((action - wanted) / actions.spread, delta=0.1)).sum()
        applied = lax.stop_gradient(jnp.where(dice[0] < taught, wanted, plant.problem.clip(action)))
        state = plant.advance(context, state, applied, signal) + push
        context, signal = (
            select(roll < 1 / plant.dwell, new, old)
            for roll, new, old in zip(dice[1:3], fresh[1:], (context, signal), strict=True)
        )
        goes_on = (dice[3] > 1 / _LIFE) & (jnp.abs(states.standardise(state)).max() < _FAR)
        return select(goes_on, ((state, context, signal), (*memory, applied)), (fresh, pupil.memory)), loss

    def improve(carry: tuple, i: Array) -> tuple[tuple, None]:
        weights, moments, episodes = carry

        def loss(weights: PyTree) -> tuple[Array, PyTree]:
            step = jax.vmap(functools.partial(advance, weights, 1 - i / (_TAUGHT * num_steps)))
            ends, losses = lax.scan(
                step, episodes, jax.random.split(jax.random.fold_in(keys[2], i), (_UNROLL, _BATCH))
            )
            return losses.mean(), ends

        gradient, episodes = jax.grad(loss, has_aux=True)(weights)
        updates, moments = optimiser.update(gradient, moments)
        return (optax.apply_updates(weights, updates), moments, episodes), None

    memories = jax.tree.map(lambda x: jnp.broadcast_to(x, (_BATCH, *x.shape)), pupil.memory)
    start = weights, optimiser.init(weights), (worlds, memories)
    return pupil.replace(weights=lax.scan(improve, start, jnp.arange(num_steps))[0][0])
