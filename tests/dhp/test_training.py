"""Whole runs against known optima. The plants' numbers are traced, so one compilation serves many."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.linalg

import jaxrl_tree
from jaxrl_tree import dhp
from jaxrl_tree.core.loop import Record
from jaxrl_tree.tasks import plants
from tests import seeds

KEY = seeds.key(0)
PLAIN = {"discount": 0.95, "cut": 40.0, "rate": 1e-2, "spread": 1.0}
UNITS = {"s_unit": 1.0, "s_zero": 0.0, "u_unit": 1.0, "u_zero": 0.0, "c_unit": 1.0, "c_zero": 0.0}


@jax.jit
def _solve(a, b, r, discount, cut, rate, spread, s_unit, s_zero, u_unit, u_zero, c_unit, c_zero):
    def plain(s, u):
        return (s - s_zero) / s_unit, (u - u_zero) / u_unit

    def dynamics(key, s, u):
        s, u = plain(s, u)
        return s_zero + s_unit * (a @ s + b @ u)

    def cost(s, u, following):
        s, u = plain(s, u)
        return c_zero + c_unit * (s @ s + r * u @ u)

    def reset(key):
        return s_zero + s_unit * (1 - spread + spread * jax.random.normal(key, (4,)))

    problem = dhp.Problem(dynamics, cost, reset, action_dim=2)
    config = dhp.Config.create(discount, hidden=(), episode_length=cut, lookahead=3, actor_rate=rate)
    state, history = dhp.train(config, KEY, problem)
    points = s_zero + s_unit * jnp.concatenate([jnp.eye(4), jnp.ones((1, 4))])
    actions = jax.vmap(lambda s: dhp.policy(config, state, problem, s))(points)
    costates = jax.vmap(lambda s: dhp.costate(config, state, problem, s))(points)
    return (actions.T - u_zero) / u_unit, costates.T * s_unit / c_unit, state, history


def solve(a, b, r=1.0, **changes):
    """The policy and the costate in plain units, at the four unit states and at their sum."""
    return _solve(jnp.asarray(a), jnp.asarray(b), r, **PLAIN | UNITS | changes)


def optimum(a, b):
    p = scipy.linalg.solve_discrete_are(0.95**0.5 * a, 0.95**0.5 * b, np.eye(4), np.eye(2))
    return -np.linalg.solve(np.eye(2) + 0.95 * b.T @ p @ b, 0.95 * b.T @ p @ a), 2 * p


def error(got, expected):
    return np.linalg.norm(got[:, :4] - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize(("seed", "radius"), [(0, 1.1), (1, 1.1), (2, 1.1), (3, 1.5)])
def test_linear_networks_reach_the_riccati_solution(seed, radius):
    a, b = plants.unstable_matrices(seed, radius=radius)
    assert max(map(error, solve(a, b), optimum(a, b))) < 1e-3


@pytest.mark.parametrize(
    "units",
    [
        {"s_unit": 1e3, "s_zero": 4e4, "u_unit": 1e-4, "u_zero": 2e-3, "c_unit": 1e6, "c_zero": -1e7},
        {"s_unit": 1e-4, "s_zero": -1e-3, "u_unit": 500.0, "u_zero": 2e4, "c_unit": 1e-8},
    ],
)
def test_units_and_offsets_change_nothing(units):
    a, b = plants.unstable_matrices(0)
    assert max(map(error, solve(a, b, **units), optimum(a, b))) < 1e-3


def test_the_defaults_solve_the_scalar_integrator():
    problem = dhp.Problem(lambda key, x, u: x + u, lambda x, u, _: x**2 + u**2, jax.random.normal, 1)
    config = dhp.Config.create(1.0, hidden=())
    state, _ = dhp.train(config, KEY, problem)
    assert dhp.policy(config, state, problem, 1.0)[0] == pytest.approx(-0.618034, abs=1e-3)
    assert dhp.costate(config, state, problem, 1.0) == pytest.approx(3.236068, abs=1e-3)


@pytest.mark.parametrize("seed", range(16))
def test_one_fixed_start_is_enough(seed):
    a, b = plants.unstable_matrices(seed)
    expected = optimum(a, b)[0].sum(1)
    np.testing.assert_allclose(
        solve(a, b, spread=0.0)[0][:, 4], expected, atol=0.03 * np.linalg.norm(expected)
    )


def test_exploring_starts_stay_where_the_plant_can_be():
    """The plant turns a point on a circle of constant radius, and ends past a quarter turn."""
    problem = dhp.Problem(
        lambda key, s, u: jnp.array([[jnp.cos(u[0]), -jnp.sin(u[0])], [jnp.sin(u[0]), jnp.cos(u[0])]]) @ s,
        lambda s, u, following: -following[1],
        lambda key: jnp.array([2.0, 0.0]),
        1,
        done=lambda s: s[0] < 0,
        low=-0.5,
        high=0.5,
    )
    config = dhp.Config.create(lookahead=1, hidden=())
    starts = np.asarray(dhp.update(config, dhp.init(config, KEY, problem), KEY, problem)[0].episodes[1::2])
    np.testing.assert_allclose(np.linalg.norm(starts, axis=1), 2, rtol=1e-5)
    assert starts[:, 0].min() >= 0 and starts[:, 1].std() > 0.2


def test_float64_gives_more_digits_than_float32_holds():
    with jax.enable_x64():
        problem = dhp.Problem(lambda key, x, u: x + u, lambda x, u, _: x**2 + u**2, jax.random.normal, 1)
        config = dhp.Config.create(1.0, hidden=())
        action = dhp.policy(config, dhp.train(config, KEY, problem)[0], problem, 1.0)
        assert action[0] == pytest.approx((1 - 5**0.5) / 2, abs=1e-8)


@pytest.mark.parametrize("cut", [3.0, 6.0, 500.0])
def test_a_cut_is_not_an_end(cut):
    costates = solve(0.5 * np.eye(4), np.zeros((4, 2)), r=0.0, discount=0.9, cut=cut)[1]
    assert costates[0, 0] == pytest.approx(2.581, abs=2e-3)


@pytest.mark.parametrize(("pole", "rate"), [(1.5, 1e-2), (np.nan, 1e-2), (0.5, 1e6)])
def test_a_diverged_run_is_flagged_and_gives_no_answer(pole, rate):
    actions, costates, state, _ = solve(np.diag([0, 0, 0, pole]), np.eye(4, 2), rate=rate)
    assert state.diverged and np.isnan(actions).all() and np.isnan(costates).all()


def test_updates_that_are_not_finite_change_no_weight():
    _, _, state, history = solve(np.diag([0, 0, 0, np.nan]), np.eye(4, 2))
    assert history.skipped.all() and state.actor.skipped == 3000 and state.dropped == 3000 * 64
    assert not state.actor.moments["[1][0].mu['params']['weights']"].any()


def walk(key, s, u):
    """A noisy walk that ends after two steps. It returns NaN from its 2% lowest starts."""
    x = s["x"] + u[0] + 0.1 * jax.random.normal(key) + 0 * jnp.sqrt(s["hidden"])
    return {"x": x, "hidden": s["hidden"], "t": s["t"] + 1}


def walk_start(key):
    x, hidden = jax.random.uniform(key, (2,), minval=jnp.array([-2, -0.02]), maxval=jnp.array([2, 1]))
    return {"x": x, "hidden": hidden, "t": 0}


WALK = dhp.Problem(
    walk,
    cost=lambda s, u, following: following["x"] ** 2 + s["hidden"],
    reset=walk_start,
    action_dim=1,
    observe=lambda s: s["x"],
    done=lambda s: s["t"] >= 2,
    low=[-0.5],
    high=[1.0],
)
NETWORKS = {"actor": nn.Dense(1), "critic": dhp.MLP(2, (16,))}
OWN = dhp.Config.paper(
    1.0, num_steps=1000, optimiser=optax.nadam, actor_rate=0.03, critic_rate=0.03, **NETWORKS
)


def advance(state, chunks, config=OWN):
    for _ in range(chunks):
        state, _ = dhp.run(config, state, KEY, WALK, 200)
    return state


@pytest.fixture(scope="module")
def walked():
    return advance(dhp.init(OWN, KEY, WALK), 5)


def test_one_step_dhp_with_bounds_ends_observations_and_own_networks(walked):
    def at(x, t=0):
        return {"x": x, "hidden": 0.5, "t": t}

    actions = [dhp.policy(OWN, walked, WALK, at(x))[0] for x in (-1.8, -0.4, 0.3, 1.5)]
    assert actions == pytest.approx([1, 0.4, -0.3, -0.5], abs=0.08)
    # `hidden` is paid once for each step that is left.
    assert dhp.costate(OWN, walked, WALK, at(0.0))["hidden"] == pytest.approx(2, abs=0.15)
    assert dhp.costate(OWN, walked, WALK, at(0.0, t=1))["hidden"] == pytest.approx(1, abs=0.15)
    assert walked.dropped > 0 and walked.actor.skipped == 0


def test_a_saved_run_resumes_exactly_however_it_is_recorded(walked, tmp_path):
    fresh = dhp.init(OWN, KEY, WALK)
    jaxrl_tree.save(tmp_path / "dhp", advance(fresh, 2))
    resumed, history = dhp.run(OWN, jaxrl_tree.load(tmp_path / "dhp"), KEY, WALK, 600, record=Record(500))
    jax.tree.map(np.testing.assert_array_equal, resumed, walked)
    assert resumed.step == 1000 and history.cost.shape == (2,)


def test_divergence_raises_outside_jit_and_keeps_the_state(walked):
    broken = walked.replace(
        actor=walked.actor.replace(weights=jax.tree.map(lambda w: w * jnp.nan, walked.actor.weights))
    )
    with pytest.raises(dhp.Diverged, match="diverged") as caught:
        advance(broken, 1)
    assert caught.value.state.step == 1200


def test_a_state_of_the_wrong_shape_is_refused(walked):
    with pytest.raises(ValueError, match=r"s\['x'\] has shape \(4,\), expected \(\)"):
        dhp.policy(OWN, walked, WALK, {"x": jnp.zeros(4), "hidden": 0.5, "t": 0})
