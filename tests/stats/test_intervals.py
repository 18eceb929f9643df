import numpy as np
import pytest
import scipy.stats

from jaxrl_tree import stats

REPEATS = 600  # a coverage of 0.9 is then known to 0.012


def coverage(estimate, truth):
    return np.mean((estimate.low <= truth) & (truth <= estimate.high))


@pytest.mark.parametrize("seeds", [5, 16])
@pytest.mark.parametrize("summary", [stats.mean, stats.iqm])
def test_intervals_cover_at_their_stated_rate(summary, seeds):
    values = np.random.default_rng(0).normal(3, 2, (seeds, REPEATS))
    assert coverage(summary(values, confidence=0.9), 3) == pytest.approx(0.9, abs=0.04)


def test_intervals_cover_when_half_the_values_sit_on_a_bound():
    values = np.minimum(np.random.default_rng(1).normal(size=(32, REPEATS)), 0)
    assert coverage(stats.mean(values, confidence=0.9), -((2 * np.pi) ** -0.5)) == pytest.approx(
        0.9, abs=0.04
    )


@pytest.mark.parametrize(("ratio", "truth"), [(False, 0.1), (True, 1.01)])
def test_pairing_covers_and_cancels_what_the_seeds_share(ratio, truth):
    shared, own = np.random.default_rng(2).normal(size=(2, 16, REPEATS))
    estimate = stats.paired(10.1 + shared + 0.05 * own, 10 + shared, ratio=ratio, confidence=0.9)
    assert coverage(estimate, truth) == pytest.approx(0.9, abs=0.04)
    assert (estimate.low > ratio).all()


def test_values_agree_with_scipy():
    values = np.random.default_rng(3).normal(size=(3, 18))
    np.testing.assert_allclose(stats.iqm(values, axis=1).value, scipy.stats.trim_mean(values, 0.25, 1))
    student = scipy.stats.ttest_1samp(values[0], 0).confidence_interval()
    assert np.diff(stats.mean(values[0])[1:]) == pytest.approx(np.diff(student), rel=0.05)


@pytest.mark.parametrize("wins", [0, 1, 9, 15, 16])
def test_yes_no_outcomes_get_clopper_and_pearsons_interval(wins):
    exact = scipy.stats.binomtest(wins, 16).proportion_ci()
    np.testing.assert_allclose(stats.mean(np.arange(16) < wins), [wins / 16, *exact], atol=1e-9)
    assert f"{stats.mean([2] * 16):.1f}" == "2.0 [1.6, 2.0]"


@pytest.mark.parametrize("seeds", [5, 16, 100])
@pytest.mark.parametrize("rate", [0.02, 0.5, 0.9])
def test_intervals_hold_their_rate_on_yes_no_and_nearly_constant_outcomes(seeds, rate):
    rng = np.random.default_rng(4)
    wins, others = rng.random((2, seeds, REPEATS)) < np.array([rate, 0.8])[:, None, None]
    found = stats.mean(wins)
    assert coverage(found, rate) >= 0.93 and found.low.min() >= 0 and found.high.max() <= 1
    assert coverage(stats.iqm(wins), np.clip(2 * rate - 0.5, 0, 1)) >= 0.93
    assert coverage(stats.paired(wins, others), rate - 0.8) >= 0.93
    assert coverage(stats.mean(500 - 300 * (wins & ~others)), 500 - 60 * rate) >= 0.93
    rough = 0.01 + 0.98 * wins + rng.uniform(-0.005, 0.005, wins.shape)
    assert coverage(stats.mean(rough, bounds=(0, 1)), 0.01 + 0.98 * rate) >= 0.93


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: stats.mean([1.0]), "at least 2 seeds"),
        (lambda: stats.iqm([1, np.nan, 2]), r"nan at index \[1\]"),
        (lambda: stats.paired([1, 2], [1, 2, 3]), r"\(2,\).*\(3,\)"),
        (lambda: stats.mean(np.ma.array([1, 2, 3], mask=[0, 1, 0])), r"nan at index \[1\]"),
        (lambda: stats.mean([1, 2], bounds=(0, 1)), "outside the bounds"),
        (lambda: stats.mean([1, 2], confidence=95), "confidence"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
