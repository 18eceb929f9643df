import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.integrate import solve_ivp

from jaxrl_tree import context
from jaxrl_tree.baselines import filters
from jaxrl_tree.tasks import families, thrower
from tests import seeds

KEY = seeds.key(0)


@pytest.mark.parametrize(
    ("drag", "wind", "speed", "angle"), [(0.2, 5, 8, 0.4), (0.6, -5, 26, 1.1), (0.4, 0, 15, 0.7)]
)
def test_the_distance_is_that_of_the_integrated_flight(drag, wind, speed, angle):
    def ground(t, s):
        return s[1] + (t == 0)

    ground.terminal = True
    start = [0, 0, speed * np.cos(angle), speed * np.sin(angle)]
    flight = solve_ivp(
        lambda t, s: [*s[2:], drag * (wind - s[2]), -9.81 - drag * s[3]],
        (0, 20),
        start,
        events=ground,
        rtol=1e-8,
    )
    distance = thrower.distance({"drag": drag, "wind": wind}, jnp.array([speed, angle]))
    assert distance == pytest.approx(flight.y_events[0][0, 0], abs=1e-3)


def test_an_informed_task_shows_nearly_what_a_told_one_does():
    ekf = filters.ekf(KEY, thrower.family(), threshold=15, relative=0.01, process=1e-4)
    task, world = context.inform(thrower.BLIND, thrower.start(KEY), ekf, thrower.reading)

    def throw(world, key):
        world, _ = task.advance(key, world, thrower.family().inputs(jax.random.fold_in(key, 1)))
        return world, (task.observe(key, world), thrower.TOLD.observe(key, world[0]))

    informed, told = jax.lax.scan(throw, world, jax.random.split(KEY, 500))[1]
    assert len(np.unique(told[:, 2])) == 6
    np.testing.assert_array_equal(informed[:, 0], told[:, 0])
    assert (
        np.median(np.abs(informed - told), 0)[1:] < 0.3 * np.array([0.4, 10]) / 12**0.5
    ).all()  # of the prior sd


@pytest.mark.parametrize(
    ("name", "size"), [("paper", 4), ("quadratic", 6), ("rbf", 8), ("fuzzy", 8), ("all weights", 40)]
)
def test_every_parameter_of_a_family_has_an_effect(name, size):
    @jax.jit
    def jacobian(key):
        family = families.FAMILIES[name](key)
        return jax.jacrev(family.model)(family.context(key), family.inputs(jax.random.fold_in(key, 1)))

    effects = np.abs(np.atleast_2d(jacobian(KEY))).sum(0)
    assert effects.shape == (size,) and (effects > 0).all()
