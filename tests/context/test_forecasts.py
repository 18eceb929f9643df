"""Forecasts and their intervals, under noise, wear and readings that wrap."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from matplotlib.figure import Figure

from jaxrl_tree import context
from jaxrl_tree.baselines import filters
from jaxrl_tree.filtering import coverage
from jaxrl_tree.plot import context as plot
from tests import seeds

KEY, CONFIG = seeds.key(), context.Config.create(leaves=0)
LINE = context.Family(
    lambda p, x: p[0] + p[1] * x, lambda key: jax.random.normal(key, (2,)), jax.random.normal, 0.1
)


def untrained(family):
    return context.init(CONFIG, KEY, family).discerner


def held(errors, std):
    return np.mean(np.abs(errors) <= 1.645 * std)


def follow(discerner, xs, ys):
    return jax.vmap(lambda x, y: context.trace(discerner, context.prior(discerner), x, y))(xs, ys)


@pytest.mark.parametrize(
    "make",
    [
        untrained,
        lambda family: filters.ekf(KEY, family),
        lambda family: filters.imm(KEY, family.replace(dwell=1e6), settling=0.0, relative=0.0),
    ],
)
def test_on_a_line_the_covariance_and_the_forecast_are_those_of_regression(make):
    discerner, xs = make(LINE), seeds.rng().normal(1, 1, 15)
    belief = context.track(discerner, context.prior(discerner), xs, 0.3 - 0.5 * xs)[0]
    design = np.column_stack([1 + 0 * xs, xs])
    covariance = np.linalg.inv(design.T @ design / 0.01 + np.eye(2))
    np.testing.assert_allclose(belief.covariance, covariance, rtol=0.3)
    forecast, far = context.forecast(discerner, belief, 10.0), np.array([1, 10])
    assert (forecast.mean, forecast.std) == pytest.approx(
        (-4.7, (far @ covariance @ far + 0.01) ** 0.5), rel=0.2
    )


def test_forecasts_are_forecast_and_observe_in_turn():
    discerner, stream = untrained(LINE), context.exam(KEY, LINE, 1, 5)
    together = context.forecasts(discerner, belief := context.prior(discerner), stream.xs, stream.ys)
    for x, y, mean, std in zip(stream.xs, stream.ys, together.mean, together.std, strict=True):
        alone = context.forecast(discerner, belief, x)
        np.testing.assert_allclose([alone.mean, alone.std], [mean, std], atol=1e-3)
        belief = context.observe(discerner, belief, x, y)[0]


@pytest.mark.parametrize("scale", [0.2, 5])
def test_a_stretch_restores_the_rate_of_an_interval_that_is_too_wide_or_too_narrow(scale):
    def step(stretch, error):
        return coverage.update(stretch, jnp.ones(1), error, jnp.ones(1, bool)), coverage.stretched(
            stretch, jnp.ones(1)
        )

    errors = scale * jax.random.normal(KEY, (3000, 1))
    widths = jax.lax.scan(step, coverage.start(1), errors)[1][1000:]
    assert held(errors[1000:], widths) == pytest.approx(0.9, abs=0.01)
    assert widths.mean() == pytest.approx(scale, rel=0.15)


def test_undeclared_wear_is_learned_for_the_parameter_that_has_it():
    rng = seeds.rng()
    xs, truth = rng.normal(size=(24, 3000)), np.linspace([0.5, -1.5], [0.5, 1.5], 3000)
    ys = rng.normal(truth[:, 0] + truth[:, 1] * xs, 0.1)
    beliefs, trace = follow(untrained(LINE.replace(dwell=1000)), xs, ys)
    errors = (trace.params - truth)[:, 100:]
    peers = [follow(filters.ekf(KEY, LINE, process=q), xs, ys)[1].params - truth for q in (1e-5, 3e-5, 1e-4)]
    assert errors.std() < 1.1 * min(np.sqrt(np.mean(each[:, 100:] ** 2)) for each in peers)
    assert 0.85 < held(errors[..., 1], trace.std[:, 100:, 1]) < 0.98
    steady, worn = np.median(beliefs.std, 0)
    assert worn > 2 * steady


def test_a_stated_process_noise_is_simulated_and_used_in_its_own_units():
    family = LINE.replace(
        params=lambda key: 50 * jax.random.normal(key, (2,)), process_noise=[0.0, 0.2], dwell=20
    )
    stream = context.exam(KEY, family, 200)
    np.testing.assert_allclose(
        np.diff(stream.params.reshape(-1, 20, 2), axis=1).std((0, 1)), [0, 0.2], rtol=0.1
    )
    _, trace = follow(untrained(family), stream.xs.reshape(-1, 20), stream.ys.reshape(-1, 20))
    errors = trace.params - stream.params.reshape(-1, 20, 2)
    assert 0.85 < held(errors[:, 5:, 1], trace.std[:, 5:, 1]) < 0.97
    with pytest.raises(ValueError, match=r"process_noise has shapes \(3,\)"):
        context.exam(KEY, LINE.replace(process_noise=[1, 2, 3]))


def test_a_relative_noise_widens_the_forecasts_of_large_readings():
    family = context.Family(
        lambda p, x: p * x,
        lambda key: 1 + jax.random.uniform(key),
        lambda key: 10 ** jax.random.uniform(key, maxval=2),
        relative_noise=0.1,
    )
    discerner, stream = untrained(family), context.exam(KEY, family, 1)
    assert np.std(stream.ys / stream.xs / stream.params) == pytest.approx(0.1, rel=0.2)
    belief = context.track(discerner, context.prior(discerner), stream.xs[:100], stream.ys[:100])[0]
    for x in 10.0, 100.0:
        assert context.forecast(discerner, belief, x).std == pytest.approx(
            0.1 * x * stream.params[0], rel=0.5
        )


def test_a_bearing_that_wraps_is_followed_through_its_seam():
    family = context.Family(
        lambda p, x: jnp.stack([jnp.hypot(*(p - x)), jnp.arctan2(p[1] - x[1], p[0] - x[0])]),
        lambda key: jnp.array([-5.0, 0.0]) + jax.random.normal(key, (2,)),
        lambda key: 0.1 * jax.random.normal(key, (2,)),
        [0.1, 0.03],
        period=[0, 2 * np.pi],
    )
    rng, beacon = seeds.rng(), jnp.array([-5.0, 0.0])
    xs = rng.normal(0, 0.1, (1, 300, 2))
    ys = rng.normal(jax.vmap(family.model, (None, 0))(beacon, xs[0]), [0.1, 0.03])
    ys[:, 1] = (ys[:, 1] + np.pi) % (2 * np.pi) - np.pi
    trace = follow(untrained(family), xs, ys[None])[1]
    assert np.sqrt(np.mean((trace.params[0, 10:] - beacon) ** 2)) < 0.1 and (trace.changed > 0.5).sum() <= 1


def test_forecasts_are_drawn_in_order_with_their_bands():
    ax, forecast = Figure().subplots(), context.Forecast(jnp.array([2.0, 1.0]), jnp.array([1.0, 2.0]))
    plot.forecasts(ax, forecast, [2.5, 0.5], at=[9, 4])
    assert ax.lines[0].get_xydata().tolist() == [[4, 1], [9, 2]]
    heights = ax.collections[0].get_paths()[0].vertices[:, 1]
    assert (heights.min(), heights.max()) == pytest.approx((1 - 3.29, 1 + 3.29))
    with pytest.raises(ValueError, match="one for each of the forecasts"):
        plot.forecasts(ax, forecast, [1.0])
