"""Every model that the paper on contexts names, as a `context.Family`.

Each takes a key, which draws its static weights. Parameters and inputs are uniform on [-1, 1].
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.tree_util import Partial
from jaxtyping import Array, Float, PRNGKeyArray

from jaxrl_tree.context import Family
from jaxrl_tree.core.linalg import matvec


def mlp(key: PRNGKeyArray, hidden: int = 4) -> Family:
    """The paper's experiment: a 4-`hidden`-4 network whose hidden biases are the context."""
    first, second = jax.random.normal(key, (2, hidden, 4))
    return Family(Partial(_mlp, first / 2, second.T / hidden**0.5), _uniform(hidden), _uniform(4))


def all_weights(key: PRNGKeyArray) -> Family:
    """All 40 weights and biases of a 4-4-4 network, which the paper tried first and gave up on."""
    return Family(_all_weights, _uniform(40), _uniform(4))


def quadratic(key: PRNGKeyArray) -> Family:
    """Prokhorov's a x1^2 + b x2^2 + c x1 x2 + d x1 + e x2 + f, with one output."""
    return Family(_quadratic, _uniform(6), _uniform(2))


def rbf(key: PRNGKeyArray) -> Family:
    """A 4-8-4 Gaussian network whose eight log inverse widths are the context."""
    centre_key, weight_key = jax.random.split(key)
    centres = jax.random.uniform(centre_key, (8, 4), minval=-1)
    weights = jax.random.normal(weight_key, (4, 8)) / 8**0.5
    return Family(Partial(_rbf, centres, weights), _uniform(8), _uniform(4))


def fuzzy(key: PRNGKeyArray) -> Family:
    """A first-order Takagi-Sugeno network with 2 inputs, 4 rules and 2 outputs.

    The context shifts the centres of the rules' Gaussian memberships, which start at the corners of a square.
    """
    return Family(Partial(_fuzzy, jax.random.normal(key, (2, 4, 3)) / 3**0.5), _uniform(8), _uniform(2))


def _changed(make: Callable[[PRNGKeyArray], Family], **changes: float) -> Callable[[PRNGKeyArray], Family]:
    return lambda key: make(key).replace(**changes)


FAMILIES: dict[str, Callable[[PRNGKeyArray], Family]] = {
    "paper": mlp,
    "quadratic": quadratic,
    "rbf": rbf,
    "fuzzy": fuzzy,
    "noisy": _changed(mlp, noise=0.05),
    "outliers": _changed(mlp, noise=0.05, outliers=0.05, outlier_noise=1.0),
    "drifting": _changed(mlp, noise=0.05, drift=1.0),
    "40 biases": functools.partial(mlp, hidden=40),
    "all weights": all_weights,
}


def structured(key: PRNGKeyArray, family: Family, kind: str) -> Family:
    """One of these families, with contexts that a memory can learn.

    Args:
        key: draws the structure.
        family: any family above.
        kind: "recurring" has 8 contexts, "clusters" adds N(0, 0.1^2) to those, "manifold" is a curved
            two-dimensional sheet, and "uniform" changes nothing.
    """
    centre_key, sheet_key = jax.random.split(key)
    centres = jax.vmap(family.context)(jax.random.split(centre_key, 8))
    directions = 1.5 * jax.random.normal(sheet_key, (centres.shape[1], 2))
    kinds = {
        "recurring": Partial(_clusters, centres, 0.0),
        "clusters": Partial(_clusters, centres, 0.1),
        "manifold": Partial(_manifold, directions, jnp.pi * centres[0]),
        "uniform": family.params,
    }
    if kind not in kinds:
        raise ValueError(f"kind must be one of {list(kinds)}, got {kind!r}")
    return family.replace(params=kinds[kind])


@functools.cache  # the same function each time, so that families of one shape share their compiled programs
def _uniform(size: int) -> Callable[[PRNGKeyArray], Array]:
    return lambda key: jax.random.uniform(key, (size,), minval=-1)


def _clusters(centres: Float[Array, "k n"], width: float, key: PRNGKeyArray) -> Float[Array, " n"]:
    draws = jax.random.normal(key, (sum(centres.shape),))
    return centres[jnp.argmax(draws[: len(centres)])] + width * draws[len(centres) :]


def _manifold(directions: Float[Array, "n 2"], phase: Array, key: PRNGKeyArray) -> Float[Array, " n"]:
    return 0.8 * jnp.sin(matvec(directions, _uniform(2)(key)) + phase)


def _mlp(first: Array, second: Array, biases: Array, x: Array) -> Array:
    return matvec(second, jnp.tanh(matvec(first, x) + biases))


def _all_weights(p: Array, x: Array) -> Array:
    return _mlp(p[:16].reshape(4, 4), p[20:36].reshape(4, 4), p[16:20], x) + p[36:]


def _quadratic(p: Array, x: Array) -> Array:
    return (p * jnp.stack([x[0] ** 2, x[1] ** 2, x[0] * x[1], x[0], x[1], jnp.ones(())])).sum()


def _rbf(centres: Array, weights: Array, p: Array, x: Array) -> Array:
    return matvec(weights, jnp.exp(-0.5 * jnp.exp(p) * ((x[None] - centres) ** 2).sum(-1)))


def _fuzzy(consequents: Float[Array, "outputs rules 3"], p: Array, x: Array) -> Array:
    centres = 0.5 * jnp.array([[-1.0, -1], [-1, 1], [1, -1], [1, 1]]) + 0.3 * p.reshape(4, 2)
    firing = jax.nn.softmax(-((x[None] - centres) ** 2).sum(-1) / (2 * 0.5**2))
    return matvec(matvec(consequents, jnp.append(x, 1.0)), firing)
