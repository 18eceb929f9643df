"""Learning curves."""

from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from jaxrl_tree import stats
from jaxrl_tree.core import checks
from jaxrl_tree.core.values import exact
from jaxrl_tree.plot.text import plain

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def learning_curve(
    ax: "Axes",
    values: ArrayLike,
    label: str | None = None,
    *,
    every: int = 1,
    points: int = 100,
    **style: Any,
) -> None:
    """The mean over seeds, with its 95% band.

    Args:
        ax: where to draw.
        values: [seeds, rows], such as `history.reward`, or [rows] for one seed and no band.
        label: for the legend.
        every: the steps in a row, if the run was recorded with `Record(every=...)`.
        points: rows are averaged in this many blocks. Values that are not finite are left out.
        style: passed to `ax.plot`.
    """
    values = np.atleast_2d(exact("values", values))
    if values.ndim != 2 or not values.size:
        raise ValueError(f"values has shape {values.shape}, expected (seeds, rows)")
    blocks = np.array_split(
        np.ma.masked_invalid(values), min(checks.integer("points", points), values.shape[1]), axis=1
    )
    means = np.ma.stack([block.mean(1) for block in blocks], 1).filled(np.nan)
    known = np.isfinite(means).all(0)
    steps, means = every * np.cumsum([block.shape[1] for block in blocks])[known], means[:, known]
    (line,) = ax.plot(steps, means.mean(0), label=label and plain(label), **style)
    if len(means) > 1:
        _, low, high = stats.mean(means)
        ax.fill_between(steps, low, high, color=line.get_color(), alpha=0.25, lw=0)
    ax.set(xlabel="step", ylabel="reward")
