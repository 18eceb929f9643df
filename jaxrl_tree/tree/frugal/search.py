"""Choosing a response from a leaf's posterior. Here it is an offset from the guide, in the leaf's units."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxrl_tree.core import linalg
from jaxrl_tree.tree.frugal import process
from jaxrl_tree.tree.frugal.process import Points, Posterior

Responses = Float[Array, "candidates dy"]

UNIFORM, RECALLED, _LATEST = 24, 40, 4  # the first candidates; the last few of the recalled are the latest
_ROUNDS, _CLOUD, _SHRINK = 3, 6, 0.3  # then clouds of mirrored pairs about the best, each this much narrower


@dataclasses.dataclass(frozen=True)
class Search:
    """The candidates for one stimulus.

    Attributes:
        posterior: the leaf's.
        s: the stimulus and the time.
        points: the memories.
        held: how many there are.
        allow: moves responses to the nearest that are allowed.
        pending: trials whose rewards are awaited.
    """

    posterior: Posterior
    s: Float[Array, " dx+1"]
    points: Points
    held: Int[Array, ""]
    allow: Callable[[Responses], Responses]
    pending: Points | None = None

    def recall(self, points: Points) -> Responses:
        """The responses of some trials, carried along the shear to this stimulus."""
        s, a = jnp.split(points, [len(self.s)], 1)
        return a + linalg.matvec(self.posterior.theta.shear[None], self.s[None] - s)

    def some(self, key: PRNGKeyArray) -> Responses:
        """Recalled from random memories, and from the latest."""
        rows = (jax.random.uniform(key, (RECALLED,)) * self.held).astype(jnp.int32)
        latest = jnp.maximum(self.held - 1 - jnp.arange(RECALLED, dtype=jnp.int32), 0)
        return self.recall(self.points[jnp.where(jnp.arange(RECALLED) < _LATEST, latest, rows)])

    def best(self, candidates: Responses, width: Callable[[Responses], Array]) -> tuple[Array, Array]:
        """The candidate with the highest mean + width * deviation, and that value."""
        candidates = self.allow(candidates)
        points = jnp.concatenate([jnp.tile(self.s, (len(candidates), 1)), candidates], 1)
        mean, deviation = self.posterior.predict(points, self.pending)
        values = mean + width(candidates) * deviation
        return linalg.take(candidates, values.argmax(), 0), values.max()

    def climb(self, key: PRNGKeyArray, candidates: Responses, width: Callable[[Responses], Array]) -> Array:
        """`best`, refined by ever narrower clouds."""
        found, top = self.best(candidates, width)
        reach = jnp.minimum(jnp.exp(self.posterior.theta.lengths[len(self.s) :]), 1)
        for i, noise in enumerate(jax.random.normal(key, (_ROUNDS, _CLOUD, len(found)))):
            steps = _SHRINK ** (i + 1) * reach[None] * noise
            other, value = self.best(found[None] + jnp.concatenate([steps, -steps]), width)
            found, top = jnp.where(value > top, other, found), jnp.maximum(value, top)
        return found

    def widest_hole(self, candidates: Responses, walls: Float[Array, " candidates"]) -> tuple[Array, Array]:
        """The candidate farthest from every recalled response, and that distance. `walls` caps each one's."""
        gaps = process.distances(candidates, self.recall(self.points))
        gaps = jnp.where(jnp.arange(len(self.points))[None] < self.held, gaps, jnp.inf).min(1)
        if self.pending is not None:
            gaps = jnp.fmin(gaps, jnp.nanmin(process.distances(candidates, self.recall(self.pending)), 1))
        gaps = jnp.minimum(jnp.sqrt(gaps), walls)
        return self.allow(candidates)[gaps.argmax()], gaps.max()
