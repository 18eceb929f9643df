"""Figures of a discerner at work. Each function draws on the axis it is given."""

from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jaxtyping import ArrayLike, PyTree

from jaxrl_tree.context import Forecast
from jaxrl_tree.filtering.coverage import Z90
from jaxrl_tree.plot.text import plain

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_FLOOR = 1e-14  # errors below this are rounding, and zero has no logarithm
_LEGEND = 8


def guesses(ax: "Axes", truth: PyTree, guessed: PyTree, std: PyTree = None) -> None:
    """Each parameter's guess over time, on its true value (dotted), with the 90% interval if `std` is given.

    The arguments are shaped like `params` with a leading time axis, as `context.trace` gives them.
    """
    true, guess = _columns(truth), _columns(guessed)
    spread = None if std is None else _columns(std)
    for name, columns in ("guessed", guess), ("std", spread):
        if columns is not None and columns.shape != true.shape:
            raise ValueError(f"{name} has shape {columns.shape}, expected that of truth, {true.shape}")
    time = np.arange(len(true))
    for i, label in enumerate(_labels(truth)):
        (line,) = ax.step(time, guess[:, i], where="post", lw=1.2, label=label)
        ax.step(time, true[:, i], where="post", lw=1, ls=":", color=line.get_color())
        if spread is not None:
            low, high = guess[:, i] - Z90 * spread[:, i], guess[:, i] + Z90 * spread[:, i]
            ax.fill_between(time, low, high, step="post", color=line.get_color(), alpha=0.2, lw=0)
    ax.set(xlabel="observation", ylabel="guess (dotted: truth)", xlim=(0, len(true)))
    if true.shape[1] <= _LEGEND:
        ax.legend(loc="upper left", bbox_to_anchor=(1, 1), fontsize="small", frameon=False)


def forecasts(ax: "Axes", forecast: Forecast, ys: Any = None, at: ArrayLike | None = None) -> None:
    """Stacked forecasts with their 90% bands, and the readings as dots. `at` places them, as times do."""
    mean = _columns(forecast.mean)
    places = np.arange(len(mean)) if at is None else np.asarray(at)
    readings = None if ys is None else _columns(np.asarray(ys, float))
    if places.shape != mean.shape[:1] or (readings is not None and readings.shape != mean.shape):
        raise ValueError(
            f"ys and at have shapes {np.shape(ys)} and {places.shape}, "
            f"expected one for each of the forecasts, {forecast.mean.shape}"
        )
    order = np.argsort(places, kind="stable")
    for i, centre in enumerate(mean[order].T):
        (line,) = ax.plot(places[order], centre, lw=1.2)
        if forecast.std is not None:
            half = Z90 * _columns(forecast.std)[order, i]
            ax.fill_between(
                places[order], centre - half, centre + half, color=line.get_color(), alpha=0.2, lw=0
            )
        if readings is not None:
            ax.plot(places, readings[:, i], ".", color=line.get_color())
    ax.set(xlabel="observation" if at is None else "", ylabel="forecast and 90% band")


def errors(ax: "Axes", squared: ArrayLike, **style: Any) -> None:
    """The squared error across jumps, from one stream's `Score.errors` of shape [jumps, dwell]."""
    squared = np.asarray(squared)
    if squared.ndim != 2:
        raise ValueError(f"squared has shape {squared.shape}, expected (jumps, dwell)")
    for time in range(0, squared.size, squared.shape[1]):
        ax.axvline(time, color="0.85", lw=0.8, zorder=0)
    ax.semilogy(np.maximum(squared.ravel(), _FLOOR), **{"lw": 1, **style})
    ax.set(xlabel="observation", ylabel="squared error", xlim=(0, squared.size))


def recovery(ax: "Axes", squared: ArrayLike, label: str | None = None, **style: Any) -> None:
    """The error after a jump, as a share of the first: the median and quartiles of `Score.errors`.

    All but the last axis are pooled. The dashed line is the 1% that counts as recovered.
    """
    squared = np.asarray(squared)
    if squared.ndim < 2:
        raise ValueError(f"squared has shape {squared.shape}, expected (..., jumps, dwell)")
    squared = np.clip(squared.reshape(-1, squared.shape[-1]), _FLOOR, 1 / _FLOOR)
    low, median, high = np.percentile(squared / squared[:, :1], [25, 50, 75], axis=0)
    (line,) = ax.semilogy(median, label=label and plain(label), **style)
    ax.fill_between(np.arange(len(median)), low, high, color=line.get_color(), alpha=0.15, lw=0)
    ax.axhline(0.01, color="0.5", lw=0.8, ls="--")
    ax.set(xlabel="observations since the jump", ylabel="error / first error", xlim=(0, len(median) - 1))
    if label:
        ax.legend(fontsize="small")


def _columns(tree: PyTree) -> np.ndarray:
    return np.hstack([np.reshape(leaf, (len(leaf), -1)) for leaf in jax.tree.leaves(tree)])


def _labels(tree: PyTree) -> list[str]:
    return [
        plain(jax.tree_util.keystr(path, simple=True, separator="/") or "p") + (str(list(i)) if i else "")
        for path, leaf in jax.tree.leaves_with_path(tree)
        for i in np.ndindex(np.shape(leaf)[1:])
    ]
