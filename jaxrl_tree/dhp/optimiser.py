"""Gradient descent for an actor or a critic, with every setting a leaf and all progress in the state."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float, Int, PyTree

from jaxrl_tree.core import checks
from jaxrl_tree.core.pytree import Struct, all_finite, select, static

Factory = Callable[..., optax.GradientTransformation]

ADAM: Factory = functools.partial(optax.adam, b2=0.99)  # the targets move, so old gradients should fade


class Trainee(Struct):
    """A network in training.

    Attributes:
        weights: what is learned.
        moments: the optax state.
        step: updates attempted, which is the place in the rate schedule.
        skipped: updates dropped because they were not finite.
    """

    weights: PyTree
    moments: PyTree
    step: Int[Array, ""]
    skipped: Int[Array, ""]


class Optimiser(Struct):
    """Clipped descent whose rate falls along a cosine. Make one with `create`."""

    rate: Float[Array, ""]
    horizon: Float[Array, ""]
    final: Float[Array, ""]
    clip: Float[Array, ""]
    factory: Factory = static()

    @classmethod
    def create(
        cls,
        rate: float | Array,
        horizon: float | Array,
        *,
        final: float | Array = 0.0,
        clip: float | Array = 1.0,
        factory: Factory = ADAM,
    ) -> "Optimiser":
        """Validate the settings.

        Args:
            rate: the first learning rate.
            horizon: the number of updates over which it falls.
            final: the share of `rate` left from then on; 1 keeps it constant.
            clip: the largest global norm of a gradient.
            factory: makes an optax optimiser from a learning rate, as `optax.adam` does.
        """
        if not callable(factory):
            raise ValueError(
                "the optimiser must be a function of the learning rate, such as optax.adam "
                f"(not optax.adam(1e-3)), got a {type(factory).__name__}"
            )
        return cls(
            checks.setting("rate", rate),
            checks.setting("horizon", horizon, positive=True),
            checks.setting("final", final, 0, 1),
            checks.setting("clip", clip, positive=True),
            factory,
        )

    def rate_at(self, step: Int[Array, ""]) -> Float[Array, ""]:
        """The learning rate of one update."""
        left = (1 + jnp.cos(jnp.pi * jnp.minimum(step.astype(float) / self.horizon, 1))) / 2
        return self.rate * (self.final + (1 - self.final) * left)

    def init(self, weights: PyTree) -> Trainee:
        """Start training these weights."""
        zero = jnp.zeros((), jnp.int32)
        return Trainee(weights, self.factory(self.rate).init(weights), zero, zero)

    def descend(self, trainee: Trainee, gradient: PyTree) -> tuple[Trainee, Bool[Array, ""]]:
        """One update, and whether it was skipped: one that is not finite changes only the counters."""
        shrink = jnp.minimum(1, self.clip / optax.tree.norm(gradient))
        clipped = jax.tree.map(lambda g: g * shrink.astype(g.dtype), gradient)
        rule = self.factory(self.rate_at(trainee.step))
        change, moments = rule.update(clipped, trainee.moments, trainee.weights)
        new = optax.apply_updates(trainee.weights, change), moments
        sound = (shrink > 0) & all_finite(new[0])  # a norm that is NaN or overflows fails the first test
        weights, moments = select(sound, new, (trainee.weights, trainee.moments))
        return Trainee(
            weights, moments, trainee.step + 1, trainee.skipped + (~sound).astype(jnp.int32)
        ), ~sound
