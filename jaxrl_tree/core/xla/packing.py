"""A pytree in a few buffers, as a jitted call from Python costs over a microsecond for each."""

import itertools
import math
from typing import Any

import jax
import jax.numpy as jnp

from jaxrl_tree.core.xla import fusion

_SMALL = 16_384  # larger leaves stay apart, so that they can be updated in place


class Packing:
    """Where each leaf of a pytree lies: small ones end to end in one buffer per dtype, large ones alone."""

    def __init__(self, like: Any) -> None:
        leaves = jax.tree.leaves(like)
        self._structure: Any = jax.tree.structure(like)
        self._shapes = tuple(leaf.shape for leaf in leaves)
        groups: dict[Any, list[int]] = {}
        for i, leaf in enumerate(leaves):
            groups.setdefault(leaf.dtype if leaf.size <= _SMALL else i, []).append(i)
        self._groups = tuple(map(tuple, groups.values()))
        self._hash = hash((self._structure, self._shapes, self._groups))

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return other is self or (isinstance(other, Packing) and vars(self) == vars(other))

    def pack(self, tree: Any) -> list[jax.Array]:
        """The buffers that hold `tree`."""
        leaves = jax.tree.leaves(tree)
        return [
            jnp.concatenate(fusion.materialise([leaves[i].ravel() for i in group]))
            if group[1:]
            else leaves[group[0]]
            for group in self._groups
        ]

    def unpack(self, buffers: list[jax.Array]) -> Any:
        """The pytree again."""
        leaves: dict[int, jax.Array] = {}
        for buffer, group in zip(buffers, self._groups, strict=True):
            if group[1:]:
                ends = list(itertools.accumulate(math.prod(self._shapes[i]) for i in group))
                parts = fusion.materialise(jnp.split(buffer, ends[:-1]))
                leaves |= {i: part.reshape(self._shapes[i]) for i, part in zip(group, parts, strict=True)}
            else:
                leaves[group[0]] = buffer
        return self._structure.unflatten(leaves[i] for i in range(len(leaves)))
