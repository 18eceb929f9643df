"""Pytree helpers."""

import dataclasses
import functools
from typing import Any, Self, TypeVar, dataclass_transform

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, ArrayLike, Bool

T = TypeVar("T")


def static(**options: Any) -> Any:
    """A field that is part of the compiled program (a shape or a callable), not a leaf."""
    return struct.field(pytree_node=False, **options)


@dataclass_transform(field_specifiers=(static,), frozen_default=True)
class Struct:
    """Subclasses are `flax.struct` dataclasses, and type checkers know their fields."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        struct.dataclass(cls)

    def replace(self, **changes: Any) -> Self:
        """A copy with some fields changed."""
        return dataclasses.replace(self, **changes)  # type: ignore[type-var]


def select(condition: ArrayLike, chosen: T, other: T) -> T:
    """`jnp.where` on every leaf."""
    return jax.tree.map(functools.partial(jnp.where, condition), chosen, other)


def all_finite(tree: Any) -> Bool[Array, ""]:
    """Whether no leaf holds a NaN or an infinity."""
    flags = (jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(tree))
    return functools.reduce(jnp.logical_and, flags, jnp.asarray(True))
