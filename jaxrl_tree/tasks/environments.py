"""Environments for `episodes`, where neither Gymnasium nor gymnax has one with continuous actions."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray, PyTree

from jaxrl_tree.episodes import Environment
from jaxrl_tree.tasks import plants

_TRACK, _FALLEN = 2.4, 0.20944  # CartPole-v1's limits, in m and rad

Step = tuple[Array, Array, Array, Array]


def balance() -> Environment:
    """CartPole-v1, with any force up to 10 N: a reward of 1 for each step until the pole falls."""

    def reset(key: PRNGKeyArray) -> tuple[Array, Array]:
        return 2 * (_around(key, 0.05, 4),)

    def step(key: PRNGKeyArray, world: Array, action: Array) -> Step:
        world = plants.cart_pole().step(plants.TEXTBOOK_POLE, world, action)
        return world, world, jnp.ones(()), (jnp.abs(world[0]) > _TRACK) | (jnp.abs(world[2]) > _FALLEN)

    return Environment(reset, step, [-1.0], [1.0], 500)


def swing_up() -> Environment:
    """The same pole from hanging. The reward is its height, from 0 to 1, until the cart leaves the track."""

    def seen(world: Array) -> tuple[Array, Array]:
        return world, jnp.stack([world[0], world[1], jnp.cos(world[2]), jnp.sin(world[2]), world[3]])

    def step(key: PRNGKeyArray, world: Array, action: Array) -> Step:
        world = plants.cart_pole().step(plants.TEXTBOOK_POLE, world, action)
        return *seen(world), (1 + jnp.cos(world[2])) / 2, jnp.abs(world[0]) > _TRACK

    return Environment(
        lambda key: seen(_around(key, 0.05, 4) + jnp.array([0, 0, np.pi, 0])), step, [-1.0], [1.0], 500
    )


def pendulum_step(
    world: Array, torque: Array, mass: Array | float = 1.0, length: Array | float = 1.0
) -> Array:
    """Pendulum-v1's physics on (angle from upright, spin)."""
    spin = jnp.clip(
        world[1] + 0.05 * (15 / length * jnp.sin(world[0]) + 3 * torque / (mass * length**2)), -8, 8
    )
    return jnp.stack([(world[0] + 0.05 * spin + np.pi) % (2 * np.pi) - np.pi, spin])


def pendulum_view(world: Array) -> Array:
    """Pendulum-v1's observation."""
    return jnp.stack([jnp.cos(world[0]), jnp.sin(world[0]), world[1]])


def sparse_pendulum() -> Environment:
    """Pendulum-v1 from hanging. It pays 1 within 0.3 rad of upright, less a little for effort, with noise."""

    def reset(key: PRNGKeyArray) -> tuple[Array, Array]:
        world = _around(key, 0.05, 2) + jnp.array([np.pi, 0])
        return world, pendulum_view(world)

    def step(key: PRNGKeyArray, world: Array, action: Array) -> Step:
        world = pendulum_step(world, action[0])
        reward = (jnp.abs(world[0]) < 0.3) - 0.005 * jnp.abs(action[0]) + 0.01 * jax.random.normal(key)
        return world, pendulum_view(world), reward, jnp.asarray(False)

    return Environment(reset, step, [-2.0], [2.0], 200)


def changing_pendulum(change: int | None = None) -> Environment:
    """Pendulum-v1 whose mass and length (each 0.7 to 1.2) and motor direction are drawn for each episode.

    They are `world["context"]`, and are never observed. At step `change`, if given, they are drawn again.
    """

    def draw(key: PRNGKeyArray) -> Array:
        draws = _around(key, 1, 3)
        return jnp.append(0.95 + 0.25 * draws[:2], jnp.where(draws[2] < 0, -1, 1))

    def reset(key: PRNGKeyArray) -> tuple[PyTree, Array]:
        keys = jax.random.split(key)
        state = _around(keys[0], 1, 2) * jnp.array([np.pi, 1])
        return {"state": state, "context": draw(keys[1]), "time": jnp.int32(0)}, pendulum_view(state)

    def step(key: PRNGKeyArray, world: PyTree, action: Array) -> tuple[PyTree, Array, Array, bool]:
        (angle, spin), (mass, length, direction), time = world["state"], world["context"], world["time"] + 1
        state = pendulum_step(world["state"], direction * action[0], mass, length)
        context = jnp.where(time == (change or 0), draw(key), world["context"])
        cost = angle**2 + 0.1 * spin**2 + 0.001 * action[0] ** 2
        return {"state": state, "context": context, "time": time}, pendulum_view(state), -cost, False

    return Environment(reset, step, [-2.0], [2.0], 200)


def mildly_unstable(seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Random A and B for `regulation`, with 4 states, 2 actions and a spectral radius of 1.02."""
    rng = np.random.default_rng(seed)
    a = np.eye(4) + 0.15 * rng.normal(size=(4, 4))
    return a * 1.02 / np.abs(np.linalg.eigvals(a)).max(), 0.2 * rng.normal(size=(4, 2))


def regulation(a: Array | np.ndarray, b: Array | np.ndarray) -> Environment:
    """x' = A x + B u + noise, at a cost of |x|^2 + |u|^2, with actions within +-3, for 100 steps."""

    def reset(key: PRNGKeyArray) -> tuple[Array, Array]:
        return 2 * (_around(key, 3**0.5, len(a)),)

    def step(key: PRNGKeyArray, x: Array, u: Array) -> Step:
        following = a @ x + b @ u + _around(key, 0.05 * 3**0.5, len(a))
        return following, following, -(x**2).sum() - (u**2).sum(), jnp.asarray(False)

    return Environment(reset, step, [-3.0] * b.shape[1], [3.0] * b.shape[1], 100)


def _around(key: PRNGKeyArray, half_width: float, size: int) -> Array:
    return jax.random.uniform(key, (size,), minval=-half_width, maxval=half_width)
