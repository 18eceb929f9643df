"""What a sweep returns: arrays labelled by setting and seed."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxrl_tree.core import checks


@dataclasses.dataclass(frozen=True)
class Result:
    """The outputs of every run.

    Attributes:
        values: what the function returns, with the axes in front of every leaf, as NumPy arrays.
        axes: the labels along each of those axes: the settings in their given order, then `seed`.
    """

    values: Any
    axes: dict[str, list[Any]]

    def sel(self, **labels: Any) -> "Result":
        """The runs with these settings, or this seed. Each axis named is dropped."""
        if unknown := [name for name in labels if name not in self.axes]:
            raise ValueError(f"there is no axis {unknown[0]!r}, expected one of {list(self.axes)}")
        where = tuple(
            self._place(name, labels[name]) if name in labels else slice(None) for name in self.axes
        )
        axes = {name: axis for name, axis in self.axes.items() if name not in labels}
        return Result(jax.tree.map(lambda x: x[where], self.values), axes)

    def map(self, function: Callable[[Any], Any]) -> "Result":
        """The same axes on `function(values)`, to pick a field or to reduce a history."""
        return Result(function(self.values), self.axes)

    def to_frame(self) -> Any:
        """A pandas frame with a column for each axis and output, and a row for each run.

        If some outputs are histories, each run has a row for each of theirs, numbered in the column `row`.
        """
        pandas = checks.optional("pandas", "data")
        rank = len(self.axes)
        leaves = {
            jax.tree_util.keystr(path, simple=True, separator=".") or "value": np.asarray(leaf)
            for path, leaf in jax.tree.leaves_with_path(self.values)
        }
        lengths = {name: leaf.shape[rank] for name, leaf in leaves.items() if leaf.ndim > rank}
        if len(set(lengths.values())) > 1:
            raise ValueError(f"outputs differ in length, {lengths}: pick some with result.map(...) first")
        axes = self.axes | ({"row": list(range(max(lengths.values())))} if lengths else {})
        shape = tuple(map(len, axes.values()))
        places = zip(axes.items(), np.indices(shape), strict=True)
        columns = {name: pandas.Series(axis).take(place.ravel()).array for (name, axis), place in places}
        for name, leaf in leaves.items():
            leaf = leaf[..., None] if leaf.ndim < len(shape) else leaf
            for index in np.ndindex(leaf.shape[len(shape) :]):
                label = (f"output.{name}" if name in axes else name) + (str(list(index)) if index else "")
                columns[label] = np.broadcast_to(leaf[(..., *index)], shape).ravel()
        return pandas.DataFrame(columns)

    def _place(self, name: str, label: Any) -> int:
        axis = self.axes[name]
        matches = [i for i, value in enumerate(axis) if np.array_equal(value, label)]
        if not matches and isinstance(
            label, float | np.floating
        ):  # a label from logspace or float32 is not exact
            matches = [
                i
                for i, x in enumerate(axis)
                if isinstance(x, float) and abs(x - float(label)) <= 1e-6 * abs(x)
            ]
        if not matches:
            raise ValueError(f"{name} has no value {label!r}, expected one of {axis}")
        return matches[0]
