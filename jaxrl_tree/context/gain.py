"""The paper's discerner: p' = CD(x, p, e) (eq. 3), with no memory but the guess and no use of derivatives.

The paper leaves the form of CD open. A plain network keeps an error floor, and on some models never recovers.
Here it is p + G(x, p, e) e, which rests exactly when the feedback is zero.
"""

from typing import ClassVar

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray, PyTree

from jaxrl_tree import dhp
from jaxrl_tree.context.discerner import Opinion, guarded
from jaxrl_tree.context.family import Family
from jaxrl_tree.context.model import Guess, Model, Outputs, Survey
from jaxrl_tree.core import linalg
from jaxrl_tree.core.pytree import Struct, static

_SHRINK = 0.5  # inputs of unit variance would saturate the network


class Gain(Struct):
    """A network that gives the matrix G. It is a `Rule` and a `Trainable`."""

    hidden: tuple[int, ...] = static()
    weights: PyTree = None

    told: ClassVar[bool] = False

    def init(self, key: PRNGKeyArray, family: Family, model: Model, survey: Survey) -> "Gain":
        inputs = jnp.concatenate([model.centre, model.input_centre, model.unit])
        return self.replace(weights=self._network(model).init(key, inputs))

    def start(self, model: Model) -> Opinion:
        return Opinion(jnp.zeros_like(model.centre))

    fresh = start

    def step(
        self, model: Model, state: Opinion, x: PyTree, e: Outputs, seen: Bool[Array, " m"]
    ) -> tuple[Opinion, Float[Array, ""]]:
        p: Guess = state.mean
        gain = self._network(model).apply(self.weights, _SHRINK * jnp.concatenate([p, model.features(x), e]))
        moved = p + linalg.matvec(jnp.reshape(gain, (len(p), len(e))), e)  # type: ignore[arg-type]
        margin = (model.high - model.low) / 4  # the network knows nothing further out
        return Opinion(jnp.clip(moved, model.low - margin, model.high + margin)), jnp.zeros(())

    def observe(self, model: Model, state: Opinion, x: PyTree, y: Outputs) -> tuple[Opinion, Array]:
        return guarded(state, self.step(model, state, x, model.error(state.mean, x, y), jnp.isfinite(y))[0])

    def opinion(self, model: Model, state: Opinion) -> Opinion:
        return state

    def _network(self, model: Model) -> dhp.MLP:
        return dhp.MLP(len(model.centre) * len(model.unit), self.hidden)
