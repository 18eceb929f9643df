import dataclasses

import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest
from jax.lax import stop_gradient

from jaxrl_tree import dhp
from tests import seeds

KEY = seeds.key(0)
GOOD = dhp.Problem(
    lambda key, s, u: s + u, lambda s, u, following: s**2 + u**2, lambda key: 1.0, action_dim=1
)


@pytest.mark.parametrize("train", [dhp.train, jax.jit(dhp.train)])
def test_train_refuses_a_plant_whose_jacobian_is_zero(train):
    problem = dataclasses.replace(GOOD, dynamics=lambda key, s, u: stop_gradient(s + u))
    with pytest.raises(ValueError, match=r"Jacobian d\(dynamics\) is all zero"):
        train(dhp.Config.create(), KEY, problem)


def test_train_refuses_a_plant_that_rounds_its_action():
    problem = dataclasses.replace(GOOD, dynamics=lambda key, s, u: s + jnp.round(1000 * u) / 1000)
    with pytest.raises(ValueError, match=r"d\(dynamics\)/d\(action\) is all zero"):
        dhp.train(dhp.Config.create(hidden=()), KEY, problem)


def test_the_check_names_the_jacobian_that_is_wrong_and_no_other():
    problem = dataclasses.replace(GOOD, dynamics=lambda key, s, u: jnp.sin(s) + u + stop_gradient(u))
    with pytest.raises(ValueError, match=r"differences: d\(dynamics\)/d\(action\) by 50%\. "):
        dhp.check_jacobians(problem, KEY)
    assert dhp.check_jacobians(problem, KEY, tolerance=0.6)["d(dynamics)/d(state)"] < 0.01


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"action_dim": 0}, "action_dim"),
        ({"cost": 3}, "cost must be a function"),
        ({"low": [1.0], "high": [0.0]}, "low must be below high"),
        ({"low": 0.0, "high": jnp.inf}, "high must be finite"),
        ({"low": [0.0, 0.0], "high": [1.0, 1.0]}, r"low has shape \(2,\), expected \(1,\)"),
        ({"low": 0.0}, "given together"),
        ({"reset": lambda key: 1}, "no floating-point"),
        ({"reset": lambda key: jnp.ones(4)}, r"cost has shape \(4,\), expected \(\)"),
        ({"dynamics": lambda key, s, u: jnp.ones(3)}, r"dynamics has shape \(3,\), expected \(\)"),
        ({"dynamics": lambda key, s, u: {"x": s}}, "dynamics has structure"),
    ],
)
def test_a_mistake_in_the_problem_is_named(changes, message):
    with pytest.raises(ValueError, match=message):
        dhp.init(dhp.Config.create(), KEY, dataclasses.replace(GOOD, **changes))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"discount": 1.1}, "discount"),
        ({"lookahead": 0}, "lookahead"),
        ({"actor_rate": float("nan")}, "actor_rate"),
        ({"actor": nn.Dense}, "instance of flax"),
        ({"actor": nn.Dense(3)}, r"actor's output has shape \(3,\), expected \(1,\)"),
    ],
)
def test_a_mistake_in_the_settings_is_named(settings, message):
    with pytest.raises(ValueError, match=message):
        dhp.init(dhp.Config.create(**settings), KEY, GOOD)
