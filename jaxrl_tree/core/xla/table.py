"""Records of one shape, stored as the rows of one array per dtype.

A state of a few large buffers is cheap to pass to a compiled program, and a record lies in one piece of
memory. Names stay on top: `read` and `update` speak in the record's own pytree.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike

from jaxrl_tree.core import linalg
from jaxrl_tree.core.pytree import Struct, select, static
from jaxrl_tree.core.xla import fusion

R = TypeVar("R")
T = TypeVar("T")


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
        parts: dict[str, list[Any]] = {}
        columns = []
        for leaf in leaves:
            before = parts.setdefault(leaf.dtype.name, [])
            columns.append(_Column(leaf.dtype.name, sum(x.shape[-1] for x in before), leaf.shape[leading:]))
            before.append(leaf.reshape(*leaf.shape[:leading], columns[-1].size))
        arrays = {dtype: same[0].__array_namespace__().concat(same, axis=-1) for dtype, same in parts.items()}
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
    def record(self) -> R:
        """The shapes and dtypes of one record."""
        return self.structure.unflatten(jax.ShapeDtypeStruct(each.shape, each.dtype) for each in self.columns)

    @property
    def fields(self) -> R:
        """Every record, stacked: the inverse of `of`."""

        def field(column: _Column) -> Array:
            array = self.arrays[column.dtype]
            return array[..., column.start : column.start + column.size].reshape(
                array.shape[:-1] + column.shape
            )

        return self.structure.unflatten(map(field, self.columns))

    def read(self, row: ArrayLike, function: Callable[[R], T]) -> T:
        """`function` of the record at an index known to be in range. Fields that it ignores cost nothing."""

        def field(column: _Column) -> Array:
            array, corner = self.arrays[column.dtype], _corner(row, column)
            part = lax.dynamic_slice(array, corner, (1, column.size), allow_negative_indices=False)
            return part.reshape(column.shape)

        return fusion.apart(lambda: function(self.structure.unflatten(map(field, self.columns))))

    def update(
        self, row: ArrayLike, function: Callable[[R], tuple[R, T]], where: ArrayLike = True
    ) -> tuple["Table[R]", T]:
        """Replace a record by the first result of `function`, if `where`; also return the second.

        A leaf that the function hands back as it came is not written.
        """

        def changes(old: R) -> tuple[list[Array | None], T]:
            new, result = function(old)
            leaves = map(
                self.structure.flatten_up_to, (old, new if where is True else select(where, new, old))
            )
            return [None if a is b else jnp.asarray(b) for a, b in zip(*leaves, strict=True)], result

        (values, result), arrays = self.read(row, changes), dict(self.arrays)
        for column, value in zip(self.columns, values, strict=True):
            if value is not None:
                arrays[column.dtype] = linalg.overwrite(
                    arrays[column.dtype], value.reshape(1, -1), row, column.start
                )
        return self.replace(arrays=arrays), result

    def change(self, row: ArrayLike, function: Callable[[R], R], where: ArrayLike = True) -> "Table[R]":
        """`update` with no second result."""
        return self.update(row, lambda record: (function(record), None), where)[0]


def _corner(row: ArrayLike, column: _Column) -> tuple[Array, Array]:
    return jnp.asarray(row, jnp.int32), jnp.int32(column.start)
