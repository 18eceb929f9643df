import jax.numpy as jnp
import numpy as np
import pytest

from jaxrl_tree import tasks
from jaxrl_tree.baselines import lqr


def test_the_integrator_gives_the_golden_ratio():
    gain, value = lqr.riccati(np.eye(1), np.eye(1), np.eye(2), 1.0)
    assert (gain.item(), value.item()) == pytest.approx((0.618034, 1.618034))


def test_a_weak_rotor_is_trimmed_to_carry_half_the_weight():
    regulator = lqr.regulators(tasks.two_rotor(), {"left": jnp.array([0.5]), "right": jnp.array([1.0])}, 0.99)
    np.testing.assert_allclose(regulator.trim, [[9.8, 4.9]], rtol=1e-4)
