import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxrl_tree import context
from tests import seeds

GUESS = {"level": 0.0, "slope": 0.0}


def line(params, x):
    return params["level"] + params["slope"] * x


def recordings(count=40, seed=0):
    """Lines near 4,000 with slopes near 0.02, of unequal length, with noise 0.5."""
    rng, units = seeds.rng(seed), {}
    for i in range(count):
        x = rng.uniform(0, 1000, rng.integers(8, 40))
        units[f"u{i}"] = x, rng.normal(4000, 30) + rng.normal(0.02, 0.005) * x + rng.normal(0, 0.5, len(x))
    return units


@pytest.fixture(scope="module")
def population():
    return context.from_recordings(line, GUESS, recordings())


def test_fits_are_least_squares_and_the_noise_is_recovered(population):
    for name, (x, y) in recordings().items():
        fit = population.fits[name]
        np.testing.assert_allclose([fit["slope"], fit["level"]], np.polyfit(x, y, 1), rtol=1e-3)
    assert population.noise == pytest.approx(0.5, rel=0.1)


def test_the_family_draws_from_the_prior_and_replays_the_inputs(population):
    family, keys = population.family, jax.random.split(seeds.key(0), 4000)
    drawn = jax.vmap(family.context)(keys)
    assert (drawn["level"].mean(), drawn["slope"].mean()) == pytest.approx((4000, 0.02), rel=0.1)
    assert (drawn["level"].std(), drawn["slope"].std()) == pytest.approx((30, 0.005), rel=0.25)
    xs, ys = jax.vmap(family.read, (0, 0, None))(keys, drawn, jnp.int32(3))
    assert set(np.asarray(xs)) == {np.float32(x[3]) for x, _ in recordings().values()}
    assert (ys - jax.vmap(family.model)(drawn, xs)).std() == pytest.approx(0.5, rel=0.1)


def test_rows_that_are_not_finite_are_as_good_as_absent():
    units = recordings(3)
    x, y = units["u0"]
    spoiled = units | {"u0": ([*x, np.nan, 5.0], [*y, 7.0, np.inf])}
    clean, dirty = (context.from_recordings(line, GUESS, each) for each in (units, spoiled))
    assert dirty.fits["u0"]["slope"] == pytest.approx(float(clean.fits["u0"]["slope"]), 1e-3)
    assert dirty.noise == pytest.approx(float(clean.noise), 1e-3)


def test_each_output_gets_its_own_noise():
    rng, x = seeds.rng(0), np.linspace(1, 2, 200)
    units = {
        rate: (x, np.outer(x**rate, [1, 100]) + rng.normal(0, [0.01, 20], (200, 2))) for rate in (1.0, 2.0)
    }
    population = context.from_recordings(lambda rate, x: x**rate * jnp.array([1, 100]), 1.5, units)
    np.testing.assert_allclose(population.noise, [0.01, 20], rtol=0.1)
    assert population.fits[2.0] == pytest.approx(2, abs=2e-3)


@pytest.mark.parametrize(
    ("unit", "message"),
    [
        (([1.0, 2.0], [1.0, 2.0]), "unit 'odd' has too few rows: 2 usable readings for 2 parameters"),
        (([1.0, 2.0, 3.0], [1.0, np.nan, 2.0]), "unit 'odd' has too few rows"),
        (([1.0, 2.0, 3.0], [1.0, 2.0]), "unit 'odd' has xs of shape"),
        (([1.0, 2.0, 3.0], [[1.0], [2.0], [3.0]]), r"unit 'odd' has readings of shape \(1,\)"),
        (([1.0, 2.0, 3.0], ["a", "b", "c"]), "ys of unit 'odd' must be numbers"),
        (([5.0, 5.0, 5.0], [1.0, 2.0, 3.0]), "fit of unit 'odd' failed: its rows do not determine"),
    ],
)
def test_a_bad_unit_is_named(unit, message):
    with pytest.raises(ValueError, match=message):
        context.from_recordings(line, GUESS, recordings(2) | {"odd": unit})


def test_a_unit_on_which_the_model_is_undefined_is_named():
    units = {"fine": ([1.0, 2.0], [0.0, 0.7]), "negative": ([-1.0, 2.0], [0.0, 0.7])}
    with pytest.raises(ValueError, match=r"fit of unit 'negative' failed: .* not finite at the guess"):
        context.from_recordings(lambda a, x: a * jnp.log(x), 1.0, units)


def affine(p, x):
    return p[0] * x + p[1]


def test_tiny_readings_are_fitted_from_a_far_guess():
    xs = np.linspace(0, 1, 20)
    units = {slope: (xs, 1e-7 * (slope * xs + 2 + 0.01 * np.sin(9 * xs))) for slope in (3, 5)}
    np.testing.assert_allclose(
        context.from_recordings(affine, [1.0, 1.0], units).fits[5], [5e-7, 2e-7], rtol=0.01
    )


def test_a_wild_reading_is_set_aside_and_counted():
    xs, rng = np.linspace(0, 1, 50), seeds.rng()
    units = {i: (xs, 5 * xs + i + rng.normal(0, 0.1, 50)) for i in range(30)}
    units[7][1][-1] = 9999
    population = context.from_recordings(affine, [1.0, 1.0], units)
    assert (population.mean[0], population.noise) == pytest.approx((5, 0.1), abs=0.05)
    assert population.pooled[0] == pytest.approx(5, abs=0.1) and population.wild == {7: 1}
