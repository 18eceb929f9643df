"""Gradient descent for an actor or a critic, with every setting a leaf and all progress in the state."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float, Int, PyTree

from jaxrl_tree.core import checks
from jaxrl_tree.core.pytree import Struct, all_finite, select, static

Factory = Callable[..., optax.GradientTransformation]

_AFTERWARDS = 0.1  # the share of the first rate with which training goes on past its horizon


def adam(rate: Float[Array, ""]) -> optax.GradientTransformation:
    """The default. The targets move, so old gradients should fade sooner than they do in plain Adam."""
    return optax.adam(rate, b2=0.99)


class Trainee(Struct):
    """A network in training.

    Attributes:
        weights: what is learned.
        moments: the arrays of the optax state, by their paths, so that a saved file holds no optax types.
        step: updates attempted, which is the place in the rate schedule.
        skipped: updates dropped because they were not finite.
    """

    weights: PyTree
    moments: dict[str, Array]
    step: Int[Array, ""]
    skipped: Int[Array, ""]

    @property
    def stalled(self) -> Bool[Array, ""]:
        """Whether most updates were skipped."""
        return self.skipped > self.step // 2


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
        factory: Factory = adam,
    ) -> "Optimiser":
        """Validate the settings.

        Args:
            rate: the first learning rate.
            horizon: the number of updates over which it falls.
            final: the share of `rate` left from then on; 1 keeps it constant. If that is 0, any further
                updates get a tenth of `rate`, so that they still learn.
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
        schedule = optax.cosine_decay_schedule(self.rate, 1, self.final)  # its length cannot be traced
        done = step.astype(float) / self.horizon
        return jnp.where((done >= 1) & (self.final == 0), _AFTERWARDS * self.rate, schedule(done))

    def init(self, weights: PyTree) -> Trainee:
        """Start training these weights."""
        zero = jnp.zeros((), jnp.int32)
        return Trainee(weights, _by_path(self._chain(self.rate).init(weights)), zero, zero)

    def descend(self, trainee: Trainee, gradient: PyTree) -> tuple[Trainee, Bool[Array, ""]]:
        """One update, and whether it was skipped: one that is not finite changes only the counters."""
        chain = self._chain(self.rate_at(trainee.step))
        blank = jax.eval_shape(chain.init, trainee.weights)
        if (needed := _by_path(blank)).keys() != trainee.moments.keys():
            raise ValueError(
                f"the state was trained with another optimiser: it has {list(trainee.moments)}, "
                f"expected {list(needed)}"
            )
        moments = jax.tree.unflatten(jax.tree.structure(blank), [trainee.moments[path] for path in needed])
        try:
            change, moments = chain.update(gradient, moments, trainee.weights)
        except TypeError as error:
            raise ValueError(
                "the optimiser must work from gradients alone. DHP has no loss for a line search, as in "
                f"optax.lbfgs, to evaluate ({error})"
            ) from error
        new = optax.apply_updates(trainee.weights, change), _by_path(moments)
        # `optax.apply_if_finite` would miss a norm that overflows, and weights that do.
        skipped = ~all_finite((optax.tree.norm(gradient), new[0]))
        weights, moments = select(skipped, (trainee.weights, trainee.moments), new)
        return Trainee(
            weights, moments, trainee.step + 1, trainee.skipped + skipped.astype(jnp.int32)
        ), skipped

    def _chain(self, rate: Float[Array, ""]) -> optax.GradientTransformation:
        return optax.chain(optax.clip_by_global_norm(self.clip), self.factory(rate))


def _by_path(state: optax.OptState) -> dict[str, Any]:
    return {jax.tree_util.keystr(path): leaf for path, leaf in jax.tree.leaves_with_path(state)}
