"""A plant whose context changes, seen as a control problem and as a model to discern."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from jaxrl_tree import dhp
from jaxrl_tree.core import checks
from jaxrl_tree.core.ravel import ravel, unravel
from jaxrl_tree.dhp.problem import Action, conform

Vector = Float[Array, " n"]


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, eq=False)
class Plant:
    """A differentiable plant with hidden constants. The whole state is measured, with noise.

    Attributes:
        step: `(context, state, action) -> next state`. Context and state are any pytrees of floats.
        contexts: `key -> context`.
        cost: `(state, action, next state) -> scalar`.
        reset: `key -> state`. Spread it over the states that a jump can throw the plant into.
        action_dim: the length of an action.
        low: the least action.
        high: the greatest action.
        noise: the sensors' standard deviations: one number, or a pytree like the state.
        dwell: the mean number of steps between two jumps of the context.
    """

    step: Callable[[PyTree, PyTree, Action], PyTree]
    contexts: Callable[[PRNGKeyArray], PyTree]
    cost: Callable[[PyTree, Action, PyTree], Any]
    reset: Callable[[PRNGKeyArray], PyTree]
    action_dim: int
    low: Any = None
    high: Any = None
    noise: Any = 0.0
    dwell: float = 250.0

    def __post_init__(self) -> None:
        for name in "step", "contexts", "cost", "reset":
            if not callable(getattr(self, name)):
                raise ValueError(f"{name} must be a function, got {getattr(self, name)!r}")
        checks.setting("dwell", self.dwell, 2)
        for path, leaf in jax.tree.leaves_with_path(self.zeros):
            if not jnp.issubdtype(leaf.dtype, jnp.floating):
                name = ("reset", "contexts")[path[0].idx]
                raise ValueError(f"{name} gives a leaf of {leaf.dtype}, expected floats only")
        with jax.ensure_compile_time_eval():
            noise = self.sensor_noise
            if not checks.is_traced(noise) and not (jnp.isfinite(noise) & (noise >= 0)).all():
                raise ValueError(f"noise must be finite and not negative, got {self.noise}")

    def replace(self, **changes: Any) -> "Plant":
        """A copy with some fields changed."""
        return dataclasses.replace(self, **changes)

    @functools.cached_property
    def problem(self) -> dhp.Problem:
        """The problem over pairs (state, context), for a policy that is told the context."""

        def dynamics(key: PRNGKeyArray, pair: PyTree, action: Action) -> PyTree:
            state, context = pair
            return self.step(context, state, action), context

        def reset(key: PRNGKeyArray) -> PyTree:
            keys = jax.random.split(key)
            return self.reset(keys[0]), self.contexts(keys[1])

        return dhp.Problem(
            dynamics,
            lambda pair, action, following: self.cost(pair[0], action, following[0]),
            reset,
            self.action_dim,
            low=self.low,
            high=self.high,
        )

    def fixed(self, context: PyTree) -> dhp.Problem:
        """The problem in one context that never changes."""
        return dataclasses.replace(
            self.problem,
            dynamics=lambda key, state, action: self.step(context, state, action),
            cost=self.cost,
            reset=self.reset,
        )

    @functools.cached_property
    def zeros(self) -> tuple[PyTree, PyTree]:
        """A state and a context of zeros, for their structure."""
        shapes = jax.eval_shape(self.problem.start, jax.random.key(0))
        return jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), shapes)

    @property
    def sensor_noise(self) -> Vector:
        """`noise`, for each number of the state."""
        if jnp.isscalar(self.noise):
            return jnp.full(sum(x.size for x in jax.tree.leaves(self.zeros[0])), self.noise, float)
        return self.flat("noise", self.noise)

    def flat(self, name: str, state: PyTree) -> Vector:
        """A state as one vector, checked."""
        return ravel(conform(name, state, self.zeros[0]))

    def nested(self, vector: Vector) -> PyTree:
        """The inverse of `flat`."""
        return unravel(vector, self.zeros[0])

    def advance(self, context: PyTree, vector: Vector, action: Action) -> Vector:
        """`step` on a flat state."""
        return self.flat("the state from step", self.step(context, self.nested(vector), action))
