import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
from scipy import stats

from jaxrl_tree.core import linalg
from jaxrl_tree.core.gaussian import Gaussian


def random_gaussian(n, seed=0):
    rng = np.random.default_rng(seed)
    root = rng.normal(size=(n, 2 * n)) * np.linspace(3, 1, n)[:, None]
    mean, covariance = rng.normal(size=n), root @ root.T / n
    return Gaussian(jnp.asarray(mean), jnp.asarray(np.linalg.cholesky(covariance))), mean, covariance


@pytest.mark.parametrize("n", [1, 3, 40])  # unrolled, looped, and past the size of a library call
def test_kernels_match_lapack(n):
    gaussian, vector, covariance = random_gaussian(n)
    factor = np.linalg.cholesky(covariance)

    @jax.jit
    def ours(g, c):
        return (
            linalg.cholesky(c),
            linalg.solve_lower(g.factor, g.mean),
            linalg.rank_one_factor(g.mean, 0.3),
            g.covariance,
        )

    expected = (
        factor,
        scipy.linalg.solve_triangular(factor, vector, lower=True),
        np.linalg.cholesky(np.eye(n) + 0.3 * np.outer(vector, vector)),
        covariance,
    )
    for got, want in zip(ours(gaussian, covariance), expected, strict=True):
        np.testing.assert_allclose(got, want, atol=2e-4)


def test_conditioning_a_worked_example():
    joint = Gaussian(jnp.zeros(2), jnp.linalg.cholesky(jnp.array([[1, 0.8], [0.8, 1]])))
    given = joint.condition(joint.marginal(1).whiten(jnp.ones(1)))
    assert given.mean[0] == pytest.approx(0.8)
    assert given.covariance[0, 0] == pytest.approx(0.36)
    assert given.log_prob(given.mean) == pytest.approx(-0.4081, abs=1e-4)


@pytest.mark.parametrize("seed", range(5))
def test_density_split_and_absorb_match_their_definitions(seed):
    gaussian, mean, covariance = random_gaussian(4, seed)
    point = mean + 1

    @jax.jit
    def ours(g):
        halves, grown = g.split(g.principal_axis()), g.absorb(point, jnp.array(0.2))
        return g.log_prob(point), halves.mean, halves.covariance, grown.mean, grown.covariance

    density, centres, spreads, new_mean, new_covariance = map(np.asarray, ours(gaussian))
    assert density == pytest.approx(stats.multivariate_normal(mean, covariance).logpdf(point), abs=1e-4)
    offset = centres[1] - mean
    np.testing.assert_allclose(centres.mean(0), mean, atol=1e-5)
    np.testing.assert_allclose(spreads[0] + np.outer(offset, offset), covariance, atol=1e-4)
    assert offset @ offset == pytest.approx(0.75 * np.linalg.eigvalsh(covariance)[-1], rel=1e-2)
    np.testing.assert_allclose(new_mean, mean + 0.2, atol=1e-5)
    np.testing.assert_allclose(new_covariance, 0.8 * (covariance + 0.2), atol=1e-4)


def test_a_factor_survives_100_000_collinear_points():
    def absorb(gaussian, x):
        return gaussian.absorb(jnp.array([x, 2 * x]), jnp.array(1e-4)), None

    xs = jax.random.uniform(jax.random.key(0), (100_000,), minval=-1)
    joint, _ = jax.lax.scan(absorb, Gaussian(jnp.zeros(2), jnp.eye(2)), xs)
    assert (np.diag(joint.factor) > 0).all()
    assert joint.condition(joint.marginal(1).whiten(jnp.array([0.5]))).mean[0] == pytest.approx(1, abs=0.01)
