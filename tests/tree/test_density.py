import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from jaxrl_tree.tree import density
from tests import seeds

CENTRES = np.array([[-3.0, 0, 1], [3, 1, 0], [0, 5, -2], [1, -4, 4]])


@jax.jit
def filled(points):
    return jax.lax.scan(lambda tree, p: (density.insert(tree, p), None), density.init(3, 4, 128), points)[0]


def clusters(seed, count=400, centres=CENTRES):
    rng = seeds.rng(seed)
    return centres[rng.integers(len(centres), size=count)] + 0.2 * rng.normal(size=(count, 3))


@pytest.mark.parametrize("seed", range(5))
def test_each_cluster_gets_a_leaf(seed):
    tree = filled(clusters(seed))
    leaves = np.asarray(tree.is_leaf)
    distances = np.linalg.norm(tree.nodes.mean[leaves][:, None] - CENTRES, axis=-1)
    assert sorted(distances.argmin(1)) == [0, 1, 2, 3] and distances.min(1).max() < 0.15
    np.testing.assert_allclose(np.trace(tree.nodes.covariance[leaves], axis1=1, axis2=2), 0.12, rtol=0.6)
    assert tree.share[leaves].sum() == pytest.approx(1)


def test_the_density_is_that_of_scipys_mixture():
    tree, point = filled(clusters(0)), CENTRES[1] + 0.3
    parts = zip(
        *(np.asarray(x[tree.is_leaf]) for x in (tree.share, tree.nodes.mean, tree.nodes.covariance)),
        strict=True,
    )
    expected = sum(
        share * stats.multivariate_normal(mean, covariance).pdf(point) for share, mean, covariance in parts
    )
    assert density.log_prob(tree, point) == pytest.approx(np.log(expected), abs=1e-4)


def test_old_points_make_way_and_bad_ones_are_left_out():
    points = np.concatenate([clusters(0, 200), clusters(1, 200, CENTRES + 50)])
    points[::10, 1] = np.nan
    tree = filled(points)
    assert tree.inserted == 360 and (tree.nodes.mean[tree.count > 0] > 40).all()


def test_equal_points_make_one_sound_leaf():
    tree = filled(np.tile(CENTRES[0], (400, 1)))
    assert tree.is_leaf.sum() == 1 and jnp.isfinite(tree.nodes.factor).all()
    np.testing.assert_allclose(tree.nodes.mean[0], CENTRES[0], atol=1e-5)


def test_search_finds_the_leaf_that_explains_a_point():
    tree = filled(clusters(0))
    found = jax.vmap(lambda point: density.search(tree, lambda node: node.log_prob(point), 2))(CENTRES)
    assert ((found > -jnp.inf).sum(1) == 2).all()
    np.testing.assert_allclose(tree.nodes.mean[found.argmax(1)], CENTRES, atol=0.15)


def test_limits_and_shapes():
    with pytest.raises(ValueError, match="expected at most"):
        density.init(512, leaves=1024)
    with pytest.raises(ValueError, match=r"point has shape \(2,\), expected \(3,\)"):
        density.insert(density.init(3), [0.0, 1.0])
