"""The linear-quadratic regulator, from SciPy's Riccati solver: the optimum to measure against."""

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg
from jaxtyping import Array, Float, PyTree

from jaxrl_tree.context.control import Plant
from jaxrl_tree.core.pytree import Struct


class Regulator(Struct):
    """u = trim - gain s, whose discounted cost is s' value s. Leading axes index many of them."""

    gain: Float[Array, "*batch action_dim n"]
    value: Float[Array, "*batch n n"]
    trim: Float[Array, "*batch action_dim"]

    def action(self, state: Float[Array, " n"]) -> Float[Array, " action_dim"]:
        """The action before any clipping."""
        return self.trim - self.gain @ state


def riccati(
    a: np.ndarray, b: np.ndarray, weights: np.ndarray, discount: float
) -> tuple[np.ndarray, np.ndarray]:
    """The gain and the value matrix for s' = A s + B u at a cost of (s, u)' weights (s, u)."""
    n = len(a)
    a, b, weights = (np.asarray(x, float) for x in (discount**0.5 * a, discount**0.5 * b, weights))
    weights = (weights + weights.T) / 2
    q, r, cross = weights[:n, :n], weights[n:, n:], weights[:n, n:]
    value = scipy.linalg.solve_discrete_are(a, b, q, r, s=cross)
    return np.linalg.solve(r + b.T @ value @ b, b.T @ value @ a + cross.T), value


def regulators(plant: Plant, contexts: PyTree, discount: float) -> Regulator:
    """One regulator for each of the stacked contexts, about the state 0 and the action that holds it."""
    a, b, weights, trim = jax.device_get(_linearise(plant, contexts))
    gains, values = zip(*(riccati(*each, discount) for each in zip(a, b, weights, strict=True)), strict=True)
    return Regulator(jnp.asarray(np.stack(gains)), jnp.asarray(np.stack(values)), jnp.asarray(trim))


@jax.jit
def _linearise(plant: Plant, contexts: PyTree) -> tuple[Array, ...]:
    rest, idle = jnp.zeros_like(plant.state_noise), jnp.zeros(plant.action_dim)

    def one(context: PyTree) -> tuple[Array, ...]:
        def cost(point: Array) -> Array:
            state, action = jnp.split(point, [len(rest)])
            return plant.charge(
                plant.nested(state), action, plant.nested(plant.advance(context, state, action))
            )

        drift, push = plant.advance(context, rest, idle), jax.jacfwd(plant.advance, 2)(context, rest, idle)
        trim = -jnp.linalg.solve(push.T @ push, push.T @ drift)
        a, b = jax.jacfwd(plant.advance, (1, 2))(context, rest, trim)
        return a, b, jax.hessian(cost)(jnp.concatenate([rest, trim])) / 2, trim

    return jax.vmap(one)(contexts)
