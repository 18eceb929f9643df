import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxrl_tree.core import sketch
from jaxrl_tree.core.calibration import WINDOW, Calibration, Calibrator, mean_deviation
from jaxrl_tree.tree import driver, units
from tests import seeds


@jax.jit
def calibrate(values):
    return jax.lax.scan(
        lambda c, v: (driver.calibrate(c, v, jnp.isfinite(v).all(), units.measure_stimuli), None),
        Calibrator.blank(1),
        values[:, None],
    )[0]


NOISE = seeds.rng(0).normal(size=3 * WINDOW)


@pytest.mark.parametrize(("gain", "offset"), [(1, 0), (1, 1e4), (1e-25, 0), (1e25, 0)])
def test_calibration_follows_the_units(gain, offset):
    found = calibrate(gain * NOISE + offset)
    median = np.sort(NOISE[:WINDOW])[WINDOW // 2]
    limit = np.sort(np.abs(NOISE[:WINDOW] - median))[-4]
    winsorised = np.clip(NOISE[:WINDOW], median - limit, median + limit)
    assert (float(found.origin[0]) + float(found.centre[0]) - offset) / gain == pytest.approx(
        winsorised.mean(), abs=2e-3
    )
    assert float(found.spread[0]) / gain == pytest.approx(winsorised.std(), rel=2e-3)


def test_units_that_are_too_coarse_are_outvoted_and_settled_ones_are_not():
    fine, coarse = NOISE[:WINDOW], 1000 * NOISE[:WINDOW]
    assert calibrate(np.concatenate([coarse, fine, fine])).spread[0] < 2
    assert calibrate(np.concatenate([coarse, coarse, fine])).spread[0] > 400
    assert calibrate(np.concatenate([fine, coarse, coarse])).spread[0] < 2


def test_calibration_ignores_spikes_and_waits_for_variation():
    spiked, late, rare = NOISE.copy(), NOISE.copy(), 0 * NOISE
    spiked[[0, 1, 5, 6]], late[: 2 * WINDOW], rare[7] = [1e30, -1e6, 1e6, np.nan], 3.3, 1
    assert 0.4 < calibrate(spiked).spread[0] < 2
    assert 0.4 < calibrate(late).spread[0] < 2
    assert calibrate(rare).spread[0] == pytest.approx(rare[:WINDOW].std())
    assert calibrate(0 * NOISE + 3.3).spread[0] == 0


def test_samples_are_calibrated_at_any_offset_and_a_constant_has_no_spread():
    samples = jnp.array([[1e6 + 1, 0.1], [1e6 - 1, 0.1]])
    found = Calibration.of(samples)
    assert found.spread.tolist() == [1, 0] and found.standardise(samples).tolist() == [[1, 0], [-1, 0]]
    np.testing.assert_array_equal(found.restore(found.standardise(samples)), samples)
    assert mean_deviation(jnp.array([1.0, jnp.nan, 5.0])) == pytest.approx(2 * np.sqrt(np.pi / 2))


@pytest.mark.parametrize("distinct", [1, 25, 400])
def test_a_sketch_counts_distinct_vectors(distinct):
    rng = seeds.rng(0)
    streams = rng.normal(size=(30, distinct, 3))[:, np.arange(800) % distinct]
    counts = jax.jit(jax.vmap(lambda stream: sketch.count(jax.vmap(sketch.of)(stream).min(0))))(streams)
    assert np.mean(counts) == pytest.approx(distinct, rel=0.1)
    assert np.std(counts) < 0.3 * distinct
