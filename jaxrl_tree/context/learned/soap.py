"""SOAP (Vyas and others, 2024): Adam in the eigenbasis of each weight matrix's gradients. Optax lacks it."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jaxtyping import Array

_MOMENTUM, _DECAY = 0.9, 0.97


def soap(rate: optax.Schedule, period: int) -> optax.GradientTransformation:
    """For a list of matrices. The bases, of the running G G' and G' G, are renewed every `period` steps."""

    def init(weights: Any) -> Any:
        sides = [[jnp.zeros((n, n)) for n in w.shape] for w in weights]
        zeros = jax.tree.map(jnp.zeros_like, weights)
        return jnp.zeros((), jnp.int32), zeros, zeros, sides, sides

    def update(gradients: Any, state: Any, params: Any = None) -> tuple[list[Array], Any]:
        count, first, second, sides, bases = state
        bases = lax.cond(
            count % period == 0, lambda: jax.tree.map(lambda x: jnp.linalg.eigh(x)[1], sides), lambda: bases
        )

        def rotated(matrices: list[Array]) -> list[Array]:
            return [left.T @ x @ right for x, (left, right) in zip(matrices, bases, strict=True)]

        first = optax.tree.update_moment(gradients, first, _MOMENTUM, 1)
        second = optax.tree.update_moment(rotated(gradients), second, _DECAY, 2)
        sides = optax.tree.update_moment([[g @ g.T, g.T @ g] for g in gradients], sides, _DECAY, 1)
        means = rotated(optax.tree.bias_correction(first, _MOMENTUM, count + 1))
        squares = optax.tree.bias_correction(second, _DECAY, count + 1)
        moves = [
            -rate(count) * left @ (mean / (jnp.sqrt(square) + 1e-8)) @ right.T
            for mean, square, (left, right) in zip(means, squares, bases, strict=True)
        ]
        return moves, (count + 1, first, second, sides, bases)

    return optax.GradientTransformation(init, update)
