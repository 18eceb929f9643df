"""What `context.learn` is compared with: networks that are trained to adapt to a few readings.

Each method predicts the readings at some queries from a unit's readings so far. `train` fits any of them.
"""

import dataclasses
import functools
from typing import Any, Protocol

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from jax import lax
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

Inputs = Float[Array, "rows k"]
Readings = Float[Array, "rows m"]

_BATCH, _QUERIES = 25, 10


class Method(Protocol):
    """A way of adapting."""

    def init(self, key: PRNGKeyArray, xs: Inputs, ys: Readings) -> PyTree:
        """The first weights."""

    def predict(self, weights: PyTree, xs: Inputs, ys: Readings, queries: Inputs) -> Readings:
        """After seeing xs and ys."""


class _Smooth(nn.Module):
    outputs: int
    width: int = 40

    @nn.compact
    def __call__(self, x: Array) -> Array:
        for _ in range(2):
            x = nn.silu(nn.Dense(self.width)(x))
        return nn.Dense(self.outputs)(x)


def _beside(xs: Inputs, vector: Array) -> Array:
    return jnp.concatenate([xs, jnp.broadcast_to(vector, (len(xs), len(vector)))], 1)


@dataclasses.dataclass(frozen=True)
class MAML:
    """All weights take a few steps of gradient descent (Finn, Abbeel and Levine, 2017)."""

    rate: float = 0.01
    steps: int = 2

    def init(self, key: PRNGKeyArray, xs: Inputs, ys: Readings) -> PyTree:
        return _Smooth(ys.shape[1]).init(key, xs)

    def predict(self, weights: PyTree, xs: Inputs, ys: Readings, queries: Inputs) -> Readings:
        apply: Any = _Smooth(ys.shape[1]).apply
        for _ in range(self.steps):
            slopes = jax.grad(lambda weights: ((apply(weights, xs) - ys) ** 2).mean())(weights)
            weights = optax.tree.add_scale(weights, -self.rate, slopes)
        return apply(weights, queries)


@dataclasses.dataclass(frozen=True)
class CAVIA:
    """Only a context vector, which is an input, takes those steps (Zintgraf and others, 2019)."""

    rate: float = 1.0
    steps: int = 2
    size: int = 5

    def init(self, key: PRNGKeyArray, xs: Inputs, ys: Readings) -> PyTree:
        return _Smooth(ys.shape[1]).init(key, _beside(xs, jnp.zeros(self.size)))

    def predict(self, weights: PyTree, xs: Inputs, ys: Readings, queries: Inputs) -> Readings:
        def apply(context: Array, xs: Inputs) -> Any:
            return _Smooth(ys.shape[1]).apply(weights, _beside(xs, context))

        context = jnp.zeros(self.size)
        for _ in range(self.steps):
            context -= self.rate * jax.grad(lambda context: ((apply(context, xs) - ys) ** 2).mean())(context)
        return apply(context, queries)


class _Reader(nn.Module):
    width: int

    @nn.compact
    def __call__(self, xs: Inputs, ys: Readings, queries: Inputs) -> Readings:
        pairs = _Smooth(self.width, self.width)(jnp.concatenate([xs, ys], 1))
        states: Any = nn.RNN(nn.GRUCell(self.width))(pairs)
        return _Smooth(ys.shape[1], self.width)(_beside(queries, states[-1]))


@dataclasses.dataclass(frozen=True)
class Recurrent:
    """No weight changes: a recurrent state holds the context (Prokhorov, Feldkamp and Tyukin, 2002)."""

    width: int = 48

    def init(self, key: PRNGKeyArray, xs: Inputs, ys: Readings) -> PyTree:
        return _Reader(self.width).init(key, xs, ys, xs)

    def predict(self, weights: PyTree, xs: Inputs, ys: Readings, queries: Inputs) -> Any:
        return _Reader(self.width).apply(weights, xs, ys, queries)


@functools.partial(jax.jit, static_argnames=("method", "shots", "num_steps"))
def train(
    method: Method,
    key: PRNGKeyArray,
    xs: Float[Array, "units rows k"],
    ys: Float[Array, "units rows m"],
    *,
    shots: int,
    rate: float = 3e-3,
    num_steps: int = 10_000,
) -> PyTree:
    """The weights, by Adam on the error at other rows after `shots` random rows of a random unit."""
    optimiser = optax.chain(
        optax.clip_by_global_norm(1.0), optax.adam(optax.cosine_decay_schedule(rate, num_steps))
    )

    def error(weights: PyTree, key: PRNGKeyArray) -> Array:
        unit_key, row_key = jax.random.split(key)
        unit, rows = (
            jax.random.randint(unit_key, (), 0, len(xs)),
            jax.random.permutation(row_key, xs.shape[1]),
        )
        seen, asked = rows[:shots], rows[shots : shots + _QUERIES]
        guessed = method.predict(weights, xs[unit, seen], ys[unit, seen], xs[unit, asked])
        return ((guessed - ys[unit, asked]) ** 2).mean()

    def step(carry: tuple[PyTree, Any], key: PRNGKeyArray) -> tuple[tuple[PyTree, Any], None]:
        weights, moments = carry
        slopes = jax.grad(lambda w: jax.vmap(error, (None, 0))(w, jax.random.split(key, _BATCH)).mean())(
            weights
        )
        moves, moments = optimiser.update(slopes, moments)
        return (optax.apply_updates(weights, moves), moments), None

    first_key, key = jax.random.split(key)
    weights = method.init(first_key, xs[0], ys[0])
    return lax.scan(step, (weights, optimiser.init(weights)), jax.random.split(key, num_steps))[0][0]
