"""Records of one shape, stored as the rows of one array per dtype.

A state of a few large buffers is cheap to pass to a compiled program, and a record lies in one piece of
memory. Names stay on top: `read` and `write` speak in the record's own pytree.
"""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any, Generic, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike

from jaxrl_tree.core.pytree import Struct, static
from jaxrl_tree.core.xla import fusion

R = TypeVar("R")


@dataclasses.dataclass(frozen=True)
class _Column:
    """Where one leaf of a record lies in the row of its dtype."""

    dtype: str
    start: int
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape)


class Table(Struct, Generic[R]):
    """Make one with `of` or `repeat`.

    Attributes:
        arrays: for each dtype's name, an array of shape (*batch, rows, width).
        structure: that of a record.
        columns: the place of each of its leaves.
    """

    arrays: dict[str, Array]
    structure: Any = static()
    columns: tuple[_Column, ...] = static()

    @classmethod
    def of(cls, fields: R, leading: int = 1) -> "Table[R]":
        """From a record whose leaves are stacked along their first `leading` axes. The last counts rows."""
        leaves, structure = jax.tree.flatten(fields)
        parts: dict[str, list[Array]] = {}
        columns = []
        for leaf in leaves:
            before = parts.setdefault(leaf.dtype.name, [])
            columns.append(_Column(leaf.dtype.name, sum(x.shape[-1] for x in before), leaf.shape[leading:]))
            before.append(leaf.reshape(*leaf.shape[:leading], columns[-1].size))
        arrays = {dtype: jnp.concatenate(same, -1) for dtype, same in parts.items()}
        return cls(arrays, structure, tuple(columns))

    @classmethod
    def repeat(cls, record: R, rows: int) -> "Table[R]":
        """`rows` copies of one record."""
        one = cls.of(jax.tree.map(lambda x: jnp.asarray(x)[None], record))
        return jax.tree.map(lambda x: jnp.broadcast_to(x, (rows, x.shape[1])), one)

    @property
    def rows(self) -> int:
        """How many records it holds."""
        return next(iter(self.arrays.values())).shape[-2]

    @property
    def leading(self) -> int:
        """How many axes stand before a field's own: the rows, and those of any batch of tables."""
        return next(iter(self.arrays.values())).ndim - 1

    @property
    def fields(self) -> R:
        """Every record, stacked: the inverse of `of`."""

        def field(column: _Column) -> Array:
            array = self.arrays[column.dtype]
            return array[..., column.start : column.start + column.size].reshape(
                array.shape[:-1] + column.shape
            )

        return self.structure.unflatten(map(field, self.columns))

    def read(self, row: ArrayLike) -> R:
        """One record, at an index known to be in range. Fields that go unused cost nothing."""
        return self.structure.unflatten(self._read(row, column) for column in self.columns)

    def write(self, row: ArrayLike, old: R, new: R, where: ArrayLike = True) -> "Table[R]":
        """The table with `new` in place of `old`, which was read from this row, if `where`.

        Only the leaves that are not `old`'s own arrays are written, so an untouched field costs nothing.
        """
        changes = list(self._changes(old, new, where))
        # Everything is computed before anything is written, or XLA would keep a copy of the table.
        arrays, values = dict(self.arrays), fusion.materialise([value for _, value in changes])
        for (column, _), value in zip(changes, values, strict=True):
            arrays[column.dtype] = lax.dynamic_update_slice(
                arrays[column.dtype], value.reshape(1, -1), _corner(row, column), allow_negative_indices=False
            )
        return self.replace(arrays=arrays)

    def _changes(self, old: R, new: R, where: ArrayLike) -> Iterator[tuple[_Column, Array]]:
        pairs = self.structure.flatten_up_to(old), self.structure.flatten_up_to(new)
        for column, before, after in zip(self.columns, *pairs, strict=True):
            if after is not before:
                after = jnp.asarray(after, column.dtype).reshape(column.shape)
                yield column, after if where is True else jnp.where(where, after, before)

    def _read(self, row: ArrayLike, column: _Column) -> Array:
        part = lax.dynamic_slice(
            self.arrays[column.dtype], _corner(row, column), (1, column.size), allow_negative_indices=False
        )
        return fusion.materialise(part.reshape(column.shape))


def _corner(row: ArrayLike, column: _Column) -> tuple[Array, Array]:
    return jnp.asarray(row, jnp.int32), jnp.int32(column.start)
