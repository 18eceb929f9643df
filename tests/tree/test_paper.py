"""The paper's equations, one node at a time, against worked numbers."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from jaxrl_tree import tree
from jaxrl_tree.core.gaussian import Gaussian
from jaxrl_tree.tree import paper
from jaxrl_tree.tree.rule import Lesson, Place, Trial

RULE = tree.Config.paper(1, [-1.0], [1.0], forgetting=0.1, period=3.0).rule
SHARED, ROOT = RULE.root(1, 1)
NODE = ROOT.replace(joint=Gaussian(jnp.array([1.0, 0.0]), jnp.array([[2.0, 0.0], [0.6, 0.8]])))
PLACE = Place(jnp.asarray(False), 2.0, 0.0)


def performing(mean, variance=0.4):
    return NODE.replace(performance=paper.Performance(*jnp.array([10.0, mean, variance])))


def test_the_test_is_students():
    t, freedom = np.meshgrid(np.linspace(-5, 5, 41), [4, 20, 200])
    np.testing.assert_allclose(paper.student_cdf(t, freedom), stats.t.cdf(t, freedom), atol=0.004)
    father, child = performing(1.0), performing(0.1, 0.5)  # 0.3 past the margin, with an error of 0.3
    assert RULE.halts(SHARED, father, child) == pytest.approx(stats.t.cdf(1, 20), abs=1e-3)


def test_the_policy_is_the_conditional_gaussian():
    response = RULE.policy(SHARED, NODE, jnp.array([3.0])).responses  # the covariance is [[4, 1.2], [1.2, 1]]
    assert (response.mean.item(), response.covariance.item()) == pytest.approx((1.2 / 4 * 2, 1 - 1.2**2 / 4))


def test_mass_runs_from_the_worst_reward_to_the_best():
    x = jnp.array([3.0])
    trial = Trial(x, 0, jnp.array([-1.0]), jnp.array(0.25), jnp.array(1.0))
    _, node, lesson = RULE.learn(SHARED, NODE.replace(age=2.0), PLACE, RULE.policy(SHARED, NODE, x), trial)
    np.testing.assert_allclose(lesson.message.point, [3, 0.6 - 0.8], rtol=1e-5)
    assert lesson.message.mass == pytest.approx(0.25, abs=2e-3)
    assert lesson.review and node.age == 0 and node.performance.mean == 0.25


def test_absorbing_gives_the_moments_of_the_weighted_points():
    point = np.array([3.0, 2.0])
    lesson = Lesson(False, message=paper.Deposit(point, 1.0, 1.0))
    node, offset = RULE.absorb(NODE, lesson), point - NODE.joint.mean
    assert (node.mass, node.alpha, RULE.fade(NODE, lesson).alpha) == pytest.approx((10, 1.9, 0.9))
    np.testing.assert_allclose(node.joint.mean, [1.2, 0.2], rtol=1e-5)
    expected = 0.9 * NODE.joint.covariance + 0.09 * np.outer(offset, offset)
    np.testing.assert_allclose(node.joint.covariance, expected, rtol=1e-5)


def test_a_child_grows_or_is_pruned_as_often_as_eq_9_says():
    review = jax.vmap(RULE.review, (None, None, None, None, 0))
    keys = jax.random.split(jax.random.key(0), 20_000)
    prune, _ = review(SHARED, performing(0.0, 0.5), performing(1.3), PLACE, keys)
    _, grow = review(SHARED, performing(0.3, 0.5), performing(0.0), PLACE, keys)
    assert (prune.mean(), grow.mean()) == pytest.approx([stats.t.cdf(1, 20)] * 2, abs=0.015)


def test_a_split_keeps_the_moments_and_the_mass():
    children = RULE.split(SHARED, NODE)
    offset = children.joint.mean[1] - NODE.joint.mean
    np.testing.assert_allclose(children.joint.mean.mean(0), NODE.joint.mean, atol=1e-6)
    np.testing.assert_allclose(
        children.joint.covariance[0] + np.outer(offset, offset), [[4, 1.2], [1.2, 1]], rtol=1e-4
    )
    assert offset @ offset == pytest.approx(0.75 * np.linalg.eigvalsh(NODE.joint.covariance)[1], rel=1e-4)
    assert children.mass.tolist() == [5, 5]
