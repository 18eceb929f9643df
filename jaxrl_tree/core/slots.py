"""Work on the used rows of fixed-size arrays only, in place, with primitives that fit in one kernel."""

from collections.abc import Callable
from typing import TypeVar

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxrl_tree.core import masked

T = TypeVar("T")


def each(chosen: Bool[Array, " n"], body: Callable[[Array, T], T], carry: T) -> T:
    """`carry = body(i, carry)` for each chosen i, in order."""

    def visit(state: tuple[Array, T]) -> tuple[Array, T]:
        left, carry = state
        index = jnp.argmax(left).astype(jnp.int32)
        return left & (jnp.arange(len(left)) != index), body(index, carry)

    return lax.while_loop(lambda state: state[0].any(), visit, (chosen, carry))[1]


def once(condition: Bool[Array, ""], body: Callable[[T], T], carry: T) -> T:
    """`body(carry)` in place, if the condition holds. Unlike in `masked.when`, it need not mask itself."""
    return lax.while_loop(lambda s: s[0], lambda s: (jnp.asarray(False), body(s[1])), (condition, carry))[1]


def rank(keys: Float[Array, " n"]) -> Int[Array, " n"]:
    """Each entry's place from the largest down, without a sort. Ties go to the first."""
    index = jnp.arange(len(keys))

    def count(i: Array, places: Array) -> Array:
        key = masked.read(keys, i)
        return places + ((key > keys) | ((key == keys) & (i < index))).astype(jnp.int32)

    return each(keys > -jnp.inf, count, jnp.zeros(len(keys), jnp.int32))
