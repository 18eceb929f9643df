"""A family from recordings of several units (patients, machines, sessions), when there is no simulator."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.optimize
from jax.tree_util import Partial
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray, PyTree

from jaxrl_tree.context.family import Family
from jaxrl_tree.context.model import MAX_PARAMS, Signature
from jaxrl_tree.core import checks
from jaxrl_tree.core.ravel import ravel, unravel

Function = Callable[[PyTree, PyTree], Any]

_DWELL = 10_000  # a unit is taken to stay itself; a change is still noticed, on somewhat more evidence


@dataclasses.dataclass(frozen=True)
class Population:
    """What `from_recordings` learned.

    Attributes:
        family: for `context.train`. Its contexts are Gaussian, and its inputs replay the recordings.
        fits: each unit's least-squares parameters, by its name.
        pooled: the one set of parameters that best fits all the rows.
        mean: of the prior.
        covariance: of the prior, over the parameters' leaves laid end to end.
        noise: the standard deviation of each output about its unit's fit.
    """

    family: Family
    fits: dict[Hashable, PyTree]
    pooled: PyTree
    mean: PyTree
    covariance: Float[Array, "n n"]
    noise: Array


def from_recordings(
    model: Function,
    guess: PyTree,
    recordings: Mapping[Hashable, tuple[PyTree, ArrayLike]],
    *,
    dwell: float | None = None,
) -> Population:
    """Fit the model to each unit, and take the prior from the fits and the noise from their residuals.

    Args:
        model: `(params, x) -> y` for one row, differentiable in `params`. Write a constant that must be
            positive as the exponential of a parameter, since the prior is Gaussian.
        guess: parameters from which to start fitting; any pytree of numbers.
        recordings: for each unit's name, `(xs, ys)` with its rows in time order. Lengths may differ. A row
            whose input is not finite is left out, and so is an output that is not.
        dwell: the mean number of rows between two changes of context while running. By default a change
            within a recording is taken to be rare.

    Raises:
        ValueError: naming the unit, if it has too few rows or its fit fails.
    """
    if not isinstance(recordings, Mapping) or len(recordings) < 2:
        got = len(recordings) if isinstance(recordings, Mapping) else f"a {type(recordings).__name__}"
        raise ValueError(f"recordings must map the names of at least 2 units to (xs, ys), got {got}")
    guess = _arrays("guess", guess, float)
    signature, start = Signature.of(guess), np.asarray(ravel(guess), float)
    size = checks.integer("the number of parameters", len(start), 1, MAX_PARAMS)
    units = _tables(model, guess, recordings, size)
    lengths = np.array([len(ys) for _, ys in units.values()])
    xs, ys = jax.tree.map(lambda *parts: np.concatenate(parts), *units.values())

    function = model if isinstance(model, Partial) else Partial(model)
    fitters = {name: _Fit(function, signature, x, y, f"unit {name!r}") for name, (x, y) in units.items()}
    for fit in fitters.values():
        fit.check(start, "guess")
    spread = np.nanstd(ys, 0)
    noise = np.where(spread > 0, spread, 1)
    pooled = _Fit(function, signature, xs, ys, "all units together").solve([start], noise)
    fits = dict.fromkeys(units, pooled)
    # Several outputs are weighed by their noise, once a first round has shown it.
    for _ in range(1 if noise.size == 1 else 3):
        fits = {name: fit.solve([fits[name], start], noise) for name, fit in fitters.items()}
        squares = sum((fit.residuals(fits[name]) ** 2).sum(0) for name, fit in fitters.items())
        counts = np.isfinite(ys).sum(0)
        freedom = counts * (1 - size * len(units) / counts.sum())
        noise = np.maximum(np.sqrt(squares / np.maximum(freedom, 1)), 1e-7 * np.where(spread > 0, spread, 1))
    for name, fit in fitters.items():
        fit.check_determined(fits[name], noise)

    def nested(flat: np.ndarray) -> PyTree:
        return unravel(jnp.asarray(flat), signature.like)

    table = np.stack(list(fits.values()))
    mean, covariance = table.mean(0), _covariance(table)
    scale = np.sqrt(np.diag(covariance)) + 1e-100
    values, vectors = np.linalg.eigh(covariance / np.outer(scale, scale))
    root = scale[:, None] * vectors * np.sqrt(np.maximum(values, 0))
    rows = jax.tree.map(jnp.asarray, (xs, np.cumsum(lengths) - lengths, lengths))
    family = Family(
        function,
        Partial(_draw, nested(mean), jnp.asarray(root)),
        noise=noise,
        dwell=max(_DWELL, int(lengths.sum())) if dwell is None else dwell,
        sample=Partial(_replay, function, *rows, jnp.asarray(noise)),
    )
    fitted = {name: nested(fit) for name, fit in fits.items()}
    return Population(family, fitted, nested(pooled), nested(mean), jnp.asarray(covariance), family.noise)


def _covariance(table: np.ndarray) -> np.ndarray:
    """Of a new unit about the mean of these. Correlations are shrunk, as few units overstate them."""
    units, size = table.shape
    sample = np.atleast_2d(np.cov(table.T))
    share = size / (size + units - 1)
    return (1 + 1 / units) * ((1 - share) * sample + share * np.diag(np.diag(sample)))


def _draw(mean: PyTree, root: Float[Array, "n n"], key: PRNGKeyArray) -> PyTree:
    return unravel(ravel(mean) + root @ jax.random.normal(key, (len(root),)), mean)


def _replay(
    model: Function,
    xs: PyTree,
    firsts: Int[Array, " units"],
    lengths: Int[Array, " units"],
    noise: Array,
    key: PRNGKeyArray,
    params: PyTree,
    age: Int[Array, ""],
) -> tuple[PyTree, Array]:
    """The input of some unit at this age, and a reading of the model there."""
    unit_key, noise_key = jax.random.split(key)
    unit = jax.random.randint(unit_key, (), 0, len(firsts))
    x = jax.tree.map(lambda column: column[firsts[unit] + age % lengths[unit]], xs)
    return x, model(params, x) + noise * jax.random.normal(noise_key, noise.shape)


def _arrays(name: str, tree: PyTree, dtype: Any = None) -> PyTree:
    """Lists and pandas columns as arrays; dicts and tuples keep their structure."""
    try:
        arrays = jax.tree.map(lambda x: np.asarray(x, dtype), tree, is_leaf=lambda x: isinstance(x, list))
        return jax.tree.map(jnp.asarray, arrays)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must hold arrays of numbers: {error}") from None


def _tables(
    model: Function, guess: PyTree, recordings: Mapping[Hashable, Any], size: int
) -> dict[Hashable, Any]:
    """Each unit's usable rows, checked against the model and against the other units."""
    units: dict[Hashable, Any] = {}
    for name, recording in recordings.items():
        if not isinstance(recording, tuple | list) or len(recording) != 2:
            raise ValueError(f"unit {name!r} must be a pair (xs, ys), got a {type(recording).__name__}")
        xs = jax.device_get(_arrays(f"xs of unit {name!r}", recording[0]))
        ys = np.asarray(_arrays(f"ys of unit {name!r}", recording[1], float), float)
        if not ys.ndim or any(x.shape[:1] != ys.shape[:1] for x in jax.tree.leaves(xs)):
            shapes = jax.tree.map(np.shape, xs)
            raise ValueError(
                f"unit {name!r} has xs of shape {shapes} and ys of {ys.shape}, expected equal rows"
            )
        ys, usable = np.where(np.isfinite(ys), ys, np.nan), np.ones(len(ys), bool)
        for x in jax.tree.leaves(xs):
            usable &= np.isfinite(x).all(tuple(range(1, x.ndim)))
        if (count := np.isfinite(ys[usable]).sum()) <= size:
            raise ValueError(
                f"unit {name!r} has too few rows: {count} usable readings for {size} parameters, "
                f"expected at least {size + 1}"
            )
        units[name] = jax.tree.map(lambda x: x[usable], (xs, ys))  # noqa: B023
        row = jax.tree.map(lambda x: x.shape[1:], xs)
        if row != (expected := jax.tree.map(lambda x: x.shape[1:], next(iter(units.values()))[0])):
            raise ValueError(f"unit {name!r} has inputs of shape {row}, but the first unit has {expected}")
        output = jax.eval_shape(model, guess, jax.tree.map(lambda x: x[0], xs))
        if ys.shape[1:] != output.shape:
            raise ValueError(
                f"unit {name!r} has readings of shape {ys.shape[1:]}, but model gives {output.shape}"
            )
    return units


@functools.partial(jax.jit, static_argnums=1)
def _outputs(model: Function, signature: Signature, flat: Array, xs: PyTree) -> tuple[Array, Array]:
    """The Jacobian and the output at each row."""

    def twice(flat: Array) -> tuple[Array, Array]:
        return (jax.vmap(model, (None, 0))(unravel(flat, signature.like), xs),) * 2

    return jax.jacfwd(twice, has_aux=True)(flat)


class _Fit:
    """Least squares on one table of rows."""

    def __init__(self, model: Function, signature: Signature, xs: PyTree, ys: np.ndarray, name: str) -> None:
        self.model, self.signature, self.ys, self.name = model, signature, ys, name
        self.seen = np.isfinite(ys)
        # Padded to a power of two, so that units of unequal length share their compilations.
        rows = np.minimum(np.arange(max(64, 1 << (len(ys) - 1).bit_length())), len(ys) - 1)
        self.xs = jax.tree.map(lambda x: jnp.asarray(x[rows]), xs)

    def residuals(self, flat: np.ndarray) -> np.ndarray:
        """Output minus reading; 0 where the reading is missing."""
        return np.where(self.seen, self._evaluate(flat)[1] - self.ys, 0)

    def jacobian(self, flat: np.ndarray, noise: np.ndarray) -> np.ndarray:
        """Of the readings that are there, in units of the noise."""
        return (self._evaluate(flat)[0] / noise[..., None])[self.seen]

    def check(self, flat: np.ndarray, where: str) -> None:
        """Raise unless the model and its derivatives are finite."""
        if (
            not np.isfinite(self.residuals(flat)).all()
            or not np.isfinite(self.jacobian(flat, np.ones(()))).all()
        ):
            raise ValueError(
                f"the fit of {self.name} failed: the model or its slope is not finite at the {where}"
            )

    def solve(self, starts: list[np.ndarray], noise: np.ndarray) -> np.ndarray:
        """The fit from the first start that converges."""
        for start in starts:
            try:
                # The unknown is the move from the start, so that no tolerance depends on an offset.
                result = scipy.optimize.least_squares(
                    lambda move, start=start: (self.residuals(start + move) / noise)[self.seen],
                    np.zeros_like(start),
                    lambda move, start=start: self.jacobian(start + move, noise),
                    x_scale="jac",
                    gtol=None,
                )
            except ValueError as error:
                reason = str(error)
                continue
            if result.success:
                return start + result.x
            reason = result.message
        raise ValueError(f"the fit of {self.name} failed: {reason}")

    def check_determined(self, flat: np.ndarray, noise: np.ndarray) -> None:
        """Raise if the rows leave a parameter free: its accidental value would spoil the prior."""
        self.check(flat, "result")
        jacobian = self.jacobian(flat, noise)
        norms = np.linalg.norm(jacobian, axis=0)
        if not norms.all() or np.linalg.svd(jacobian / norms, compute_uv=False).min() < 1e-6:
            raise ValueError(
                f"the fit of {self.name} failed: its rows do not determine every parameter "
                f"(it ended at {unravel(jnp.asarray(flat, float), self.signature.like)})"
            )

    def _evaluate(self, flat: np.ndarray) -> list[np.ndarray]:
        parts = _outputs(self.model, self.signature, jnp.asarray(flat, float), self.xs)
        return [np.asarray(part, float)[: len(self.ys)] for part in parts]
