import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxrl_tree.core import sketch
from jaxrl_tree.core.calibration import WINDOW, Calibration, Calibrator, mean_deviation
from jaxrl_tree.tree import driver
from tests import seeds


@jax.jit
def calibrate(values):
    return jax.lax.scan(
        lambda c, v: (driver.calibrate(c, v, jnp.isfinite(v).all()), None),
        Calibrator.blank(1),
        values[:, None],
    )[0]


NOISE = seeds.rng(0).normal(size=3 * WINDOW)


@pytest.mark.parametrize(("gain", "offset"), [(1, 0), (1, 1e4), (1e-25, 0), (1e25, 0)])
def test_calibration_follows_the_units(gain, offset):
    units = calibrate(gain * NOISE + offset)
    assert (float(units.centre[0]) - offset) / gain == pytest.approx(NOISE[:WINDOW].mean(), abs=0.1)
    assert float(units.spread[0]) / gain == pytest.approx(NOISE[:WINDOW].std(), rel=0.15)


def test_calibration_ignores_spikes_and_waits_for_variation():
    spiked, late, rare = NOISE.copy(), NOISE.copy(), 0 * NOISE
    spiked[[0, 1, 5, 6]], late[: 2 * WINDOW], rare[7] = [1e30, -1e6, 1e6, np.nan], 3.3, 1
    assert 0.5 < calibrate(spiked).spread[0] < 1.5
    assert 0.5 < calibrate(late).spread[0] < 1.5
    assert calibrate(rare).spread[0] == pytest.approx(rare[:WINDOW].std())
    assert calibrate(0 * NOISE + 3.3).spread[0] == 0


def test_samples_are_calibrated_at_any_offset_and_a_constant_has_no_spread():
    samples = jnp.array([[1e6 + 1, 0.1], [1e6 - 1, 0.1]])
    units = Calibration.of(samples)
    assert units.spread.tolist() == [1, 0] and units.standardise(samples).tolist() == [[1, 0], [-1, 0]]
    np.testing.assert_array_equal(units.restore(units.standardise(samples)), samples)
    assert mean_deviation(jnp.array([1.0, jnp.nan, 5.0])) == pytest.approx(2 * np.sqrt(np.pi / 2))


@pytest.mark.parametrize("distinct", [1, 25, 400])
def test_a_sketch_counts_distinct_vectors(distinct):
    rng = seeds.rng(0)
    streams = rng.normal(size=(30, distinct, 3))[:, np.arange(800) % distinct]
    counts = jax.jit(jax.vmap(lambda stream: sketch.count(jax.vmap(sketch.of)(stream).min(0))))(streams)
    assert np.mean(counts) == pytest.approx(distinct, rel=0.1)
    assert np.std(counts) < 0.3 * distinct
