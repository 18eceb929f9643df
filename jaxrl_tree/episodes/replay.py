"""The replay: a ring of the latest transitions, and the n-step returns drawn from it."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from jaxrl_tree.core.pytree import Struct, all_finite, put, select, take

_EARLY, _CANDIDATES = 5, 8  # one draw in this many is the earliest in its episode of this many rows


class Transition(Struct):
    """One step, or many stacked.

    Attributes:
        observation: before it.
        action: in units in which the bounds are -1 and 1.
        reward: what it paid.
        following: the observation after it, from before any reset.
        terminated: whether the episode truly ended. A time limit is no such end.
        time: the steps of its episode before it. Unless that is 0, it follows on from the row before.
    """

    observation: Float[Array, "*rows dx"]
    action: Float[Array, "*rows dy"]
    reward: Float[Array, "*rows"]
    following: Float[Array, "*rows dx"]
    terminated: Bool[Array, "*rows"]
    time: Int[Array, "*rows"]


class Replay(Struct):
    """The rows, and how many have ever been stored. Row i is at i modulo the capacity."""

    rows: Transition
    count: Int[Array, ""]

    @classmethod
    def empty(cls, capacity: int, dx: int, dy: int) -> "Replay":
        seen, zeros = jnp.zeros((capacity, dx)), jnp.zeros(capacity)
        rows = Transition(seen, jnp.zeros((capacity, dy)), zeros, seen, zeros > 0, zeros.astype(jnp.int32))
        return cls(rows, jnp.zeros((), jnp.int32))

    @property
    def size(self) -> Int[Array, ""]:
        """How many rows are held."""
        return jnp.minimum(self.count, len(self.rows.reward))

    def add(self, row: Transition) -> "Replay":
        """Store a row, unless it is not finite."""
        sound, place = all_finite(row), self.count % len(self.rows.reward)
        return Replay(put(self.rows, place, select(sound, row, take(self.rows, place))), self.count + sound)

    def at(self, ages: Int[Array, " rows"]) -> Transition:
        """The rows of these ages, where the newest has age 0."""
        return jax.tree.map(lambda x: x[(self.count - 1 - ages) % len(x)], self.rows)

    def draw(self, key: PRNGKeyArray, rows: int) -> Int[Array, " rows"]:
        """Ages. Most are even, and some lean to the starts of episodes.

        A good policy spends most of its time at rest, but wins or loses its return on the way there.
        """
        ages = jax.random.randint(key, (_CANDIDATES, rows), 0, jnp.maximum(self.size, 1), jnp.int32)
        times = self.rows.time[(self.count - 1 - ages) % len(self.rows.time)]
        return ages[jnp.where(jnp.arange(rows) % _EARLY == 0, times.argmin(0), 0), jnp.arange(rows)]

    def returns(self, ages: Int[Array, " rows"], discount: Array, steps: int) -> tuple[Array, Array, Array]:
        """sum_k discount^k r_k over up to `steps` steps of one episode, a weight, and the next observation.

        The weight is discount^n after n steps, or 0 if the episode terminated.
        """
        row = self.at(ages)
        total, weight, following = row.reward, jnp.where(row.terminated, 0, discount), row.following
        going = jnp.ones(len(ages), bool)
        for k in range(1, steps):
            row = self.at(ages - k)
            going &= (ages >= k) & (row.time > 0)
            total += jnp.where(going, weight * row.reward, 0)
            weight *= jnp.where(going, jnp.where(row.terminated, 0, discount), 1)
            following = jnp.where(going[:, None], row.following, following)
        return total, weight, following
