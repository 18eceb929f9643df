"""A discerner or an estimator for a real rig: one reading at a time, in NumPy."""

from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from jaxrl_tree import context, store
from jaxrl_tree.agents import resident
from jaxrl_tree.agents.loop import Loop
from jaxrl_tree.agents.resident import Layout, Resident
from jaxrl_tree.context import control
from jaxrl_tree.store import pytrees


class Tracker:
    """Follows a model's parameters, and a plant's hidden state. It compiles when it is made.

    Args:
        discerner: a `context.Discerner`, or a `control.Estimator`.
        plant: the model, which only an estimator needs.
    """

    def __init__(
        self, discerner: context.Discerner | control.Estimator, plant: control.Plant | None = None
    ) -> None:
        if not isinstance(discerner, context.Discerner | control.Estimator):
            raise ValueError(
                f"discerner is a {type(discerner).__name__}, expected a Discerner or an Estimator"
            )
        if isinstance(discerner, control.Estimator) != (plant is not None):
            raise ValueError("plant must be given with an Estimator, and only with one")
        self.discerner, self.plant = discerner, plant
        self._loop = None if plant is None else Loop(discerner, plant)
        if self._loop is not None:
            self._resident = self._loop.resident
            return
        assert isinstance(discerner, context.Discerner)
        program = discerner.model.program
        self._x, self._y = x, y = Layout("x", program.inputs.like), Layout("y", program.output.like)

        def step(belief: context.Belief, message: Array) -> tuple[context.Belief, Array]:
            belief, info = context.observe(
                discerner, belief, x.nested(message[: x.size]), y.nested(message[x.size :])
            )
            return belief, jnp.array(jax.tree.leaves(info), float)

        self._resident = Resident(step, context.prior(discerner), x.size + y.size)

    def observe(self, x: PyTree, y: Any, signal: PyTree = None) -> context.Info:
        """Take in an input and its reading. For a plant, x is the action that led to the reading.

        NaN or None marks a missing number. A plant's first reading follows no action, so x may then be None.
        """
        if self._loop is not None:
            flags = self._loop.step(x, y, signal)
        elif signal is not None:
            raise ValueError("signal is for a plant that has signals, and a discerner takes none")
        else:
            flags = self._resident.call(np.concatenate([*self._x.flat(x), *self._y.flat(y)]))
        skipped, missing, outlier = flags[:3].tolist()
        return context.Info(bool(skipped), int(missing), bool(outlier))  # type: ignore[arg-type]

    @property
    def belief(self) -> context.Belief:
        """All that is known of the context, in NumPy."""
        return self._resident.held if self._loop is None else self._loop.estimate.belief

    @property
    def params(self) -> PyTree:
        """The guess."""
        return self.belief.params

    @property
    def std(self) -> PyTree:
        """Its standard deviations."""
        return self.belief.std

    @property
    def estimate(self) -> control.Estimate:
        """All that is known of a plant, in NumPy: `estimate.state` is its state."""
        if self._loop is None:
            raise ValueError("a discerner has no state of a plant: read params, std or belief")
        return self._loop.estimate

    def forecast(self, x: PyTree) -> context.Forecast:
        """A discerner's forecast of the next reading. The first call compiles."""
        if not isinstance(self.discerner, context.Discerner):
            raise ValueError("forecast is for a discerner: control.track gives a plant's forecasts")
        return jax.device_get(context.forecast(self.discerner, self.belief, x))

    def save(self, path: store.PathLike) -> None:
        """Write the discerner or estimator, and all that it has found, to one file."""
        resident.write(path, self, {"discerner": self.discerner, "held": self._resident.held})

    @classmethod
    def load(cls, path: store.PathLike, like: context.Discerner | control.Plant | None = None) -> Self:
        """The tracker that `save` wrote. It goes on as that one would have.

        `like` is an estimator's plant, or any discerner of the same family. A learned one needs none.
        """
        parts, plant = resident.read(path, cls)[0], like if isinstance(like, control.Plant) else None
        tracker = cls(pytrees.restore(path, parts["discerner"], None if plant else like), plant)
        tracker._resident.hold(pytrees.restore(path, parts["held"], tracker._resident.held))
        return tracker
