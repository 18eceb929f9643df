"""Work on the used rows of fixed-size arrays only, in place, with primitives that fit in one kernel."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float

from jaxrl_tree.core import linalg

T = TypeVar("T")


def row(table: T, index: Any) -> T:
    """One row of every leaf."""
    return jax.tree.map(lambda x: linalg.take(x, index, 0), table)


def put(table: T, index: Any, value: Any) -> T:
    """`table` with one row of every leaf replaced."""

    def write(x: Array, new: ArrayLike) -> Array:
        new = jnp.asarray(new, x.dtype)
        return lax.dynamic_update_index_in_dim(x, new, index, 0, allow_negative_indices=False)

    return jax.tree.map(write, table, value)


def each(chosen: Bool[Array, " n"], body: Callable[[Array, T], T], carry: T) -> T:
    """`carry = body(i, carry)` for each chosen i, in order."""

    def visit(state: tuple[Array, T]) -> tuple[Array, T]:
        left, carry = state
        index = jnp.argmax(left).astype(jnp.int32)
        return put(left, index, False), body(index, carry)

    return lax.while_loop(lambda state: state[0].any(), visit, (chosen, carry))[1]


def when(condition: Bool[Array, ""], body: Callable[[T], T], carry: T) -> T:
    """`body(carry)` if the condition holds. Unlike `lax.cond` it is skipped under `vmap` if it holds for none."""
    return lax.while_loop(lambda s: s[0], lambda s: (jnp.asarray(False), body(s[1])), (condition, carry))[1]


def rank(keys: Float[Array, " n"]) -> Array:
    """Each entry's place from the largest down, without a sort; ties go to the first."""
    index = jnp.arange(len(keys))
    ahead = (keys[None, :] > keys[:, None]) | (
        (keys[None, :] == keys[:, None]) & (index[None, :] < index[:, None])
    )
    return ahead.sum(1, dtype=jnp.int32)
