"""Pytrees as flat vectors of floats."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, PyTree


def is_key(leaf: Any) -> bool:
    """Whether a leaf is a typed random key."""
    return hasattr(leaf, "dtype") and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def is_continuous(leaf: Any) -> bool:
    """Whether a leaf has a derivative: counters, flags and keys do not."""
    return jax.dtypes.issubdtype(getattr(leaf, "dtype", None) or jnp.asarray(leaf).dtype, jnp.floating)


def ravel(tree: PyTree, *, discrete: bool = False) -> Float[Array, " n"]:
    """The continuous leaves, end to end. With `discrete`, integers and flags are taken too, as floats."""
    leaves = [x for x in jax.tree.leaves(tree) if is_continuous(x) or (discrete and not is_key(x))]
    return jnp.concatenate([jnp.zeros(0), *(jnp.asarray(x).astype(float).ravel() for x in leaves)])


def unravel(flat: Float[Array, "*batch n"], like: PyTree, rest: Callable[[Any], Any] = lambda x: x) -> PyTree:
    """The inverse of `ravel`, after any batch axes. Each other leaf of `like` becomes `rest` of itself."""
    sizes = [math.prod(x.shape) for x in jax.tree.leaves(like) if is_continuous(x)]
    parts = iter(lax.split(flat, sizes, flat.ndim - 1))

    def fill(leaf: Any) -> Any:
        if not is_continuous(leaf):
            return rest(leaf)
        return next(parts).reshape(flat.shape[:-1] + leaf.shape).astype(leaf.dtype)

    return jax.tree.map(fill, like)
