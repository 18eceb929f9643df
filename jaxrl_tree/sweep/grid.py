"""The runs of a sweep: every combination of its settings, times its seeds, numbered in that order."""

import itertools
import math
import numbers
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_tree.core import checks

MAX_RUNS = 10_000_000


class Grid:
    """The validated axes of a sweep.

    Attributes:
        axes: the values along each axis, with the seeds last.
        static: the settings that are part of the program. The others are its inputs.
        shape: the length of each axis.
    """

    def __init__(
        self, seeds: int | Sequence[int], settings: Mapping[str, Any], static: Sequence[str]
    ) -> None:
        if "seed" in settings:
            raise ValueError("settings may not have the name 'seed': pass seeds instead")
        static = (static,) if isinstance(static, str) else static
        if unknown := [name for name in static if name not in settings]:
            raise ValueError(f"static has {unknown}, expected some of the settings {list(settings)}")
        if isinstance(seeds, numbers.Number):
            seeds = range(checks.integer("seeds", seeds))
        given = {**settings, "seed": seeds}
        for name, values in given.items():
            listed = isinstance(values, Sequence) or getattr(values, "ndim", 0) > 0
            if isinstance(values, str) or not listed or not len(values):
                raise ValueError(f"{name} must be a list of at least one value, got {values!r}")
        self.shape = tuple(map(len, given.values()))
        if (size := math.prod(self.shape)) > MAX_RUNS:
            raise ValueError(f"seeds and settings make {size:,} runs, expected at most {MAX_RUNS:,}")
        self.axes = {name: v.tolist() if hasattr(v, "tolist") else list(v) for name, v in given.items()}
        self.axes["seed"] = [checks.integer("each seed", seed, 0, 2**32 - 1) for seed in self.axes["seed"]]
        for name, values in self.axes.items():
            if len(set(map(repr, values))) < len(values):
                raise ValueError(f"{name} repeats a value, which would count one run twice: {values}")
        self.static = [name for name in settings if name in static or not _numeric(self.axes[name])]

    def tables(self) -> dict[str, jax.Array]:
        """The values of the seeds and of each setting that is an input."""
        tables = {"seed": jnp.asarray(np.array(self.axes["seed"], np.uint32))}
        for name in [name for name in self.axes if name not in (*self.static, "seed")]:
            tables[name] = jnp.asarray(self.axes[name])
            if jnp.isnan(tables[name]).any():
                raise ValueError(f"{name} must not be NaN, got {self.axes[name]}")
        return tables

    def variants(self) -> Iterator[tuple[dict[str, Any], np.ndarray]]:
        """Each combination of the static settings, with the numbers of its runs."""
        runs = np.arange(math.prod(self.shape), dtype=np.int32).reshape(self.shape)
        for places in itertools.product(*(range(len(self.axes[name])) for name in self.static)):
            chosen = dict(zip(self.static, places, strict=True))
            where = tuple(chosen.get(name, slice(None)) for name in self.axes)
            yield {name: self.axes[name][i] for name, i in chosen.items()}, runs[where].ravel()

    def inputs(self, tables: Mapping[str, jax.Array], run: jax.Array) -> tuple[jax.Array, dict[str, Any]]:
        """The key and the settings that are inputs, for one run."""
        places = dict(zip(self.axes, jnp.unravel_index(run, self.shape), strict=True))
        values = {name: table[places[name]] for name, table in tables.items()}
        return jax.random.key(values.pop("seed")), values


def _numeric(values: list[Any]) -> bool:
    """Whether these are numbers, or arrays of one shape, that JAX can hold. Any others choose a program."""
    if any(
        isinstance(value, tuple) or not isinstance(value, numbers.Real | list | np.ndarray | jax.Array)
        for value in values
    ):
        return False
    arrays = list(map(np.asarray, values))
    if len({array.shape for array in arrays}) > 1 or any(array.dtype.kind not in "iuf" for array in arrays):
        return False
    table = np.stack(arrays)
    with np.errstate(over="ignore"):
        held = table.astype(jax.dtypes.canonicalize_dtype(table.dtype))
    return np.allclose(held, table, 1e-6, 0, equal_nan=True) and len(np.unique(held)) == len(np.unique(table))
