import jax
import numpy as np
import pandas as pd
import pytest

import jaxrl_tree
from jaxrl_tree import context
from jaxrl_tree.context.learned import prior
from jaxrl_tree.tasks import few_shot
from tests import seeds


@pytest.fixture(scope="module")
def sinusoids():
    rng = seeds.rng()
    return context.learn(seeds.key(), lambda key: few_shot.sinusoid(rng, 12)[:2])


def test_it_finds_two_dimensions_in_sinusoids_and_follows_a_jump(sinusoids):
    xs = seeds.rng(1).uniform(-5, 5, 60)
    ys = np.where(np.arange(60) < 30, 2 * np.sin(xs + 1), 4 * np.sin(xs + 2.5))
    belief, trace = context.trace(sinusoids, context.prior(sinusoids), xs, ys)
    assert 2 <= len(belief.params) <= 4 and trace.changed[30:33].max() > 0.9
    for row, expected in (6, 2 * np.sin(1.5)), (38, 4 * np.sin(3.0)):
        assert context.predict(sinusoids, trace.params[row], 0.5) == pytest.approx(expected, abs=0.02)
    assert (
        context.forecast(sinusoids, belief, 0.5).std
        < 0.1
        < context.forecast(sinusoids, context.prior(sinusoids), 0.5).std
    )


def machine(rng, rows=12):
    """Two outputs of very different sizes, with noise of 0.1 and 50, and a tenth of the readings missing."""
    table = pd.DataFrame({"load": rng.uniform(0, 1, rows), "hours": 100.0 * np.arange(rows)})
    state = rng.normal()
    ys = rng.normal(np.column_stack([state + 3 * table.load**2, 1e4 + 500 * state + table.hours]), [0.1, 50])
    return table, np.where(rng.uniform(size=ys.shape) < 0.1, np.nan, ys)


def test_few_units_with_gaps_and_two_outputs_are_learned_by_name_and_saved_with_no_like(tmp_path):
    rng = seeds.rng()
    units = {name: machine(rng) for name in "abcde"}
    units["b"][1][3, 0], units["d"][0].loc[2, "load"] = 40, -999
    with pytest.warns(UserWarning, match=r"[23] wild readings were set aside, in units such as \['b', 'd'\]"):
        learned = context.learn(seeds.key(), units)
    jaxrl_tree.save(tmp_path / "learned", learned)
    loaded, errors, widths = jaxrl_tree.load(tmp_path / "learned"), [], []
    for table, ys in (machine(rng) for _ in range(40)):
        forecast = context.forecasts(loaded, context.prior(loaded), table[["hours", "load"]], ys)
        errors, widths = [*errors, (forecast.mean - ys)[3:]], [*widths, forecast.std[3:]]
    np.testing.assert_array_equal(
        forecast.mean, context.forecasts(learned, context.prior(learned), table, ys).mean
    )
    errors = np.abs(errors)
    assert (np.nanmedian(errors, (0, 1)) < [0.25, 125]).all()  # knowing nothing of the unit gives 0.7 and 340
    assert np.mean((errors < 1.645 * np.array(widths))[np.isfinite(errors)]) > 0.7


def test_a_curved_family_gets_a_mixture_and_a_gaussian_one_does_not():
    rng, blur = seeds.rng(), 1e-4 * np.eye(2)
    angles = rng.uniform(0, 2 * np.pi, 800)
    ring = prior.mixture(rng, 2**0.5 * np.column_stack([np.cos(angles), np.sin(angles)]), blur)
    np.testing.assert_allclose(np.linalg.norm(ring.components.mean, axis=1), 2**0.5, rtol=0.15)
    assert (
        ring.shares.sum() == pytest.approx(1) and prior.mixture(rng, rng.normal(size=(800, 2)), blur) is None
    )


@pytest.mark.parametrize(
    ("unit", "count", "message"),
    [
        (([1.0, 2.0], [1.0, 2.0]), 3, "at least 4 units with readings, got 3"),
        (([1.0], [1.0]), 9, "every unit has one row"),
        ((["a", "b"], [1.0, 2.0]), 9, "xs of unit 0 must be numbers"),
        ((np.ones((2, 129)), [1.0, 2.0]), 9, "number of inputs must be .* from 1 to 128"),
        (([1.0, 2.0], [[1.0, np.nan], [2.0, np.nan]]), 9, "output 1 has fewer than 2 readings"),
        (({"a": {"b": [1.0, 2.0]}}, [1.0, 2.0]), 9, "xs must be an array, a frame or a dict of columns"),
    ],
)
def test_what_cannot_be_learned_is_refused(unit, count, message):
    with pytest.raises(ValueError, match=message):
        context.learn(seeds.key(), dict.fromkeys(range(count), unit))


def test_under_jit_it_says_why_not():
    with pytest.raises(ValueError, match="cannot run under jit"):
        jax.jit(lambda key: context.learn(key, {}))(seeds.key())
