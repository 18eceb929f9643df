"""Users' recordings, checked and laid end to end."""

import dataclasses
import functools
from collections.abc import Hashable, Mapping
from typing import Any

import jax
import numpy as np
from jaxtyping import ArrayLike, PyTree

from jaxrl_tree.core import values

Recordings = Mapping[Any, tuple[PyTree, ArrayLike]]

_DWELL = 10_000  # a unit is taken to stay itself; a change is still noticed, on somewhat more evidence


@dataclasses.dataclass(frozen=True)
class Rows:
    """Every row that has a finite input and some reading, unit after unit.

    Attributes:
        names: of the units that have such rows.
        lengths: how many each has.
        xs: the inputs, in the dtypes that a model gets.
        ys: the readings in float64, with NaN where one is missing.
        empty: the names of the other units.
    """

    names: list[Hashable]
    lengths: np.ndarray
    xs: PyTree
    ys: np.ndarray
    empty: list[Hashable]

    @property
    def firsts(self) -> np.ndarray:
        """Each unit's first row."""
        return np.cumsum(self.lengths) - self.lengths

    @property
    def unit(self) -> np.ndarray:
        """Each row's unit."""
        return np.repeat(np.arange(len(self.lengths)), self.lengths)

    @property
    def dwell(self) -> int:
        """Rows between two changes of context, if the user does not say."""
        return max(_DWELL, len(self.ys))

    def windows(self, units: np.ndarray, starts: Any, length: int) -> tuple[np.ndarray, np.ndarray]:
        """The rows of some units from `starts` on, as indices, and which are before the unit's end."""
        ages = np.reshape(starts, (-1, 1)) + np.arange(length)
        return self.firsts[units, None] + ages % self.lengths[units, None], ages < self.lengths[units, None]


def is_list(x: Any) -> bool:
    """Lists are arrays here; dicts and tuples keep their structure."""
    return isinstance(x, list)


def by_name(recordings: Any) -> Any:
    """The recordings, with each frame of inputs as a dict of columns. `read` makes a frame one array."""

    def named(unit: Any) -> Any:
        if isinstance(unit, tuple | list) and unit and values.is_pandas(unit[0]) and unit[0].ndim == 2:
            return dict(unit[0].items()), *unit[1:]
        return unit

    if not isinstance(recordings, Mapping):
        return recordings
    return {name: named(unit) for name, unit in recordings.items()}


def read(recordings: Recordings, least: int) -> Rows:
    """Raise, naming the unit, unless all have the same shapes and at least `least` have readings."""
    if not isinstance(recordings, Mapping):
        raise ValueError(
            f"recordings must map the names of units to (xs, ys), got a {type(recordings).__name__}"
        )
    first = next(iter(recordings.values()), None)
    units = {name: _columns(name, each, first) for name, each in recordings.items()}
    kept = {name: unit for name, whole in units.items() if len((unit := _usable(name, *whole))[1])}
    if len(kept) < least:
        raise ValueError(f"recordings must have at least {least} units with readings, got {len(kept)}")
    shapes = {name: jax.tree.map(lambda x: x.shape[1:], unit) for name, unit in kept.items()}
    for name, shape in shapes.items():
        for what, own, expected in zip(
            ("inputs", "readings"), shape, next(iter(shapes.values())), strict=True
        ):
            if own != expected:
                raise ValueError(
                    f"unit {name!r} has {what} of shape {own}, but the first unit has {expected}"
                )
    xs, ys = jax.tree.map(lambda *parts: np.concatenate(parts), *kept.values())
    columns, structure = jax.tree.flatten(xs)
    dtypes = map(_dtype, *(jax.tree.leaves(recordings[name][0], is_list) for name in kept))
    xs = jax.tree.unflatten(structure, [x.astype(dtype) for x, dtype in zip(columns, dtypes, strict=True)])
    lengths = np.array([len(unit[1]) for unit in kept.values()])
    return Rows(list(kept), lengths, xs, ys, [name for name in units if name not in kept])


def _columns(name: Hashable, recording: Any, first: Any) -> tuple[PyTree, np.ndarray]:
    """A unit's inputs and readings in float64. The columns of a frame take the order of the first unit's."""
    if not isinstance(recording, tuple | list) or len(recording) != 2:
        raise ValueError(f"unit {name!r} must be a pair (xs, ys), got a {type(recording).__name__}")

    def convert(where: str, tree: PyTree, model: PyTree) -> PyTree:
        if values.is_pandas(tree) and values.is_pandas(model) and tree.ndim == model.ndim == 2:
            if sorted(map(str, tree)) != sorted(map(str, model)):
                raise ValueError(
                    f"{where} has the columns {list(tree)}, but the first unit has {list(model)}"
                )
            tree = tree[list(model)]
        return jax.tree.map(functools.partial(values.exact, where), tree, is_leaf=is_list)

    named = values.aligned({f"xs of unit {name!r}": recording[0], f"ys of unit {name!r}": recording[1]})
    xs, ys = (convert(*pair, model) for pair, model in zip(named.items(), first, strict=True))
    if not isinstance(ys, np.ndarray):
        raise ValueError(f"ys of unit {name!r} must be one array, got a {type(ys).__name__}")
    for where, tree in zip(named, (xs, ys), strict=True):
        jax.tree.map(lambda x, where=where: values.refuse_coarse(where, np.atleast_1d(x)), tree)
    return xs, ys


def _usable(name: Hashable, xs: PyTree, ys: np.ndarray) -> tuple[PyTree, np.ndarray]:
    if not ys.ndim or any(x.shape[:1] != ys.shape[:1] for x in jax.tree.leaves(xs)):
        shapes = jax.tree.map(np.shape, xs)
        raise ValueError(f"unit {name!r} has xs of shape {shapes} and ys of {ys.shape}, expected equal rows")
    usable = np.isfinite(ys).any(tuple(range(1, ys.ndim)))
    for x in jax.tree.leaves(xs):
        usable &= np.isfinite(x).all(tuple(range(1, x.ndim)))
    return jax.tree.map(lambda x: x[usable], (xs, np.where(np.isfinite(ys), ys, np.nan)))


def _dtype(*columns: Any) -> Any:
    """Of one input. Flags and integers may be indices, and stay so unless any is missing or too wide."""
    given, table = [np.asarray(x).dtype for x in columns], [values.exact("xs", x) for x in columns]
    if any(each.kind not in "biu" for each in given):
        return values.precision()
    narrow = jax.dtypes.canonicalize_dtype(np.result_type(*set(given)))
    with np.errstate(invalid="ignore"):
        return narrow if all((x.astype(narrow) == x).all() for x in table) else values.precision()
