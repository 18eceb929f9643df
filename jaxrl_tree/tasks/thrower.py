"""A thrower sees a target's distance, picks a launch, and sees where the throw lands.

Wind and drag are hidden, and jump every 100 throws. Units are metres, seconds and radians.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxrl_tree.context import Family
from jaxrl_tree.core.pytree import Struct, select
from jaxrl_tree.tree import ClosedLoop

LOW, HIGH = (8.0, 0.6), (26.0, 0.9)  # of a launch: its speed and its angle
_GRAVITY, _NOISE, _DWELL = 9.81, 0.1, 100
_TOLERANCE = 1.5  # a miss by this much earns 0.61, and a hit 1

Air = dict[str, Float[Array, ""]]


class World(Struct):
    """The hidden `air`, the next `target`, and the last `launch` and where it `landed`."""

    air: Air
    target: Float[Array, ""]
    launch: Float[Array, " 2"]
    landed: Float[Array, ""]
    throws: Int[Array, ""]


def distance(air: Air, launch: Float[Array, " 2"]) -> Float[Array, ""]:
    """How far a throw goes, under a drag proportional to its speed through the air."""
    drag, wind = air["drag"], air["wind"]
    forward, upward = launch[0] * jnp.cos(launch[1]), launch[0] * jnp.sin(launch[1])
    time = 2 * upward / _GRAVITY
    for _ in range(3):  # Newton's method on the height, from the time of flight in a vacuum
        decay = jnp.exp(-drag * time)
        time -= ((upward + _GRAVITY / drag) * (1 - decay) - _GRAVITY * time) / (
            (upward * drag + _GRAVITY) * decay - _GRAVITY
        )
    return wind * time - (forward - wind) * jnp.expm1(-drag * time) / drag


def start(key: PRNGKeyArray) -> World:
    """A world before the first throw."""
    return _draw(jax.random.uniform(key, (3,)))


def reading(world: World) -> tuple[Array, Array]:
    """The last launch, and where it landed."""
    return world.launch, world.landed


def _draw(uniform: Float[Array, " 3"]) -> World:
    air = {"drag": 0.2 + 0.4 * uniform[0], "wind": 10 * uniform[1] - 5}
    return World(air, 8 + 10 * uniform[2], jnp.zeros(2), jnp.zeros(()), jnp.zeros((), jnp.int32))


def _advance(key: PRNGKeyArray, world: World, launch: Array) -> tuple[World, Array]:
    world_key, noise_key = jax.random.split(key)
    landed = distance(world.air, launch) + _NOISE * jax.random.normal(noise_key)
    new, throws = start(world_key), world.throws + 1
    following = World(select(throws % _DWELL == 0, new.air, world.air), new.target, launch, landed, throws)
    return following, jnp.exp(-(((landed - world.target) / _TOLERANCE) ** 2) / 2)


def _launch(key: PRNGKeyArray) -> Array:
    return jax.random.uniform(key, (2,), minval=jnp.array(LOW), maxval=jnp.array(HIGH))


def _air(key: PRNGKeyArray) -> Air:
    return start(key).air


def family() -> Family:
    """What a discerner needs to learn the air from launches and landings."""
    return Family(distance, _air, _launch, _NOISE, dwell=_DWELL)


BLIND = ClosedLoop(lambda key, world: world.target[None], _advance)
TOLD = ClosedLoop(
    lambda key, world: jnp.stack([world.target, world.air["drag"], world.air["wind"]]), _advance
)
