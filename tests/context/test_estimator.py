"""State and context from few sensors, with no policy."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import scipy.stats
from filterpy.kalman import KalmanFilter

import jaxrl_tree
from jaxrl_tree import context
from jaxrl_tree.context import control
from jaxrl_tree.context.control import modes
from jaxrl_tree.context.memory import Memory
from jaxrl_tree.filtering import differences
from jaxrl_tree.filtering.kalman import Moments
from tests import seeds

KEY = seeds.key()
A, B, STEPS = np.array([[1, 0.1], [-0.1, 0.9]]), np.array([0, 0.1]), 400
# A mass on a spring under an unknown load, of which the position is read.
SPRING = control.Plant(
    lambda load, s, u: A @ s + B * (u[0] + load),
    jax.random.normal,
    None,
    lambda key: jax.random.normal(key, (2,)),
    action_dim=1,
    low=-1.0,
    high=1.0,
    noise=0.01,
    measure=lambda s: s[0],
    process_noise=[0.0, 0.002],
)
JUMP = np.repeat([-1.0, 1.0], STEPS // 2)


@pytest.fixture(scope="module")
def estimator():
    return control.Estimator.create(KEY, SPRING)


def log(loads, noise=0.01, seed=0):
    rng, states = np.random.default_rng([seeds.seed(), seed]), [np.array([0.5, 0])]
    actions = rng.uniform(-1, 1, len(loads))
    for u, load in zip(actions[:-1], loads, strict=False):
        states.append(A @ states[-1] + B * (u + load) + [0, rng.normal(0, 0.002)])
    return actions, np.array(states)[:, 0] + rng.normal(0, noise, len(loads)), np.array(states)


def rms(x):
    return np.sqrt(np.mean(np.square(x)))


def test_central_differences_are_exact_for_a_line_and_for_a_square():
    rng = np.random.default_rng(seeds.seed())
    root, matrix, mean = rng.normal(size=(3, 3)), rng.normal(size=(2, 2)), rng.normal(size=3)
    found = differences.predict(
        Moments(jnp.array(mean), jnp.array(root @ root.T)), lambda z: matrix @ z, 2, lambda z: 2 * z
    )
    whole = 2 * scipy.linalg.block_diag(matrix, 1)
    np.testing.assert_allclose(found.mean, whole @ mean, atol=1e-4)
    np.testing.assert_allclose(found.covariance, whole @ root @ root.T @ whole.T, rtol=1e-3, atol=1e-3)
    square = differences.predict(Moments(jnp.array([3.0]), jnp.array([[4.0]])), jnp.square, 1)
    assert (square.mean[0], square.covariance[0, 0]) == pytest.approx((9 + 4, 4 * 9 * 4 + 2 * 16), rel=1e-4)


@pytest.mark.parametrize("dwell", [2.0, 250.0])
def test_the_modes_form_a_markov_chain(dwell):
    chain = modes.transitions(jnp.asarray(dwell), modes.first_habit())
    np.testing.assert_allclose(chain.sum(1), 1, atol=1e-6)
    assert chain.min() >= 0 and chain[modes.SETTLED, modes.JUMP] == pytest.approx(1 / dwell)


def test_the_memory_reweighs_as_bayes_rule_on_a_grid_does():
    memory = Memory.empty(1, 2, 8).add_all(jnp.array([[-1.1], [-0.9], [0.8], [1.2]] * 2))
    found, odds = memory.reweigh(Moments(jnp.array([0.4, 2.0]), jnp.array([[0.3, 0.15], [0.15, 1.0]])))
    p, pdf = np.linspace(-5, 5, 4001), scipy.stats.norm.pdf
    leaves = sum(
        memory.tree.share[i] * pdf(p, memory.tree.nodes.mean[i, 0], memory.tree.nodes.factor[i, 0, 0])
        for i in np.flatnonzero(memory.tree.is_leaf)
    )
    weight = pdf(p, 0.4, 0.3**0.5) * (memory.unknown + (1 - memory.unknown) * leaves / pdf(p))
    mean = np.average(p, weights=weight)
    np.testing.assert_allclose(found.mean, [mean, 2 + (mean - 0.4) / 2], atol=1e-3)
    assert found.covariance[0, 0] == pytest.approx(np.average((p - mean) ** 2, weights=weight), abs=1e-3)
    assert np.exp(odds) == pytest.approx(np.trapezoid(weight, p), rel=1e-3)


def test_it_stays_within_three_times_the_error_of_a_kalman_filter_that_is_told_when_the_load_jumps(estimator):
    actions, readings, states = log(JUMP)
    told, speeds = KalmanFilter(3, 1, 1), []
    told.F, told.B = np.block([[A, B[:, None]], [0, 0, 1]]), np.append(B, 0)[:, None]
    told.H, told.R, told.Q = np.eye(1, 3), 1e-4, np.diag([0, 0.002**2, 0])
    for t, (u, y) in enumerate(zip(actions, readings, strict=True)):
        told.update(y)
        speeds.append(told.x[1, 0])
        told.P[2, 2] += 4 * (t == STEPS // 2)
        told.predict(u)
    track, late = control.track(estimator, SPRING, actions, readings), np.arange(STEPS) % 200 > 20
    assert rms((track.state - states)[late, 1]) < 3 * rms((speeds - states[:, 1])[late])
    assert rms((track.params - JUMP)[late]) < 0.06 and track.changed[208] > 0.8 > 0.2 > track.changed[199]
    assert 0.83 < np.mean(np.abs(track.forecast - readings)[1:] < 1.645 * track.forecast_std[1:]) < 0.97


def test_intervals_hold_on_a_ramp(estimator):
    loads = np.linspace(-1, 1, STEPS)
    actions, readings, _ = zip(*(log(loads, seed=seed) for seed in range(8)), strict=True)
    tracks = jax.vmap(lambda *one: control.track(estimator, SPRING, *one))(
        np.array(actions), np.array(readings)
    )
    assert (
        np.mean(np.abs(tracks.params - loads) < 1.645 * tracks.std) > 0.85
        and tracks.std[:, 50:].mean() < 0.04
    )


@pytest.mark.parametrize("fault", ["spikes", "gaps", "noise", "no action", "far start"])
def test_faults_in_a_log_do_not_spoil_the_guess(estimator, fault):
    actions, readings, states = log(JUMP, 0.05 if fault == "noise" else 0.01)
    if fault == "spikes":
        readings[25::25] += np.resize([1, -1e3, 1e30], 15)
    elif fault == "gaps":
        readings[np.arange(STEPS) % 10 < 4] = np.nan
    elif fault == "no action":
        actions[30::100] = np.nan
    elif fault == "far start":
        readings[0] = 9999
    track, late = control.track(estimator, SPRING, actions, readings), np.arange(STEPS) % 200 > 60
    assert rms((track.params - JUMP)[late]) < 0.15 and rms((track.state - states)[late, 0]) < 0.06
    assert (track.info.outlier[25::25].mean() > 0.6) == (fault == "spikes")
    assert track.info.skipped.sum() == (160 if fault == "gaps" else 0)


def test_a_known_set_of_contexts_is_told_apart_sooner(estimator):
    plant = SPRING.replace(contexts=context.pool(jnp.array([-1.0, 1.0])))
    knowing, (actions, readings, _) = control.Estimator.create(KEY, plant), log(JUMP)
    misses = [
        np.abs(control.track(each, plant, actions, readings).params[205:220] - 1).mean()
        for each in (knowing, knowing.replace(memory=Memory.empty(1, 16, 256)))
    ]
    assert misses[0] < 0.6 * misses[1]


def test_a_tracker_gives_what_track_gives_and_goes_on_after_loading(estimator, tmp_path):
    actions, readings, _ = log(JUMP)
    track = control.track(estimator, SPRING, pd.Series(actions), pd.Series(readings)[::-1])
    tracker = jaxrl_tree.Tracker(estimator, SPRING)
    with pytest.raises(ValueError, match="before the first reading"):
        _ = tracker.params
    tracker.observe(None, readings[0])
    for t in range(1, 260):
        if t == 230:
            tracker.save(tmp_path / "tracker")
            tracker = jaxrl_tree.Tracker.load(tmp_path / "tracker", SPRING)
        info = tracker.observe(actions[t - 1], readings[t])
    assert not info.skipped and isinstance(tracker.estimate.state, np.ndarray)
    np.testing.assert_allclose(tracker.estimate.state, track.state[259], atol=1e-3)
    memory = tracker.belief.state.memory.tree
    assert memory.inserted == 257 and estimator.units.restore(np.append(memory.points[0], [0, 0]))[
        0
    ] == pytest.approx(-1, abs=0.2)


def test_mistakes_are_named(estimator):
    estimate, other = control.start(estimator, SPRING, 0.0), control.Estimator.create(seeds.key(1), SPRING)
    for call, message in [
        (lambda: control.observe(other, SPRING, estimate, [0.0], 0.0), "another estimator"),
        (lambda: control.start(estimator, SPRING, [0.0, 0.0]), r"reading has shape \(2,\), expected \(\)"),
        (lambda: control.start(estimator, SPRING, 0.0, 1.0), "if and only if the plant has signals"),
        (lambda: control.start(estimator, SPRING.replace(measure=None), [0.0, 0.0]), r"\(1, 2, 2\) numbers"),
        (lambda: control.track(estimator, SPRING, np.zeros(5), np.zeros(4)), r"readings has shape \(4,\)"),
        (lambda: control.Estimator.create(KEY, SPRING.replace(low=None, high=None)), "needs actions"),
        (lambda: control.train(control.Config.create(), KEY, SPRING), "cost=None"),
        (
            lambda: control.train(control.Config.create(discerner=context.Config.create()), KEY, SPRING),
            "measure=",
        ),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
