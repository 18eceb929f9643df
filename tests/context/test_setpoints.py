"""Setpoints, known disturbances and the `Pilot`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl_tree
from jaxrl_tree import dhp, tasks
from jaxrl_tree.baselines import augmented
from jaxrl_tree.context import control
from jaxrl_tree.context.control import training
from jaxrl_tree.core import linalg
from tests import seeds

KEY, SERVO, TIME = seeds.key(), tasks.servo(), np.arange(500)
SHAPES = {"step": np.where(TIME < 50, -0.5, 0.5), "ramp": TIME / 300 - 0.8, "sine": 0.5 * np.sin(TIME / 30)}
# Effort is dear, so the best policy alone settles well short of its setpoint.
ROOM = dhp.Problem(
    lambda key, x, u, w: x + 0.1 * jnp.stack([x[1] - x[0] + w["sun"], u[0] - x[1]]),
    lambda x, u, after, w: (after[0] - w["setpoint"]) ** 2 + 0.3 * u @ u,
    lambda key: jax.random.normal(key, (2,)),
    action_dim=1,
    signals=lambda key: dict(zip(["setpoint", "sun"], jax.random.normal(key, (2,)), strict=True)),
    error=lambda x, w: x[0] - w["setpoint"],
)
AFFINE = dhp.Config.create(0.95, hidden=(), num_steps=500)


@pytest.fixture(scope="module")
def room():
    return dhp.train(AFFINE, KEY, ROOM)[0]


@pytest.fixture(scope="module")
def servo():
    return control.train(control.Config.create(), KEY, SERVO)[0]


def test_the_least_norm_solution_is_the_pseudoinverses_with_a_repeated_row():
    rng = np.random.default_rng(seeds.seed())
    a = rng.normal(size=(3, 5))[[0, 1, 0, 2]] * [[1e-4], [1], [3], [1e4]]
    b = a @ rng.normal(size=5)
    np.testing.assert_allclose(
        linalg.least_norm(jnp.array(a), jnp.array(b)), np.linalg.pinv(a) @ b, atol=1e-3
    )


@pytest.mark.parametrize("shape", SHAPES)
def test_dhp_follows_with_no_offset_under_a_known_disturbance_and_an_unknown_one(room, shape):
    signals = {"setpoint": SHAPES[shape], "sun": 0.3 * np.cos(TIME / 50)}

    def step(carry, w):
        action, course = dhp.follow(AFFINE, room, ROOM, carry[0], w, carry[1])
        return (ROOM.dynamics(KEY, carry[0], action, w) + 0.01, course), carry[0][0]

    first = dhp.follow(AFFINE, room, ROOM, [0.0, 0.0], {"setpoint": 0.0, "sun": 0.0})[1]
    path = jax.lax.scan(step, (jnp.zeros(2), first), signals)[1]
    assert np.abs(path - SHAPES[shape])[350:].max() < (0.01 if shape == "sine" else 1e-3)
    assert (
        dhp.policy(AFFINE, room, ROOM, (np.ones(2), {"setpoint": 1.0, "sun": 0.0}))[0] < 0.9
    )  # 1 would hold it


@pytest.mark.parametrize("shape", SHAPES)
def test_a_servo_follows_from_its_angle_alone_through_a_jump(servo, shape):
    contexts = {"resistance": np.where(TIME < 200, 1.5, 2.6), "load": np.where(TIME < 200, -0.05, 0.08)}
    run = control.simulate(servo, KEY, SERVO, 500, contexts=contexts, signals=SHAPES[shape])
    miss = (run.state[:, 0] - SHAPES[shape])[300:]
    assert abs(miss.mean()) < 5e-4 and miss.std() < 3e-3
    assert run.reading.shape == (500, 1) and run.guess["load"][-1] == pytest.approx(0.08, abs=0.02)


def test_it_holds_more_quietly_than_a_quick_ekf_and_recovers_within_twice_its_error(servo):
    scales = control.Estimator.create(KEY, SERVO, mismatch=1.0)
    feedback, memory = augmented.feedback(
        scales, SERVO, augmented.Tuning(jnp.array([1.0, 0.3]), jnp.zeros(())), 0.99
    )

    def episode(key):
        runs = (
            control.simulate(servo, key, SERVO, 500, signals=np.zeros(500)),
            control.rollout(feedback, key, SERVO, 500, signals=np.zeros(500), memory=memory),
        )
        return jnp.stack([run.state[:, 0] for run in runs])

    angles = np.asarray(jax.jit(jax.vmap(episode))(jax.random.split(KEY, 32)))
    (ours, theirs), (ours_after, theirs_after) = (
        angles[..., a:b].std((0, 2)) for a, b in ((200, 300), (300, 400))
    )
    assert ours < 0.8 * theirs < 3e-3 and ours_after < 2 * theirs_after


def test_a_pilot_acts_as_simulate_does_compiles_nothing_and_goes_on_after_loading(servo, tmp_path, caplog):
    run, pilot = jax.device_get(control.simulate(servo, KEY, SERVO, 500)), jaxrl_tree.Pilot(servo, SERVO)

    def replay(pilot, steps):
        return [pilot.step(run.reading[t], run.signal[t], applied=run.action[t - 1]) for t in steps]

    with jax.log_compiles():
        actions = replay(pilot, range(100))
        assert pilot.estimate.belief.params["load"] == pytest.approx(run.guess["load"][99], abs=1e-3)
    assert not [record for record in caplog.records if "ompil" in record.message]
    with pytest.raises(ValueError, match=r"reading has shape \(2,\), expected \(1,\)"):
        pilot.step([0.0, 0.0], 0.0)
    with pytest.raises(ValueError, match="signal has structure"):
        pilot.step([0.0])
    pilot.save(tmp_path / "pilot")
    later = replay(jaxrl_tree.Pilot.load(tmp_path / "pilot", SERVO), range(100, 200))
    np.testing.assert_array_equal(later, replay(pilot, range(100, 200)))
    np.testing.assert_allclose(actions + later, run.action[:200], atol=0.2)
    assert np.isfinite(pilot.step([None], np.nan)).all() and pilot.estimate.info.skipped
    pilot.reset()
    np.testing.assert_array_equal(pilot.step(run.reading[0], run.signal[0]), actions[0])


def test_a_later_failure_keeps_the_policy(servo, monkeypatch):
    def fail(*_):
        raise MemoryError

    monkeypatch.setattr(training.estimator, "measure", fail)
    with pytest.raises(MemoryError) as caught:
        control.train(control.Config.create(), KEY, SERVO)
    np.testing.assert_array_equal(
        *(jax.tree.leaves(x.actor.weights)[0] for x in (caught.value.policy, servo.policy))
    )
