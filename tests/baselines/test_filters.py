import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.optimize
from filterpy.kalman import ExtendedKalmanFilter

from jaxrl_tree import context
from jaxrl_tree.baselines import filters
from jaxrl_tree.tasks import families
from tests import seeds

KEY = seeds.key(0)
LINE = context.Family(lambda p, x: p * x, jax.random.normal, jax.random.normal, noise=1.0)
MLP = families.mlp(KEY).replace(noise=0.05)


def track(discerner, xs, ys):
    return context.trace(discerner, context.prior(discerner), xs, ys)


def test_a_missing_reading_does_not_poison_the_kalman_filter():
    kalman = filters.ekf(KEY, LINE, prior=(0.0, [[1.0]]))
    ys = jnp.array([[2, jnp.nan, 4], [2, 1, 4]])
    beliefs, trace = jax.vmap(track, (None, None, 0))(kalman, jnp.array([1.0, 2, 1]), ys)
    np.testing.assert_allclose(beliefs.params, [2, 8 / 7], rtol=1e-5)
    np.testing.assert_allclose(beliefs.std**2, [1 / 3, 1 / 7], rtol=1e-5)
    assert trace.info.skipped.tolist() == [[False, True, False], [False] * 3]


def test_the_ekf_is_filterpys():
    stream = context.exam(KEY, MLP, 20)
    mean, covariance = np.full(4, 0.1), 0.3 * np.eye(4) + 0.05
    _, trace = track(filters.ekf(KEY, MLP, process=1e-3, prior=(mean, covariance)), stream.xs, stream.ys)

    first, second = (np.asarray(weights, float) for weights in MLP.model.args)
    peer = ExtendedKalmanFilter(4, 4)
    peer.x, peer.P, peer.R, peer.Q = mean, covariance, 0.05**2 * np.eye(4), 1e-3 * covariance
    for t, (x, y) in enumerate(zip(np.asarray(stream.xs[:60]), np.asarray(stream.ys), strict=False)):
        np.testing.assert_allclose(trace.params[t], peer.x, atol=2e-4)
        np.testing.assert_allclose(trace.std[t], np.sqrt(np.diag(peer.P)), rtol=2e-3)
        hidden = np.tanh(first @ x + peer.x)
        peer.update(y, lambda _, h=hidden: second * (1 - h**2), lambda _, h=hidden: second @ h)
        peer.predict()


def test_the_ekf_skips_an_outlier_and_resets_after_a_jump():
    stream = context.exam(KEY, MLP, 20)
    ys = stream.ys.at[150::100].add(3.0)
    plain, guarded = (
        context.score(MLP, stream, track(filters.ekf(KEY, MLP, **settings), stream.xs, ys)[1].params)
        for settings in ({}, {"threshold": 8, "patience": 1, "relative": 0.03})
    )
    assert plain.recovery > 50 and guarded.recovery <= 10
    assert np.median(guarded.errors[:, 51]) < 1e-3


@pytest.mark.parametrize("name", ["sgd", "adam", "gauss_newton"])
def test_optimisers_take_their_textbook_steps(name):
    settings = {"sgd": {}, "adam": {"momentum": 0.9}, "gauss_newton": {"damping": 0.5, "relative": 0.0}}[name]
    discerner = getattr(filters, name)(KEY, LINE, rate=0.1, **settings)
    xs, ys = np.array([1.0, -2, 0.5]), np.array([1.0, -1, 0.2])
    centre, scale, unit = (
        float(x[0]) for x in (discerner.model.centre, discerner.model.scale, discerner.model.unit)
    )
    optimiser, p = optax.adam(0.1) if name == "adam" else optax.sgd(0.1), 0.0
    moments = optimiser.init(p)
    for x, y in zip(xs, ys, strict=True):
        e, slope = ((centre + scale * p) * x - y) / unit, scale * x / unit
        step, moments = optimiser.update(
            slope * e / (slope**2 + 0.5 if name == "gauss_newton" else 1), moments
        )
        p += float(step)
    assert track(discerner, xs, ys)[0].params == pytest.approx(centre + scale * p, rel=1e-4)


def test_tuning_finds_settings_that_do_well_on_other_contexts():
    poor = filters.ekf(KEY, MLP)
    good = filters.tune(poor, seeds.key(3), MLP, jumps=20)
    assert context.evaluate(good, KEY, MLP, 20).excess < 0.05 * context.evaluate(poor, KEY, MLP, 20).excess
    with pytest.raises(ValueError, match="grid has"):
        filters.tune(poor, KEY, MLP, grid={"rate": [0.1]})


def test_forty_scalars_are_guessed_as_one_vector_is():
    vector = families.mlp(KEY, 40)
    scalars = vector.replace(
        model=lambda p, x: vector.model(jnp.stack(p), x), params=lambda k: list(vector.params(k))
    )
    xs = jax.random.normal(KEY, (20, 4))
    ys = jax.vmap(vector.model, (None, 0))(vector.params(KEY), xs)
    one, many = (
        track(filters.ekf(KEY, family, floor=0.01), xs, ys)[1].params for family in (vector, scalars)
    )
    np.testing.assert_allclose(np.stack(many, 1), one, atol=1e-3)


def test_the_iterated_ekf_reaches_the_posterior_mode():
    family = context.Family(lambda p, x: jnp.exp(p * x), jax.random.normal, jax.random.uniform, 0.1)
    iterated = filters.ekf(KEY, family, prior=(0.0, [[1.0]]), iterations=6)
    mode = scipy.optimize.minimize_scalar(lambda p: p**2 + (np.exp(p) - 3) ** 2 / 0.01, (0, 2)).x
    assert context.observe(iterated, context.prior(iterated), 1.0, 3.0)[0].params == pytest.approx(
        mode, abs=1e-3
    )
