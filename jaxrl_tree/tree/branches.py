"""The shape of a binary tree that grows and is pruned within fixed arrays.

Node 0 is the root, and siblings sit side by side. Every change writes a few rows, whatever the capacity, and
takes a `where` flag in the manner of `core.masked`.
"""

from collections.abc import Callable
from typing import TypeVar

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int

from jaxrl_tree.core.pytree import Struct
from jaxrl_tree.core.xla import masked
from jaxrl_tree.core.xla.masked import read, write

T = TypeVar("T")
Index = Int[Array, ""]
Flag = Bool[Array, ""]

MAX_LEVEL = 96  # a slowly moving stimulus grows a chain, so a branch may run far deeper than a full tree


class Branches(Struct):
    """Who is whose child.

    Attributes:
        child: the left child, or 0 at a leaf. The right child is next to it.
        parent: -1 at the root.
        level: 0 at the root.
        leaves: how many leaves lie under each node.
        free: a stack of unused sibling pairs. A pair's former descendants join it when the pair is reused.
        spare: the height of that stack.
    """

    child: Int[Array, " nodes"]
    parent: Int[Array, " nodes"]
    level: Int[Array, " nodes"]
    leaves: Int[Array, " nodes"]
    free: Int[Array, " pairs"]
    spare: Int[Array, ""]

    @classmethod
    def root(cls, depth: int) -> "Branches":
        """A lone root, with room for a full tree of this depth."""
        pairs = 2**depth - 1
        zeros = jnp.zeros(2 * pairs + 1, jnp.int32)
        free = jnp.maximum(2 * (pairs - jnp.arange(pairs + 1, dtype=jnp.int32)) - 1, 0)
        return cls(zeros, zeros - 1, jnp.zeros_like(zeros), zeros + 1, free, jnp.int32(pairs))

    @property
    def max_level(self) -> int:
        """No node lies deeper."""
        return min(self.child.shape[-1] // 2, MAX_LEVEL)

    def has_room(self, leaf: Index) -> Flag:
        """Whether this leaf can be split."""
        return (self.spare > 0) & (read(self.level, leaf) < self.max_level)

    def climb(self, node: Index, visit: Callable[[Index, Flag, T], T], carry: T, where: Flag) -> T:
        """Call `visit(index, active, carry)` on `node` and then on each of its ancestors."""

        def step(at: tuple[Index, T]) -> tuple[Index, T]:
            node, carry = at
            index = jnp.maximum(node, 0)
            return read(self.parent, index), visit(index, node >= 0, carry)

        start = jnp.where(where, node, -1), carry
        return masked.walk(lambda at: at[0] >= 0, step, start, self.max_level + 1)[1]

    def add_up(self, totals: Array, node: Index, amount: Array | int, where: Flag) -> Array:
        """Add `amount` to the entries of `node` and its ancestors."""
        return self.climb(node, lambda i, on, t: write(t, read(t, i) + amount, i, where=on), totals, where)

    def split(self, leaf: Index, where: Flag) -> tuple["Branches", Index]:
        """Give a leaf that `has_room` two children; also return the left one."""
        spare = self.spare - where
        left = read(self.free, spare)
        out, level = self.replace(spare=spare), read(self.level, leaf) + 1
        for node in left, left + 1:
            out = out._release(node, where)
            out = write(out, Branches(None, leaf, level, 1, None, None), node, where=where)  # type: ignore[arg-type]
        child = write(out.child, left, leaf, where=where)
        return out.replace(child=child, leaves=out.add_up(out.leaves, leaf, 1, where)), left

    def prune(self, node: Index, where: Flag) -> "Branches":
        """Make `node` a leaf."""
        leaves = self.add_up(self.leaves, node, 1 - read(self.leaves, node), where)
        return self._release(node, where).replace(leaves=leaves)

    def _release(self, node: Index, where: Flag) -> "Branches":
        pair = read(self.child, node)
        where = where & (pair > 0)
        return self.replace(
            child=write(self.child, 0, node, where=where),  # type: ignore[arg-type]
            free=write(self.free, pair, self.spare, where=where),
            spare=self.spare + where,
        )

    def cut(self, depth: int) -> "Branches":
        """A view for reading, in which nodes at this depth are leaves."""
        return self.replace(child=jnp.where(self.level >= depth, 0, self.child))

    def sum_down(self, terms: Array) -> Array:
        """For every node, the sum of `terms` over it and its ancestors, by pointer doubling."""

        def double(_: Index, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            sums, above = carry
            return sums + jnp.where(above < 0, 0, sums[above]), jnp.where(above < 0, -1, above[above])

        return lax.fori_loop(0, self.max_level.bit_length(), double, (terms, self.parent))[0]

    def live(self) -> Bool[Array, " nodes"]:
        """Which rows are part of the tree."""
        rows = jnp.arange(len(self.child))
        left = self.child[self.parent]
        attached = (rows == 0) | ((self.parent >= 0) & (left > 0) & ((rows == left) | (rows == left + 1)))
        return self.sum_down((~attached).astype(jnp.int32)) == 0

    def tips(self) -> Bool[Array, " nodes"]:
        """Which rows are the tree's leaves."""
        return self.live() & (self.child == 0)
