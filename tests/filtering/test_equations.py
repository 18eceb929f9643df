"""Each equation on its own, against filterpy, SciPy or a worked number."""

import jax.numpy as jnp
import numpy as np
import pytest
from filterpy import kalman as peer
from scipy import linalg, stats

from jaxrl_tree.filtering import adaptation, gaussian_sum, kalman, two_stage
from jaxrl_tree.filtering.bank import Bank, Spawn, Verdict
from tests import seeds


@pytest.mark.parametrize("outputs", [1, 3, 10])
def test_predict_and_update_are_filterpys(outputs):
    rng = seeds.rng(outputs)
    mean, (root, transition), h = (
        rng.normal(size=4),
        rng.normal(size=(2, 4, 4)),
        rng.normal(size=(outputs, 4)),
    )
    process, noise, y = rng.uniform(0.1, 1, 4), rng.uniform(0.5, 1, outputs), rng.normal(size=outputs)
    m, p = peer.predict(mean, root @ root.T, transition, np.diag(process))
    prior = kalman.predict(
        kalman.Moments(*map(jnp.asarray, (mean, root @ root.T))),
        jnp.asarray(process),
        jnp.asarray(transition),
    )
    np.testing.assert_allclose(prior.covariance, p, atol=1e-4)

    projection, innovation = kalman.Projection(jnp.asarray(h), h @ prior.covariance), jnp.asarray(y - h @ m)
    reading = kalman.correction(projection, innovation, jnp.asarray(noise))
    posterior = kalman.update(prior, reading)
    for found, expected in zip(
        (posterior.mean, posterior.covariance), peer.update(m, p, y, np.diag(noise), h), strict=True
    ):
        np.testing.assert_allclose(found, expected, atol=2e-3)
    density = stats.multivariate_t(h @ m, h @ p @ h.T + np.diag(noise), df=5).logpdf(y)
    assert kalman.student(reading.distance, reading.pivots, outputs, 5.0) == pytest.approx(density, abs=5e-3)
    np.testing.assert_allclose(
        projection.predict(0.5).variance, np.diag(h @ (p + 0.5 * np.eye(4)) @ h.T), rtol=1e-4
    )


def test_the_steady_gain_is_riccatis():
    p = linalg.solve_discrete_are([[1]], [[1]], [[0.3**2]], [[2.0**2]]).item()
    assert two_stage.steady_gain(0.3, 2.0) == pytest.approx(p / (p + 4))


def test_a_filtered_state_knows_what_another_context_would_have_made_of_it():
    first = two_stage.Filtered.of(jnp.array([1.0, 1.0]), jnp.zeros(1))
    prior = two_stage.predict(first, lambda c, s: 0.5 * s + 2 * c, jnp.ones(1))
    filtered = two_stage.update(prior, jnp.array([4.5, jnp.nan]), jnp.full(2, 0.25))
    assert filtered.state.tolist() == [3, 2.5]
    assert filtered.at(jnp.array([3.0])).tolist() == [0.75 * 6.5 + 0.25 * 4.5, 6.5]


def test_sensor_noise_settles_near_what_was_not_declared():
    extra = np.zeros(200)
    for innovation in 0.5 * seeds.rng().normal(size=(400, 200)):
        extra = adaptation.sensor_noise(extra, 0.04 + extra, innovation, 0.04 + extra, True)
    assert 0.04 + extra.mean() == pytest.approx(0.25 / 1.1, rel=0.1)


def test_only_a_steady_score_is_a_trend():
    sums = jnp.zeros(1), jnp.zeros(1)
    for step in range(60):
        (steady, trending), (swinging, calm) = map(adaptation.trend, sums, (0.8, 0.8 * (-1) ** step))
        sums = steady, swinging
    assert (trending, calm) == pytest.approx((8**2 * 0.19 - 6, 0), abs=0.05)


def test_process_noise_fades_keeps_part_of_a_burst_and_covers_a_trend():
    cases = (0.1, 0, 0, 1, 1), (0.1, 0, 0, 50, 1), (0, 0.4, 0, 1, 1), (0, 0, 5, 1, 0.5), (0, 50, 0, 1, 1)
    assert [adaptation.process_noise(*case) for case in cases] == pytest.approx([0.09, 0.2, 0.1, 0.1, 1])


def test_a_mixture_keeps_its_best_and_drops_the_negligible():
    log_weight, places = jnp.log(jnp.array([2, 6, 1, 1e-6])), jnp.array([1, 0, 2, 3])
    np.testing.assert_allclose(
        np.exp(gaussian_sum.reduce(log_weight, places, 2)), [0.25, 0.75, 0, 0], rtol=1e-5
    )
    assert gaussian_sum.reduce(log_weight, places, 4)[3] == -np.inf
    assert [gaussian_sum.width(20, jnp.array(age)) for age in (0, 3, 24, 25)] == [20, 5, 2, 1]


def test_a_bank_weighs_its_hypotheses_by_bayes_rule():
    """A hypothesis is a fixed mean. The first reading starts a novel one at 0, and a known one at 1."""

    def observe(bank, y):
        def update(mean, last):
            return mean, Verdict.none().replace(evidence=-((y - mean[0]) ** 2) / 2)

        known = jnp.array([0.0, 0.25]), lambda i: i.astype(float)[None]
        return bank.observe(
            update, lambda leader: Spawn((leader.hypothesis, 0.0), (jnp.zeros(1), 0.75), *known)
        )

    bank = observe(observe(Bank.start(jnp.zeros(1), known=1), 2.0), 0.0)
    share = 0.25 * np.exp(-1) / (0.25 * np.exp(-1) + 0.75 * np.exp(-2))
    assert bank.expectation(lambda mean: (mean[0], 3 - mean[0])) == pytest.approx(
        (share, 3 - share), rel=1e-5
    )
    assert bank.leader.novel == (share < 0.5)
