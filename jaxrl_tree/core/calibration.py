"""The centre and spread of a stream, so that defaults work in any units."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxrl_tree.core.pytree import Struct
from jaxrl_tree.core.xla import masked

WINDOW = 32
_TRIM = 3  # this many spikes in a window do no harm
_LARGEST = 1e30  # leaves room to add and subtract in float32


class Calibration(Struct):
    """Each coordinate takes its units from the first window of values in which it varies, and keeps them.

    Attributes:
        centre: the winsorised mean.
        spread: the winsorised standard deviation; 0 until the coordinate has varied.
        window: the latest values, while any coordinate waits.
        filled: how many of them are new.
    """

    centre: Float[Array, " n"]
    spread: Float[Array, " n"]
    window: Float[Array, "window n"]
    filled: Int[Array, ""]

    @classmethod
    def blank(cls, size: int) -> "Calibration":
        """Before any value."""
        return cls(jnp.zeros(size), jnp.zeros(size), jnp.zeros((WINDOW, size)), jnp.zeros((), jnp.int32))

    def standardise(self, value: Float[Array, " n"]) -> Float[Array, " n"]:
        """(value - centre) / spread, and 0 for a coordinate that has not varied or is not finite."""
        known = (self.spread > 0) & jnp.isfinite(value)
        score = jnp.where(known, value - self.centre, 0) / jnp.where(known, self.spread, 1)
        return jnp.clip(score, -_LARGEST, _LARGEST)

    def observe(self, value: Float[Array, " n"], valid: Bool[Array, ""]) -> "Calibration":
        """Take in one value, if it is `valid`."""
        wanted = valid & (self.spread == 0).any()

        def collect(old: Calibration) -> Calibration:
            window = masked.write(old.window, jnp.clip(value, -_LARGEST, _LARGEST), old.filled, where=wanted)
            filled = old.filled + wanted
            due = (filled == WINDOW) & (old.spread == 0)

            def measure(units: tuple[Array, Array]) -> tuple[Array, Array]:
                centre, spread = _winsorised_moments(window)
                return jnp.where(due, centre, units[0]), jnp.where(due, spread, units[1])

            centre, spread = masked.when(due.any(), measure, (old.centre, old.spread))
            return Calibration(centre, spread, window, jnp.where(filled == WINDOW, 0, filled))

        return masked.when(wanted, collect, self)

    def forget(self, condition: Bool[Array, ""]) -> "Calibration":
        """Wait for new units, if `condition`."""
        return self.replace(spread=jnp.where(condition, 0, self.spread))


def _ranked(values: Float[Array, "m n"], rank: int) -> Float[Array, " n"]:
    """`sort(values, 0)[rank]`, by counting: a sort would keep the loop from being one kernel."""
    smaller = lax.map(lambda row: (values < row[None]).sum(0), values)
    return jnp.where(smaller <= rank, values, -jnp.inf).max(0)


def _winsorised_moments(values: Float[Array, "m n"]) -> tuple[Array, Array]:
    median = _ranked(values, WINDOW // 2)
    size = jnp.abs(values - median)
    varies = size > 4 * jnp.finfo(values.dtype).eps * jnp.abs(median)  # by more than rounding
    # A rare event, such as one hit among misses, is all the variation there is, and must survive trimming.
    limit = jnp.maximum(_ranked(size, WINDOW - 1 - _TRIM), jnp.where(varies, size, _LARGEST).min(0))
    trimmed = jnp.clip((values - median) / limit[None], -1, 1)  # of order 1, so that squares cannot overflow
    return median + limit * trimmed.mean(0), jnp.where(varies.any(0), limit * trimmed.std(0), 0)
