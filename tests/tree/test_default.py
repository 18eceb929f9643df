"""The default rule's equations, one node at a time, against worked numbers and SciPy."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import integrate, stats

from jaxrl_tree import tree
from jaxrl_tree.core.gaussian import Gaussian
from jaxrl_tree.core.pytree import take
from jaxrl_tree.tree.default import cells, experts, tails
from tests import seeds

RULE = tree.Config.create(1, [-1.0], [1.0]).rule
TEAM = experts.fresh(1, 1, jnp.zeros(()), jnp.ones(()))
EXPERT = take(TEAM, 2).replace(noise=jnp.array([[0.1]]))
CENTRE = jnp.zeros(1)


def test_the_leader_is_judged_with_caution_and_shares_fall_with_the_gap():
    """Standard errors of 0.1, but 1 for the expert with the best value. No gain is left."""
    team = TEAM.replace(
        value=jnp.array([1.0, 0.9, 0.8, 1.2]),
        memory=jnp.array([99.0, 99, 99, 0]),
        gain=jnp.zeros(4),
        trials=jnp.full(4, 1e9),
    )
    standing = experts.rank(RULE.replace(tolerance=0.0, exploration=0.0), 1.0, team, CENTRE)
    odds = np.array([1, 2.0**-4, 5.0**-4, 1])
    assert standing.best == 0
    np.testing.assert_allclose(standing.shares, odds / odds.sum(), rtol=1e-3)


def test_an_untried_expert_is_tried_whatever_its_value():
    team = TEAM.replace(value=jnp.array([0.0, -1e4, -1e4, -1e4]), trials=jnp.array([1e9, 0, 1e9, 1e9]))
    shares = experts.rank(RULE.replace(exploration=0.04), 1.0, team, CENTRE).shares
    np.testing.assert_allclose(shares, [0.49, 0.49, 0.01, 0.01], atol=1e-4)


def test_a_value_is_the_plain_mean_until_its_window_is_full():
    expert, rewards = EXPERT, [3.0, -1.0, 40.0, 0.0]
    for reward in rewards:
        expert, _ = experts.appraise(expert, 0.0, CENTRE, reward - expert.value, 1.0)
    assert expert.value == pytest.approx(np.mean(rewards))
    assert experts.appraise(EXPERT, 4.0, CENTRE, 3.0, 1.0)[1] == pytest.approx(3 / np.sqrt((1 + 9) / 2 + 4))


def test_the_mean_step_is_the_natural_gradient():
    """For the advantage 2 y - 30 y^2 and noise s, s^2 d/db is 2 s^2, and the step of log s is -30 s^2."""
    z, weights = np.polynomial.hermite_e.hermegauss(9)
    y, u, start = 0.1 * z, jnp.array([0.5]), EXPERT.replace(mean=jnp.zeros(1), gain=jnp.array(0.0004))
    climb = functools.partial(experts.climb, RULE, start, u)
    after = jax.vmap(climb, (0, 0, None))(z[:, None], 2 * y - 30 * y**2, 1.0)
    after = jax.tree.map(np.asarray, after)
    rate, mean = float(RULE.learning_rate) * 0.02, functools.partial(np.average, weights=weights)
    assert mean(after.mean[:, 0]) == pytest.approx(rate * 2 * 0.1**2, rel=1e-3)
    assert mean(after.slope[:, 0, 0]) == pytest.approx(rate * 2 * 0.1**2 * 0.5, rel=1e-3)
    assert mean(np.log(after.noise[:, 0, 0] / 0.1)) == pytest.approx(
        -experts.NOISE_RATE * rate * 30 * 0.1**2, rel=0.01
    )


@pytest.mark.parametrize("signal", [0.0, 0.7])
def test_the_gain_falls_as_one_over_n_under_noise_and_holds_under_signal(signal):
    def step(expert, draws):
        advantage = signal * draws[0] + (1 - signal**2) ** 0.5 * draws[1]
        return experts.adapt(expert, CENTRE, draws[:1], advantage, 1.0), None

    draws = jax.random.normal(seeds.key(), (32, 10_000, 2))
    gain = np.median(jax.vmap(lambda draws: jax.lax.scan(step, EXPERT, draws)[0].gain)(draws))
    falling = 1 / (experts.FALL * experts.FORGETTING * 10_000)
    assert gain > 0.7 if signal else 0.99 * falling < gain < 3 * falling


def test_the_bayes_factor_is_the_integral_that_it_stands_for():
    exposure, totals, squares = np.array([500.0, 300, 200]), np.array([-9.0, -2, -14]), 30.0
    shares = exposure / exposure.sum()

    def evidence(spread):
        deviations = np.sqrt(shares * squares + (spread * shares) ** 2)
        return integrate.quad(
            lambda mean: stats.norm.pdf(totals, mean * shares, deviations).prod(), -200, 200, points=[-25]
        )[0]

    expected = np.log(evidence(totals.sum()) / evidence(0))
    assert tails.dependence(exposure[None], totals[None], squares)[0] == pytest.approx(expected, abs=1e-3)
    assert tails.dependence(np.array([[0, 900.0]]), np.array([[0, -25.0]]), squares)[0] == pytest.approx(
        0, abs=1e-4
    )


@pytest.mark.parametrize(
    ("tail", "believed"),
    [
        (lambda y, die: 0 * y, False),
        (lambda y, die: -1000 * (die < 0.02 * (y > 0)), True),
        (lambda y, die: -1000 * (1 + y) * (die < 0.01), True),
        (lambda y, die: -1000 * (die < 0.01), False),
        (lambda y, die: 1000 * (y > 0) * ((die < 0.01) * 1.0 - (die > 0.99)), False),
        (lambda y, die: 1000 * (die == die.max()), False),
    ],
    ids=["none", "likelier", "larger", "independent", "symmetric", "once"],
)
def test_only_a_one_sided_tail_that_depends_on_the_response_is_believed(tail, believed):
    def step(seen, given):
        time, residual, y = given
        seen = seen.observe(residual, jnp.asarray(False), y[None], CENTRE, 1.0, time.astype(float))
        return seen.reconsider(time % len(tails.LEVELS)), None

    rng = seeds.rng()
    y, die = rng.uniform(-1, 1, 30_000), rng.random(30_000)
    given = jnp.arange(len(y)), jnp.asarray(rng.normal(size=len(y)) + tail(y, die)), jnp.asarray(y)
    bound = jax.lax.scan(step, tails.Tails.blank(1), given)[0].bound
    assert bound > 2000 if believed else 4 < bound < 50


def test_a_refit_gives_the_moments_of_the_window_and_the_prior():
    us = seeds.rng().normal(size=(30, 2)) @ [[1, 0.5], [0, 0.7]] + 0.4
    window = functools.reduce(cells.Window.add, us, cells.Window.blank(2))
    cell = cells.Cell.blank(2).replace(memory=7.0)  # with dx + 1, a prior of 10 points from N(0, I)
    cell, frame = cells.refit(cell, window, Gaussian(jnp.zeros(2), jnp.eye(2)), jnp.int32(80))
    mean = us.sum(0) / 40
    np.testing.assert_allclose(frame.mean, mean, rtol=1e-5)
    np.testing.assert_allclose(
        frame.covariance, (us.T @ us + 10 * np.eye(2)) / 40 - np.outer(mean, mean), atol=1e-5
    )
    assert (cell.visits, cell.traffic(jnp.int32(90)), cell.traffic(jnp.int32(1080))) == pytest.approx(
        (30, 1 / 20, 1e-3)
    )


@pytest.mark.parametrize(
    ("misfit", "axis"),
    [
        (lambda u: 0 * u[:, 0], None),
        (lambda u: 1 - (u @ [0.6, 0.8]) ** 2, [0.6, 0.8]),
        (lambda u: np.sin(5 * u[:, 1]), [0, 1]),
    ],
    ids=["noise", "curved", "wavy"],
)
def test_a_leaf_splits_across_its_misfit_and_not_for_noise(misfit, axis):
    rng = seeds.rng()
    us = rng.uniform(-(3**0.5), 3**0.5, (4000, 2))

    def add(evidence, given):
        return evidence.add(given[0], 0, given[1], 1.0, evidence.distinct), None

    evidence = jax.lax.scan(add, cells.Evidence.blank(2), (us, rng.normal(size=4000) + misfit(us)))[0]
    assert cells.misfits(cells.Cell.blank(2), evidence, 1.0, 0.0) == (axis is not None)
    if axis:
        assert (
            abs(
                cells.cut(jnp.zeros((2, 2)), evidence, Gaussian(jnp.zeros(2), jnp.eye(2)))[1] @ np.array(axis)
            )
            > 0.97
        )


def test_splitting_and_merging_change_no_response_and_no_value():
    rng, (shared, root) = seeds.rng(), RULE.root(2, 2)
    team = root.experts.replace(slope=rng.normal(size=(4, 2, 2)), value_slope=rng.normal(size=(4, 2)))
    root, x = root.replace(experts=team), jnp.array([0.2, -0.3])
    gate, children = RULE.split(shared, root)
    left, right = (take(children, side) for side in (0, 1))
    assert [gate @ jnp.append(child.stimulus.mean, 1) > 0 for child in (left, right)] == [False, True]
    before = RULE.policy(shared, root, x)
    for node in left, right, RULE.merge(shared, root, left, right):
        after = RULE.policy(shared, node, x)
        np.testing.assert_allclose(after.responses.mean, before.responses.mean, atol=1e-5)
        np.testing.assert_allclose(after.values, before.values, atol=1e-5)
    apart = right.replace(experts=right.experts.replace(mean=right.experts.mean + 0.5))
    assert RULE.merge_cost(shared, left, right, root) < 1e-3 < 1 < RULE.merge_cost(shared, left, apart, root)
