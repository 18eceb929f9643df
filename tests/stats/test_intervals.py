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
    assert f"{stats.mean([2, 2, 2]):.1f}" == "2.0 [2.0, 2.0]"


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: stats.mean([1.0]), "at least 2 seeds"),
        (lambda: stats.iqm([1, np.nan, 2]), r"nan at index \[1\]"),
        (lambda: stats.paired([1, 2], [1, 2, 3]), r"\(2,\).*\(3,\)"),
        (lambda: stats.mean([1, 2], confidence=95), "confidence"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
