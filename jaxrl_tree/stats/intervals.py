"""Summaries over seeds, with bootstrap intervals that keep their stated coverage at a handful of seeds."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy import stats

_RESAMPLES = 2000
_WORKING_SIZE = 2**22  # resampled numbers held at once
_TRIM = 0.25


class Estimate(NamedTuple):
    """A value and its confidence interval: floats, or arrays if the input had more axes than seeds."""

    value: Any
    low: Any
    high: Any

    def __format__(self, spec: str) -> str:
        """`value [low, high]`, each formatted by `spec`."""
        if np.ndim(self.value):
            return repr(self)
        return "{:{spec}} [{:{spec}}, {:{spec}}]".format(*self, spec=spec or ".4g")

    def __str__(self) -> str:
        return format(self)


def mean(values: ArrayLike, *, axis: int = 0, confidence: float = 0.95) -> Estimate:
    """The mean over the seeds along `axis`."""
    return _bootstrap(np.mean, [_seeds_last("values", values, axis)], confidence)


def iqm(values: ArrayLike, *, axis: int = 0, confidence: float = 0.95) -> Estimate:
    """The interquartile mean: that of the middle half of the seeds, which a few failed runs do not move."""

    def middle(x: np.ndarray, axis: int) -> np.ndarray:
        cut = int(_TRIM * x.shape[axis])
        return np.sort(x, axis)[..., cut : x.shape[axis] - cut].mean(axis)

    return _bootstrap(middle, [_seeds_last("values", values, axis)], confidence)


def paired(
    first: ArrayLike, second: ArrayLike, *, ratio: bool = False, axis: int = 0, confidence: float = 0.95
) -> Estimate:
    """The mean of `first - second` on the same seeds, or with `ratio` the quotient of their means.

    Seeds are resampled in pairs, so that what a seed does to both methods cancels.
    """
    a, b = _seeds_last("first", first, axis), _seeds_last("second", second, axis)
    if a.shape != b.shape:
        raise ValueError(
            f"first has shape {np.shape(first)} and second {np.shape(second)}, expected the same"
        )
    if ratio:
        return _bootstrap(lambda a, b, axis: a.mean(axis) / b.mean(axis), [a, b], confidence)
    return _bootstrap(np.mean, [a - b], confidence)


def _seeds_last(name: str, values: ArrayLike, axis: int) -> np.ndarray:
    array = np.asarray(values, float)
    if not -array.ndim <= axis < array.ndim or array.shape[axis] < 2:
        raise ValueError(f"{name} has shape {array.shape}, expected at least 2 seeds along axis {axis}")
    if len(bad := np.argwhere(~np.isfinite(array))):
        raise ValueError(f"{name} must be finite, but is {array[tuple(bad[0])]} at index {bad[0].tolist()}")
    return np.moveaxis(array, axis, -1)


def _bootstrap(statistic: Callable[..., Any], samples: list[np.ndarray], confidence: float) -> Estimate:
    """The percentile interval, stretched about the estimate by Student's correction.

    Resampling takes the spread of n seeds for the true one, so the plain interval is too narrow: at 5 seeds
    its 95% covers about 84%. The stretch makes it Student's interval for normal data, and tends to 1.
    """
    if not 0 < confidence < 1:
        raise ValueError(f"confidence must be between 0 and 1, got {confidence}")
    *shape, n = samples[0].shape
    tail = (1 + confidence) / 2
    stretch = math.sqrt(n / (n - 1)) * stats.t.ppf(tail, n - 1) / stats.norm.ppf(tail)
    columns = [sample.reshape(-1, n) for sample in samples]
    value = statistic(*columns, axis=-1)
    ends = np.empty((2, len(value)))
    width = max(1, _WORKING_SIZE // (n * _RESAMPLES))
    for start in range(0, len(value), width):
        ends[:, start : start + width] = stats.bootstrap(
            [column[start : start + width] for column in columns],
            statistic,
            n_resamples=_RESAMPLES,
            batch=max(1, _WORKING_SIZE // n),
            paired=True,
            axis=-1,
            confidence_level=confidence,
            method="percentile",
            rng=0,
        ).confidence_interval
    parts = value, *(value + stretch * (ends - value))
    return Estimate(*(part.reshape(shape) if shape else part.item() for part in parts))
