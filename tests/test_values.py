"""What a user's value holds is kept or refused by name, in every call that takes one."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

from jaxrl_tree import context, dhp, stats, tree
from jaxrl_tree.baselines import filters
from jaxrl_tree.core import values
from tests import seeds

KEY = seeds.key()
NOW = 1.8e9 + 37
TWO = tree.Config.create(2, [-1.5], [1.5], depth=4)
LINE = context.Family(lambda theta, x: theta * x, jax.random.normal, jax.random.normal, noise=1.0)


@pytest.fixture(scope="module")
def exact_filter():
    return filters.ekf(KEY, LINE, prior=(0.0, [[1.0]]))


@pytest.mark.parametrize(
    "given",
    [
        [1, None, 3],
        np.ma.array([1, 7, 3], mask=[0, 1, 0]),
        [1, np.ma.masked, 3],
        pd.Series([1, None, 3], dtype="Int64"),
        pd.Series([True, pd.NA, 3], dtype=object),
    ],
)
def test_every_way_to_mark_a_gap_is_nan(given):
    np.testing.assert_array_equal(values.exact("x", given), [1, np.nan, 3])


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (["1", "2"], "must be numbers"),
        ([1j, 2], "must be numbers"),
        (jnp.array([1j, 2]), "must be real"),
        (np.array(["2027-01-01", "NaT"], "M8[s]"), "dates or durations"),
        ([1e39, 0], "finite in float32"),
        ([[1], [2, 3]], "array of numbers"),
        (pd.Series({"b": 1.0, "a": 2.0}), r"labels \['b', 'a'\]"),
    ],
)
def test_what_would_be_lost_is_refused_by_name(given, message):
    with pytest.raises(ValueError, match=f"stimulus .*{message}"):
        tree.greedy(TWO, tree.init(TWO), given)


@pytest.mark.parametrize("wide", [np.array([3_000_000_001, -5]), [3_000_000_001, -5]])
def test_a_wide_integer_keeps_its_value(wide):
    decision = tree.act(TWO, tree.init(TWO), KEY, wide)
    assert (np.asarray(decision.stimulus, float) + decision.remainder.tolist()).tolist() == list(wide)


def test_a_wide_integer_is_not_wrapped_into_a_plants_state():
    problem = dhp.Problem(lambda k, s, u: s, lambda s, u, _: u @ u, lambda k: (jnp.ones(1), jnp.int32(0)), 1)
    config = dhp.Config.create(hidden=())
    state = jax.eval_shape(dhp.init, config, KEY, problem)
    with pytest.raises(ValueError, match=r"s\[1\] has 3e\+09, which is no int32"):
        dhp.policy(config, state, problem, (np.ones(1), np.int64(3_000_000_000)))


def test_a_log_of_timestamps_keeps_them_apart():
    rng = seeds.rng()
    x, y = rng.uniform(-1, 1, (6000, 2)), rng.uniform(-1.5, 1.5, (6000, 1))
    log = tree.Log.create(x * 60 + [NOW, 0], y, -((y[:, 0] - x[:, 0]) ** 2), np.full(6000, 1 / 3))
    assert len(np.unique(log.stimulus[:, 0])) == 6000
    state, _ = tree.fit(TWO, tree.init(TWO), KEY, log)
    for best in -0.5, 0.6:
        assert tree.greedy(TWO, state, [NOW + 60 * best, 0])[0] == pytest.approx(best, abs=0.1)


def test_bounds_that_rounding_would_merge_are_refused():
    with pytest.raises(ValueError, match="too close for float32"):
        tree.Config.create(1, [NOW], [NOW + 600])


@pytest.mark.parametrize("share", [1.0, 0.2])
def test_a_missing_stimulus_leaves_the_others_to_learn_from(share):
    def draw(key, step):
        x = jax.random.uniform(key, (3,), minval=-1)
        return jnp.stack([x[0], jnp.where(x[2] < 2 * share - 1, jnp.nan, 100 + x[1])]), x[:2]

    task = tree.Task(draw, lambda key, x, y: -((y[0] - 0.6 * x[0] - 0.4 * (share < 1) * x[1]) ** 2))
    state, history = tree.train(TWO, KEY, task, 10_000)
    assert not history.skipped.any()
    assert tree.greedy(TWO, state, [0.5, np.nan])[0] == pytest.approx(0.3, abs=0.05 if share == 1 else 0.2)
    assert tree.novelty(TWO, state, [0.5, np.nan]) < 3
    if share < 1:
        assert tree.greedy(TWO, state, [0.5, 100.7])[0] == pytest.approx(0.58, abs=0.1)


def test_masked_readings_are_skipped(exact_filter):
    readings = np.ma.array([2.0, 0.0] * 4, mask=[0, 1] * 4)
    belief, _ = context.track(exact_filter, context.prior(exact_filter), np.ones(8), readings)
    assert (belief.params, belief.skipped) == (pytest.approx(1.6, abs=1e-3), 4)


def test_rows_are_paired_by_their_labels(exact_filter):
    table = pd.DataFrame({"x": [1.0, -2.0, 3.0], "y": [2.0, -4.0, 6.0]}, index=list("abc"))
    other = table.iloc[[2, 0, 1]]
    belief, _ = context.track(exact_filter, context.prior(exact_filter), table.x, other.y)
    assert belief.params == pytest.approx(28 / 15, abs=1e-3)
    log = tree.Log.create(table[["x"]], other[["y"]], other.y, other.x.abs())
    np.testing.assert_allclose([log.response[:, 0], log.reward], [table.y, table.y])
    np.testing.assert_allclose(np.exp(log.log_prob), [1, 2, 3])
    assert stats.paired(table.y, other.y) == stats.paired(table.y, table.y)
    with pytest.raises(ValueError, match="rows of ys have other labels than those of xs"):
        context.track(exact_filter, context.prior(exact_filter), table.x[:2], table.y[1:])


def decay(log_tau, microseconds):
    return jnp.exp(-microseconds / 1e6 / jnp.exp(log_tau))


def test_recordings_in_wide_integers_give_the_right_time_constant():
    times = np.arange(0, 3_000_000_000, 10_000_000)
    units = {tau: (times, np.exp(-times / 1e6 / tau)) for tau in (50, 58)}
    assert np.exp(context.from_recordings(decay, 4.5, units).fits[58]) == pytest.approx(58, rel=1e-3)


def test_timestamps_that_a_model_could_not_tell_apart_are_refused(exact_filter):
    times = NOW + np.linspace(-60, 60, 50)
    with pytest.raises(ValueError, match=r"xs of unit 'a' varies by 60 around 1800000037.*subtract"):
        context.from_recordings(decay, 4.5, {"a": (times, times - NOW), "b": (times, times - NOW)})
    with pytest.raises(ValueError, match="xs varies by"):
        context.track(exact_filter, context.prior(exact_filter), times, np.ones(50))
    wild = np.append(np.linspace(0, 1, 49), 1e30)
    assert context.track(exact_filter, context.prior(exact_filter), np.full(50, 0.1), wild)[0].skipped == 0


def test_the_columns_of_recordings_are_matched_by_name():
    table = pd.DataFrame(seeds.rng().normal(size=(20, 2)), columns=["u", "v"])
    units = {"a": (table, 2 * table.u - table.v), "b": (table[["v", "u"]], (3 * table.u + table.v)[::-1])}
    fits = context.from_recordings(lambda p, x: p @ x, np.ones(2), units).fits
    np.testing.assert_allclose([fits["a"], fits["b"]], [[2, -1], [3, 1]], atol=1e-3)
    named = context.from_recordings(lambda p, x: p[0] * x["u"] + p[1] * x["v"], np.ones(2), units).fits
    np.testing.assert_allclose(named["b"], [3, 1], atol=1e-3)
