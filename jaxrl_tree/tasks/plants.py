"""Plants to control: a random linear one, a cart-pole, a two-rotor craft, a servo and a reactor."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray, PyTree

from jaxrl_tree import dhp
from jaxrl_tree.context.control import Plant

DT = 0.02  # seconds per step of the cart-pole and the craft
GRAVITY = 9.8
TEXTBOOK_POLE = {"length": 0.5, "mass": 0.1, "gain": 1.0}


def unstable_matrices(
    seed: int, states: int = 4, actions: int = 2, radius: float = 1.1
) -> tuple[np.ndarray, np.ndarray]:
    """Random A and B for `linear`, where A has the given spectral radius."""
    rng = np.random.default_rng(seed)
    a, b = rng.normal(size=(states, states)), rng.normal(size=(states, actions))
    return a * radius / np.abs(np.linalg.eigvals(a)).max(), b


def linear(a: Array | np.ndarray, b: Array | np.ndarray) -> dhp.Problem:
    """s' = A s + B u, at a cost of |s|^2 + |u|^2, from standard normal starts."""
    return dhp.Problem(
        dynamics=lambda key, s, u: a @ s + b @ u,
        cost=lambda s, u, following: s @ s + u @ u,
        reset=lambda key: jax.random.normal(key, (len(a),)),
        action_dim=b.shape[1],
    )


def cart_pole(noise: float = 1.0, friction: float = 0.0) -> Plant:
    """A pole on a cart of 1 kg. The state is (position, speed, angle, spin), and the action is within +-1.

    The context is the pole's half `length` (0.25 to 1 m), its `mass` (0.05 to 0.45 kg), and the actuator's
    `gain` (0.5 to 2, of either sign), which times 10 N is the greatest force.

    Args:
        noise: the sensors' noise, as a multiple of (0.002, 0.01, 0.002, 0.01).
        friction: a multiple of 0.2 N of dry and 0.5 N s/m of viscous friction on the cart, and of a damping
            of 0.2 per second on the pole.
    """

    def step(context: PyTree, state: Array, action: Array) -> Array:
        _, speed, angle, spin = state
        length, mass, sin, cos = context["length"], context["mass"], jnp.sin(angle), jnp.cos(angle)
        force = 10 * context["gain"] * action[0] - friction * (0.2 * jnp.tanh(speed / 0.05) + 0.5 * speed)
        push = (force + mass * length * spin**2 * sin) / (1 + mass)
        turn = (GRAVITY * sin - cos * push) / (length * (4 / 3 - mass * cos**2 / (1 + mass)))
        turn -= friction * 0.2 * spin
        return state + DT * jnp.stack([speed, push - mass * length * turn * cos / (1 + mass), spin, turn])

    def contexts(key: PRNGKeyArray) -> PyTree:
        length, mass, gain, sign = jax.random.uniform(key, (4,), minval=-1)
        return {
            "length": 0.5 * 2**length,
            "mass": 0.15 * 3**mass,
            "gain": jnp.where(sign < 0, -1, 1) * 2**gain,
        }

    return Plant(
        step,
        contexts,
        cost=lambda s, u, following: DT * (jnp.sum(jnp.array([1, 0.1, 10, 0.1]) * s**2) + jnp.sum(u**2)),
        reset=lambda key: jnp.array([0.5, 0.5, 0.1, 0.5]) * jax.random.uniform(key, (4,), minval=-1),
        action_dim=1,
        low=-1.0,
        high=1.0,
        noise=noise * jnp.array([0.002, 0.01, 0.002, 0.01]),
    )


def two_rotor(noise: float = 1.0) -> Plant:
    """A craft of 1 kg that hovers in a vertical plane on two rotors, 0.2 m to either side.

    The state is (x, height, tilt) and their rates. The action is the thrust asked of each rotor, 0 to 15 N.
    The context is the share of it that the `left` and the `right` rotor deliver: a third of the time both
    are whole, and otherwise one delivers 45 to 90%.

    Args:
        noise: the sensors' noise, as a multiple of 0.002 on the positions and 0.01 on the rates.
    """

    def step(context: PyTree, state: Array, action: Array) -> Array:
        left, right, tilt = context["left"] * action[0], context["right"] * action[1], state[2]
        lift = left + right
        pull = jnp.stack([-lift * jnp.sin(tilt), lift * jnp.cos(tilt) - GRAVITY, 0.2 * (right - left) / 0.04])
        return state + DT * jnp.concatenate([state[3:], pull])

    def contexts(key: PRNGKeyArray) -> PyTree:
        which, damage = jax.random.uniform(key, (2,))
        share = 0.45 + 0.45 * damage
        return {"left": jnp.where(which < 1 / 3, share, 1), "right": jnp.where(which > 2 / 3, share, 1)}

    def cost(state: Array, action: Array, following: Array) -> Array:
        # Effort is charged on the acceleration, so that hovering on a weak rotor is free.
        effort = jnp.array([0, 0.02, 0.002]) * ((following - state)[3:] / DT) ** 2
        return DT * (jnp.sum(jnp.array([1, 1, 1, 0.1, 0.1, 0.1]) * state**2) + effort.sum())

    return Plant(
        step,
        contexts,
        cost,
        reset=lambda key: jnp.array([1, 1, 0.3, 0.5, 0.5, 1]) * jax.random.uniform(key, (6,), minval=-1),
        action_dim=2,
        low=0.0,
        high=15.0,
        noise=noise * jnp.repeat(jnp.array([0.002, 0.01]), 3),
    )


def servo() -> Plant:
    """A DC motor that follows an angle, in steps of 5 ms. Only the angle is measured, to 1 mrad.

    The state is (angle, speed, current) in SI units, the action is within +-24 V, and the signal is the
    setpoint. The context is the winding's `resistance` (1 to 3 ohm) and the `load` (within +-0.1 N m).
    """
    dt, inertia, damping, torque, inductance = 0.005, 1e-3, 1e-3, 0.05, 0.02

    def step(context: PyTree, state: Array, action: Array, setpoint: Array) -> Array:
        def rates(state: Array) -> Array:
            _, speed, current = state
            turn = (torque * current - damping * speed - context["load"]) / inertia
            surge = (action[0] - context["resistance"] * current - torque * speed) / inductance
            return jnp.stack([speed, turn, surge])

        return _runge_kutta(rates, state, dt)

    def contexts(key: PRNGKeyArray) -> PyTree:
        resistance, load = jax.random.uniform(key, (2,), minval=-1)
        return {"resistance": 2 + resistance, "load": 0.1 * load}

    return Plant(
        step,
        contexts,
        cost=lambda s, u, after, setpoint: (after[0] - setpoint) ** 2 + 1e-4 * after[1] ** 2 + 1e-5 * u @ u,
        reset=lambda key: jnp.array([1, 10, 3]) * jax.random.uniform(key, (3,), minval=-1),
        action_dim=1,
        low=-24.0,
        high=24.0,
        noise=1e-3,
        dwell=300.0,
        measure=lambda state: state[:1],
        signals=lambda key: jax.random.uniform(key, minval=-1),
        error=lambda state, setpoint: state[0] - setpoint,
    )


def reactor() -> Plant:
    """A cooled, stirred reactor in steps of 3 s. Only its temperature is measured, to 0.1 K.

    The constants are those of Seborg, Edgar and Mellichamp's exothermic reactor, which is unstable near
    350 K. The state is (concentration in mol/L, temperature), the action is the coolant's temperature, and
    the signal is the setpoint. The context is the share of `cooling` that fouling leaves (0.7 to 1), and the
    concentration of the `feed` (0.85 to 1.15 mol/L).
    """
    dt, parts = 0.05, 4  # minutes
    heat, transfer = 5e4 / 239, 5e4 / 23_900  # K per mol/L that reacts, and per minute

    def step(context: PyTree, state: Array, action: Array, setpoint: Array) -> Array:
        concentration, temperature = state
        for _ in range(parts):  # the reaction is stiff when hot, so it is solved exactly within each part
            rate = jnp.exp(jnp.log(7.2e10) - 8750 / temperature)
            reacted = -concentration * jnp.expm1(-rate * dt / parts)
            flow = 350 - temperature + context["cooling"] * transfer * (action[0] - temperature)
            concentration += dt / parts * (context["feed"] - concentration) - reacted
            temperature += dt / parts * flow + heat * reacted
        return jnp.stack([concentration, temperature])

    def contexts(key: PRNGKeyArray) -> PyTree:
        cooling, feed = jax.random.uniform(key, (2,), minval=-1)
        return {"cooling": 0.85 + 0.15 * cooling, "feed": 1 + 0.15 * feed}

    return Plant(
        step,
        contexts,
        cost=lambda s, u, after, setpoint: (after[1] - setpoint) ** 2 + 1e-3 * (u[0] - 290) ** 2,
        reset=lambda key: (
            jnp.array([0.5, 350]) + jnp.array([0.1, 5]) * jax.random.uniform(key, (2,), minval=-1)
        ),
        action_dim=1,
        low=230.0,
        high=350.0,
        noise=0.1,
        dwell=300.0,
        measure=lambda state: state[1:],
        process_noise=jnp.array([2e-4, 0.02]),
        signals=lambda key: 350 + 5 * jax.random.uniform(key, minval=-1),
        error=lambda state, setpoint: state[1] - setpoint,
    )


def _runge_kutta(rates: Callable[[Array], Array], state: Array, dt: float) -> Array:
    first = rates(state)
    second = rates(state + dt / 2 * first)
    third = rates(state + dt / 2 * second)
    return state + dt / 6 * (first + 2 * second + 2 * third + rates(state + dt * third))
