import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl_tree
from jaxrl_tree import context, dhp, tasks
from jaxrl_tree.baselines import lqr
from jaxrl_tree.context import control
from jaxrl_tree.context.control import observer
from tests import seeds

KEY = seeds.key(0)
PLANT = tasks.cart_pole()
EPISODES, STEPS = 128, 500


@pytest.fixture(scope="module", params=["estimator", "trained discerner"])
def controller(request, policy):
    discerner = None if request.param == "estimator" else context.Config.create(num_steps=100, leaves=0)
    return control.attach_discerner(control.Config.create(discerner=discerner), KEY, PLANT, policy)[0]


@pytest.fixture(scope="module")
def policy():
    return control.train(control.Config.create(policy=dhp.Config.create(num_steps=1500)), KEY, PLANT)[
        0
    ].policy


def test_the_pole_survives_jumps_from_position_and_angle_alone(policy):
    plant = PLANT.replace(measure=lambda s: {"position": s[0], "angle": s[2]}, noise=0.002)
    controller = control.attach_discerner(control.Config.create(), KEY, plant, policy)[0]
    runs = jax.jit(jax.vmap(lambda key: control.simulate(controller, key, plant, STEPS)))(
        jax.random.split(KEY, 64)
    )
    assert survived(runs).mean() >= 0.95
    assert np.abs(runs.estimate - runs.state)[:, 100:250, 3].mean() < 0.03


def survived(run):
    return (np.abs(run.state)[..., [0, 2]] < [2.4, 0.5]).all((1, 2))


def test_the_pole_survives_jumps_at_nearly_the_cost_of_a_regulator_that_is_told(controller):
    keys = jax.random.split(KEY, EPISODES)
    ours = jax.jit(jax.vmap(lambda key: control.simulate(controller, key, PLANT, STEPS)))(keys)
    regulators = lqr.regulators(PLANT, jax.tree.map(lambda x: x[:, ::250].ravel(), ours.context), 0.99)

    @jax.jit
    def regulated(told):
        def episode(key, i):
            def feedback(t, y, _):
                return jax.tree.map(lambda x: x[2 * i + told * (t // 250)], regulators).action(y)

            return control.rollout(feedback, key, PLANT, STEPS)

        return jax.vmap(episode)(keys, jnp.arange(EPISODES))

    told, stale = regulated(1), regulated(0)
    np.testing.assert_array_equal(told.state[:, 0], ours.state[:, 0])
    assert survived(ours).mean() >= 0.98 and survived(stale).mean() < 0.6
    assert ours.cost[survived(ours)].sum() < 1.45 * told.cost[survived(ours)].sum()
    assert np.mean(np.sign(ours.guess["gain"][:, -1]) == np.sign(ours.context["gain"][:, -1])) > 0.95


def test_a_loaded_controller_runs_a_rig_step_by_step_through_missing_readings(controller, tmp_path):
    jaxrl_tree.save(tmp_path / "controller", controller)
    loaded = jaxrl_tree.load(tmp_path / "controller", jax.tree.map(jnp.zeros_like, controller))
    truth, state, step = (
        {"length": 0.8, "mass": 0.1, "gain": -1.5},
        np.array([0.3, 0, 0.05, 0]),
        jax.jit(PLANT.step),
    )
    estimate = control.start(loaded, PLANT, list(state))
    for t in range(200):
        action = control.act(loaded, PLANT, estimate)
        state = np.asarray(step(truth, state, action))
        estimate = control.observe(loaded, PLANT, estimate, action, np.where(t % 5 == 4, np.nan, state))
    assert np.abs(state).max() < 0.1 and estimate.belief.skipped == 40
    assert estimate.belief.params["gain"] == pytest.approx(-1.5, abs=0.6)  # at rest it shows no more
    with pytest.raises(ValueError, match=r"reading has shape \(3,\), expected \(4,\)"):
        control.observe(loaded, PLANT, estimate, action, np.zeros(3))


def test_the_filtered_state_knows_what_another_context_would_have_made_of_it():
    plant = control.Plant(
        lambda c, s, u: 0.9 * s + c * u[0],
        jax.random.normal,
        lambda s, u, _: s**2,
        jax.random.normal,
        1,
        noise=9.0,
    )

    @jax.jit
    def filtered(guess):
        out = observer.Filtered.of(jnp.zeros(1), guess[None])
        for u, y in [(1.0, 0.4), (-2.0, 0.1), (0.5, 0.3)]:
            out = observer.observe(plant, jnp.ones(1), guess, (out, jnp.array([u])), jnp.array([y]), 0.0)
        return out

    one, other = filtered(jnp.asarray(0.5)), filtered(jnp.asarray(2.0))
    assert one.state[0] + 1.5 * one.slope[0, 0] == pytest.approx(float(other.state[0]), 1e-4)
    assert one.state[0] != pytest.approx(float(other.state[0]), 0.1)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"noise": -1.0}, "noise must be finite and not negative"),
        ({"noise": [0.1, 0.1]}, r"noise has shape \(2,\), expected \(4,\)"),
        ({"contexts": lambda key: {"gain": 1}}, "contexts gives a leaf of int"),
        ({"low": 2.0}, "low must be below high"),
        ({"step": None}, "step must be a function"),
    ],
)
def test_a_mistake_in_the_plant_is_named(changes, message):
    with pytest.raises(ValueError, match=message):
        PLANT.replace(**changes)


def small():
    plant = control.Plant(
        lambda gain, s, u: s + 0.1 * gain * u,
        lambda key: jax.random.uniform(key, (), minval=1, maxval=3),
        lambda s, u, _: s @ s + 0.1 * u @ u,
        lambda key: jax.random.normal(key, (1,)),
        action_dim=1,
        noise=0.001,
    )
    policy = dhp.Config.create(num_steps=300, hidden=(), batch=8)
    return control.Config.create(
        policy=policy, discerner=context.Config.create(num_steps=10, leaves=0)
    ), plant


def test_init_and_a_run_cut_in_pieces_and_saved_are_train(tmp_path):
    config, plant = small()
    whole, history = control.train(config, KEY, plant)
    first = control.init(config, KEY, plant)
    half, early = control.run(config, first, KEY, plant, 155)
    jaxrl_tree.save(tmp_path / "half", half)
    state, late = control.run(config, jaxrl_tree.load(tmp_path / "half", first), KEY, plant, 155)
    assert state.step == config.num_steps and (state.policy.step, state.discerner.step) == (300, 10)
    assert np.isnan(early.discerner.error).all() and np.isnan(late.policy.cost[145:]).all()
    np.testing.assert_allclose(early.policy.cost[:20], history.policy.cost[:20], rtol=1e-3)
    np.testing.assert_allclose(late.discerner.error[145:], history.discerner.error, rtol=0.05)
    np.testing.assert_allclose(state.controller.slack, whole.slack, rtol=0.01)
    assert control.update(config, first, KEY, plant)[0].policy.step == 1


def test_an_estimators_run_cut_in_two_is_train_and_loads_with_no_like(tmp_path):
    config, plant = small()
    config = config.replace(discerner=None)
    whole, history = control.train(config, KEY, plant)
    jaxrl_tree.save(
        tmp_path / "half", control.run(config, control.init(config, KEY, plant), KEY, plant, 150)[0]
    )
    state, late = control.run(config, jaxrl_tree.load(tmp_path / "half"), KEY, plant, 150)
    assert state.step == config.num_steps == 300 and late.discerner is history.discerner is None
    chex.assert_trees_all_close(state.controller.discerner, whole.discerner, rtol=1e-3, atol=1e-5)
    assert control.update(config, state, KEY, plant)[0].step == 301


def test_files_with_a_trained_discerner_load_with_a_like_of_the_defaults(tmp_path):
    _, plant = small()
    configs = [
        control.Config.create(policy=small()[0].policy, discerner=x) for x in (context.Config.create(), None)
    ]

    def everything(config):
        state, history = control.run(config, control.init(config, KEY, plant), KEY, plant, 2)
        return (
            config,
            state,
            history,
            control.simulate(state.controller, KEY, plant, 3).replace(guess_std=None),
        )

    saved, like = (jax.eval_shape(lambda config=config: everything(config)) for config in configs)
    saved = jax.tree.map(lambda x: jnp.ones(x.shape, x.dtype), saved)
    jaxrl_tree.save(tmp_path / "all", saved)
    found, expected = (jaxrl_tree.store.flatten(x) for x in (jaxrl_tree.load(tmp_path / "all", like), saved))
    chex.assert_trees_all_equal(found, expected)


@pytest.mark.parametrize("trained", [False, True])
def test_a_controller_trains_and_runs_in_float64(trained):
    with jax.enable_x64():
        config, plant = small()
        controller, _ = control.train(config if trained else config.replace(discerner=None), KEY, plant)
        run = control.simulate(controller, KEY, plant, 60, pushes=np.eye(60, 1))
        assert {leaf.dtype.name for leaf in jax.tree.leaves(run)} == {"float64"}
        assert np.abs(run.state[-10:]).max() < 0.05 and abs(run.guess[-1] - run.context[-1]) < 0.3
