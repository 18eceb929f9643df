"""From recordings to a discerner: several networks, merged into one model that is linear in its context."""

import functools
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import ArrayLike, PRNGKeyArray, PyTree

from jaxrl_tree.context.config import Config
from jaxrl_tree.context.discerner import Discerner
from jaxrl_tree.context.hypothesis import Odds
from jaxrl_tree.context.learned import basis, network, prior
from jaxrl_tree.context.learned.network import CHECK, FLOOR, RANK, Batch, Network
from jaxrl_tree.context.learned_filter import Filter
from jaxrl_tree.context.memory import Memory
from jaxrl_tree.context.model import Model
from jaxrl_tree.context.recordings.linear import Groups
from jaxrl_tree.context.recordings.rows import Recordings, Rows, read
from jaxrl_tree.core import checks, values

MAX_INPUTS, MAX_OUTPUTS, MAX_SIZE = 128, 32, 32

_FOLDS = 4  # each network is stopped on one of these parts of the units
_FEW, _REPEATS = 100, 3  # with fewer units than this, the networks differ much, and the folds are drawn again
_ROWS, _WINDOW, _HELD = 384, 48, 32  # rows in a batch, rows of one unit in it, and held-out units
_PROBES = 1024  # rows on which the networks are compared
_DROPPED, _DROPPED_AT_FLOOR = 0.03, 0.2  # the variance that the context may leave out, in noise variances
_UNITS = 2000  # that are drawn from a sampler, and the most whose contexts shape the prior
_RANGE = 8.0  # of a context, in standard deviations


def learn(
    key: PRNGKeyArray,
    recordings: Recordings | Callable[[PRNGKeyArray], tuple[PyTree, ArrayLike]],
    *,
    dwell: float | None = None,
) -> Discerner:
    """Learn how units differ, with no equations, and return a discerner for a new unit.

    Its `params` are the learned context, which means nothing by itself: use `forecast` or `predict`. This
    call runs outside `jit`.

    Args:
        key: for all randomness.
        recordings: for each of at least 4 units, `(xs, ys)` with NaN for a missing reading. `xs` is an array,
            a frame or a dict of columns. Or a sampler `key -> (xs, ys)` of one unit, which is called 2,000
            times.
        dwell: the mean number of rows between two changes of context while running. By default a change
            within a recording is taken to be rare.
    """
    if checks.is_traced(key):
        raise ValueError("learn cannot run under jit or vmap, as the data set its sizes: call it in a loop")
    if callable(recordings):
        recordings = dict(enumerate(map(recordings, jax.random.split(key, _UNITS))))
    rows = read(_by_name(recordings), _FOLDS)
    jump = 1 / checks.setting("dwell", rows.dwell if dwell is None else dwell, 2)
    random = np.random.default_rng(np.asarray(jax.random.bits(key, (4,), jnp.uint32)))
    program, xs, ys = _tables(rows)

    fixed = {name: jnp.asarray(x, float) for name, x in basis.encoding(xs, rows.unit).items()}
    codes = _in_pieces(_encode, fixed, xs)
    line, offset, scale, scaled = _detrend(codes[:, : xs.shape[1]], ys)
    networks = _networks(random, rows, codes, scaled)
    layers = [jnp.stack(same) for same in zip(*(each.weights[:-1] for each in networks), strict=True)]
    head, noise = _merge(networks, _in_pieces(_hidden, layers, random.choice(codes, _PROBES)))

    chosen = rows.unit < _UNITS
    table = _in_pieces(_table, (layers, jnp.asarray(head, float)), codes[chosen]) / noise[:, None]
    contexts, blur = _contexts(table, scaled[chosen] / noise, rows.lengths[:_UNITS])
    head = head * scale[:, None]
    head[0, network.WIDTH : network.WIDTH + len(line), :, 0] += line
    fixed |= {f"layer {i}": layer for i, layer in enumerate(layers)}
    fixed |= {
        "head": jnp.asarray(head.reshape(*head.shape[:2], -1), float),
        "offset": jnp.asarray(offset, float),
    }
    spread = noise * np.sqrt((table[..., 1:] ** 2).sum(-1).mean(0) + 1)
    model = _model(program.replace(size=contexts.shape[1]), fixed, spread * scale, noise / spread)
    rule: Any = Config.create().rule
    rule = rule.replace(
        weights=Filter.linear(rule.hidden, contexts.shape[1]),
        odds=Odds.create(jump, jnp.zeros(()), jnp.zeros(()), 0 * model.unit),
        memory=Memory.empty(contexts.shape[1], rule.leaves, rule.capacity),
        mixture=prior.mixture(random, contexts, blur),
    )
    return Discerner(model, rule, jnp.asarray(False))


def _by_name(recordings: Any) -> Any:
    """Frames of inputs become dicts of columns, so that the discerner knows them by name."""

    def named(unit: Any) -> Any:
        if isinstance(unit, tuple | list) and unit and values.is_pandas(unit[0]) and unit[0].ndim == 2:
            return dict(unit[0].items()), *unit[1:]
        return unit

    return (
        {name: named(unit) for name, unit in recordings.items()}
        if isinstance(recordings, Mapping)
        else recordings
    )


def _tables(rows: Rows) -> tuple[basis.Basis, np.ndarray, np.ndarray]:
    """The shapes, and the inputs and readings with a column for each number."""
    columns = jax.tree.leaves(rows.xs)
    names = tuple(sorted(rows.xs)) if isinstance(rows.xs, dict) else None
    plain = all(isinstance(x, np.ndarray) for x in (rows.xs.values() if names else [rows.xs]))
    if not plain or not all(isinstance(name, str | int) for name in names or ()):
        raise ValueError(
            f"xs must be an array, a frame or a dict of columns, got {jax.tree.structure(rows.xs)}"
        )
    xs, ys = (
        np.column_stack([x.reshape(len(x), -1) for x in columns]).astype(float),
        rows.ys.reshape(len(rows.ys), -1),
    )
    checks.integer("the number of inputs", xs.shape[1], 1, MAX_INPUTS)
    checks.integer("the number of outputs", ys.shape[1], 1, MAX_OUTPUTS)
    if rows.lengths.max() < 2:
        raise ValueError("every unit has one row, so nothing tells a unit's own character from noise")
    if (unread := np.isfinite(ys).sum(0) < 2).any():
        raise ValueError(f"output {unread.argmax()} has fewer than 2 readings")
    return basis.Basis(names, tuple(x.shape[1:] for x in columns), rows.ys.shape[1:], 0), xs, ys


def _detrend(inputs: np.ndarray, ys: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """A straight line through all units: slopes, offset, the size of what it leaves, and that scaled."""
    design = np.column_stack([inputs, np.ones(len(inputs))])
    fits = [np.linalg.lstsq(design[np.isfinite(y)], y[np.isfinite(y)])[0] for y in ys.T]
    left = ys - design @ (line := np.stack(fits, 1))
    rounding = np.finfo(values.precision()).eps / FLOOR * np.nanmedian(np.abs(ys), 0)
    scale = np.maximum(np.nanstd(left, 0), np.where(rounding > 0, rounding, 1e-15))
    return line[:-1], line[-1], scale, left / scale


def _networks(random: np.random.Generator, rows: Rows, codes: np.ndarray, ys: np.ndarray) -> list[Network]:
    length, seen = min(int(rows.lengths.max()), _WINDOW), np.isfinite(ys)
    codes, ys = (np.nan_to_num(x).astype(values.precision()) for x in (codes, ys))

    def batch(among: np.ndarray, *shape: int) -> Batch:
        """Units in turn, each with a random choice of its rows."""
        units = np.resize(random.permutation(among), np.prod(shape))
        picks = np.stack(
            [np.resize(random.choice(n, min(n, length), False), length) for n in rows.lengths[units]]
        )
        index, inside = rows.firsts[units, None] + picks, np.arange(length) < rows.lengths[units, None]
        parts = codes[index], ys[index], seen[index] & inside[..., None]
        return Batch(*(x.reshape(*shape, *x.shape[1:]) for x in parts))  # type: ignore[arg-type]

    networks = []
    for _ in range(_REPEATS if len(rows.names) < _FEW else 1):
        order = random.permutation(len(rows.names))
        for held in np.array_split(order, _FOLDS):
            draw = functools.partial(batch, np.setdiff1d(order, held), CHECK, _ROWS // length)
            networks.append(network.fit(random, draw, batch(held, _HELD)))
    return networks


def _merge(networks: list[Network], hidden: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """One Gaussian with the moments of the networks' mixture, cut to its principal directions.

    It returns the head (networks, hidden, outputs, 1 + size), and the noise, which takes in what was cut.
    """
    count, m = len(networks), len(networks[0].noise)
    heads = np.zeros((count, *hidden.shape[1:], m, RANK + 1))
    for i, each in enumerate(jax.tree.map(lambda x: np.asarray(x, float), networks)):
        head = each.weights[-1].reshape(heads.shape[2:])
        spectrum, axes = np.linalg.eigh(each.covariance)
        heads[i, i, ..., 0] = head[..., 0] + head[..., 1:] @ each.mean
        heads[i, i, ..., 1:] = head[..., 1:] @ (axes * np.sqrt(np.maximum(spectrum, 0)))
    mean = heads[..., :1].mean(0)
    heads[..., :1] -= mean  # where the networks disagree, a new unit is uncertain too
    root, variance = (
        np.concatenate(heads, -1) / count**0.5,
        np.mean([each.held_noise for each in networks], 0),
    )
    features = np.tensordot(hidden, root, 2) / np.sqrt(variance)[:, None]
    _, singular, directions = np.linalg.svd(features.reshape(-1, root.shape[-1]), full_matrices=False)
    tails = np.cumsum(singular[::-1] ** 2) / (len(hidden) * m)
    size = np.clip((tails > _DROPPED + _DROPPED_AT_FLOOR * np.mean(FLOOR**2 / variance)).sum(), 1, MAX_SIZE)
    cut = ((features @ directions[size:].T) ** 2).sum(-1).mean(0)
    return np.concatenate([mean, root @ directions[:size].T], -1), np.sqrt(variance * (1 + cut))


def _contexts(table: np.ndarray, ys: np.ndarray, lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each unit's posterior mean, and their mean covariance. The table and readings are in units of noise."""
    rows = np.concatenate([table[..., 1:], (ys - table[..., 0])[..., None]], -1)
    gram = Groups(lengths * ys.shape[1]).gram(
        np.where(np.isfinite(ys)[..., None], rows, 0).reshape(ys.size, -1)
    )
    covariances = np.linalg.inv(gram[:, :-1, :-1] + np.eye(table.shape[-1] - 1))
    return (covariances @ gram[:, :-1, -1:])[..., 0], covariances.mean(0)


def _model(program: basis.Basis, fixed: dict[str, jax.Array], unit: np.ndarray, noise: np.ndarray) -> Model:
    ones, inputs = jnp.ones(program.size), jnp.ones_like(fixed["centre"])
    units = jnp.asarray(unit, float), jnp.asarray(noise, float)
    return Model(
        program, OrderedDict(fixed), 0 * ones, ones, -_RANGE * ones, _RANGE * ones, *units, 0 * inputs, inputs
    )


def _in_pieces(function: Callable[[Any, np.ndarray], jax.Array], fixed: Any, rows: np.ndarray) -> np.ndarray:
    """On pieces of one size, which bounds the memory and compiles once."""
    padded = np.resize(rows, (-(-len(rows) // _PROBES), _PROBES, rows.shape[1])).astype(values.precision())
    return np.concatenate([function(fixed, piece) for piece in padded], dtype=float)[: len(rows)]


_encode = jax.jit(jax.vmap(basis.encode, (None, 0)))
_hidden = jax.jit(jax.vmap(jax.vmap(basis.hidden, (0, None)), (None, 0)))


@jax.jit
def _table(weights: tuple[list[jax.Array], jax.Array], codes: np.ndarray) -> jax.Array:
    return jnp.tensordot(_hidden(weights[0], codes), weights[1], 2, precision="highest")
