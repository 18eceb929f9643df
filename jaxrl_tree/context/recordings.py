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
from jaxrl_tree.core import checks, sketch, values
from jaxrl_tree.core.ravel import ravel, unravel

Function = Callable[[PyTree, PyTree], Any]

_WILD = 30.0  # a reading this many median deviations from its unit's median may be wild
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
        wild: for each unit that had any, how many of its readings were set aside as wild.
    """

    family: Family
    fits: dict[Hashable, PyTree]
    pooled: PyTree
    mean: PyTree
    covariance: Float[Array, "n n"]
    noise: Array
    wild: dict[Hashable, int]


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
    guess = jax.tree.map(lambda x: jnp.asarray(values.precise("guess", x).value), guess, is_leaf=_is_list)
    signature, start = Signature.of(guess), np.asarray(ravel(guess), float)
    size = checks.integer("the number of parameters", len(start), 1, MAX_PARAMS)
    units = _tables(model, guess, recordings, size)
    lengths = np.array([len(ys) for _, ys in units.values()])
    xs, ys = jax.tree.map(lambda *parts: np.concatenate(parts), *units.values())

    function = model if isinstance(model, Partial) else Partial(model)
    fitters = {name: _Fit(function, signature, x, y, f"unit {name!r}") for name, (x, y) in units.items()}
    for fit in fitters.values():
        fit.check(start, "guess")
    wild = {name: count for name, fit in fitters.items() if (count := fit.set_aside(start))}
    ys = np.concatenate([fit.ys for fit in fitters.values()])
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
    variances, vectors = np.linalg.eigh(covariance / np.outer(scale, scale))
    root = scale[:, None] * vectors * np.sqrt(np.maximum(variances, 0))
    rows = jax.tree.map(jnp.asarray, (xs, np.cumsum(lengths) - lengths, lengths))
    family = Family(
        function,
        Partial(_draw, nested(mean), jnp.asarray(root)),
        noise=noise,
        dwell=max(_DWELL, int(lengths.sum())) if dwell is None else dwell,
        sample=Partial(_replay, function, *rows, jnp.asarray(noise)),
    )
    fitted = {name: nested(fit) for name, fit in fits.items()}
    return Population(
        family, fitted, nested(pooled), nested(mean), jnp.asarray(covariance), family.noise, wild
    )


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
    """The input at this age of the unit that the context stands for, and a reading of the model there."""
    unit = sketch.digest(ravel(params)) % len(firsts)
    x = jax.tree.map(lambda column: column[firsts[unit] + age % lengths[unit]], xs)
    return x, model(params, x) + noise * jax.random.normal(key, noise.shape)


def _is_list(x: Any) -> bool:
    """Lists are arrays here; dicts and tuples keep their structure."""
    return isinstance(x, list)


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
        return jax.tree.map(functools.partial(values.exact, where), tree, is_leaf=_is_list)

    named = values.aligned({f"xs of unit {name!r}": recording[0], f"ys of unit {name!r}": recording[1]})
    xs, ys = (convert(*pair, model) for pair, model in zip(named.items(), first, strict=True))
    for where, tree in zip(named, (xs, ys), strict=True):
        jax.tree.map(lambda x, where=where: values.refuse_coarse(where, np.atleast_1d(x)), tree)
    return xs, np.asarray(ys)


def _dtypes(recordings: Mapping[Hashable, Any]) -> list[Any]:
    """For each input. Flags and integers may be indices, and stay so unless any is missing or too wide."""

    def dtype(*columns: Any) -> Any:
        given, table = [np.asarray(x).dtype for x in columns], [values.exact("xs", x) for x in columns]
        if any(each.kind not in "biu" for each in given):
            return values.precision()
        narrow = jax.dtypes.canonicalize_dtype(np.result_type(*given))
        with np.errstate(invalid="ignore"):
            return narrow if all((x.astype(narrow) == x).all() for x in table) else values.precision()

    return list(map(dtype, *(jax.tree.leaves(xs, _is_list) for xs, _ in recordings.values())))


def _tables(
    model: Function, guess: PyTree, recordings: Mapping[Hashable, Any], size: int
) -> dict[Hashable, Any]:
    """Each unit's usable rows, checked against the model and against the other units."""
    units: dict[Hashable, Any] = {}
    columns = {
        name: _columns(name, each, next(iter(recordings.values()))) for name, each in recordings.items()
    }
    dtypes = _dtypes(recordings)
    for name, (xs, ys) in columns.items():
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
        leaves, structure = jax.tree.flatten(units[name][0])
        xs = jax.tree.unflatten(structure, [x.astype(dtype) for x, dtype in zip(leaves, dtypes, strict=True)])
        units[name] = xs, units[name][1]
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

    def set_aside(self, start: np.ndarray) -> int:
        """Take out readings far from the unit's others and from a fit that ignores them; count them."""
        gaps = np.abs(self.ys - np.ma.median(np.ma.masked_invalid(self.ys), 0))
        usual = np.ma.filled(np.ma.median(np.ma.masked_where(~(gaps > 0), gaps), 0), np.inf)
        suspect = np.ma.filled(gaps > _WILD * usual, False)
        if not suspect.any() or (self.seen & ~suspect).sum() <= 2 * len(start):
            return 0
        seen, self.seen = self.seen, self.seen & ~suspect
        flat, self.seen = self.solve([start], np.where(usual < np.inf, usual, 1)), seen
        # A peak is far from the others too, but a fit to those foresees a good part of it.
        wild = suspect & (np.abs(self.residuals(flat)) > 0.95 * np.ma.filled(gaps, 0))
        self.ys, self.seen = np.where(wild, np.nan, self.ys), seen & ~wild
        return int(wild.sum())

    def _approach(self, flat: np.ndarray, noise: np.ndarray) -> np.ndarray:
        """Gauss-Newton steps while each cuts the error tenfold. From afar, rounding swallows SciPy's."""
        error = (self.residuals(flat) / noise)[self.seen]
        while np.isfinite(jacobian := self.jacobian(flat, noise)).all():
            trial = flat - np.linalg.lstsq(jacobian, error)[0]
            if (
                not np.linalg.norm(after := (self.residuals(trial) / noise)[self.seen])
                < np.linalg.norm(error) / 10
            ):
                break
            flat, error = trial, after
        return flat

    def solve(self, starts: list[np.ndarray], noise: np.ndarray) -> np.ndarray:
        """The fit from the first start that converges."""
        for start in (self._approach(each, noise) for each in starts):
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
