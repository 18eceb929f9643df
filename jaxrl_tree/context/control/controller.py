"""A controller, its settings and its networks."""

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

from jaxrl_tree import dhp
from jaxrl_tree.context.config import Config as DiscernerConfig
from jaxrl_tree.context.control.plant import Plant
from jaxrl_tree.context.discerner import Discerner
from jaxrl_tree.core import checks, linalg
from jaxrl_tree.core.pytree import Struct
from jaxrl_tree.dhp.problem import Action


class Config(Struct):
    """The settings of the two learners. Make one with `create`."""

    policy: dhp.Config
    discerner: DiscernerConfig
    mismatch: Float[Array, ""]

    @property
    def num_steps(self) -> int:
        """The updates of a whole run: the policy's, and then the discerner's."""
        return self.policy.num_steps + self.discerner.num_steps

    @classmethod
    def create(
        cls,
        discount: float | Array | None = None,
        *,
        mismatch: float | Array = 0.2,
        policy: dhp.Config | None = None,
        discerner: DiscernerConfig | None = None,
    ) -> "Config":
        """The defaults.

        Args:
            discount: of the plant's cost, per step; by default 0.99.
            mismatch: the error allowed to one step of the model, as a share of the context's effect on it.
            policy: a `dhp.Config`, in place of the default one and of `discount`.
            discerner: a `context.Config`, in place of the default one.
        """
        if discount is not None and policy is not None:
            raise ValueError("discount cannot be used beside policy: give it to dhp.Config.create instead")
        return cls(
            dhp.Config.create(0.99 if discount is None else discount) if policy is None else policy,
            DiscernerConfig.create() if discerner is None else discerner,
            checks.setting("mismatch", mismatch),
        )


class Controller(Struct):
    """What `train` gives.

    Attributes:
        config: the policy's settings, with its networks.
        policy: the DHP learner over pairs (state, context).
        discerner: guesses the context from each step of the plant.
        slack: the error allowed to one step of the model, for each number of the state.
    """

    config: dhp.Config
    policy: dhp.State
    discerner: Discerner
    slack: Float[Array, " n"]


class Scheduled(nn.Module):
    """`dhp.Residual`, plus a gain on the state that is a function of the context.

    A sum of layers is slow to learn a product, such as a gain that changes sign with the actuator's.

    Attributes:
        outputs: the size of the output.
        states: how many of the inputs are the state; the rest are the context.
        hidden: the sizes of the hidden layers.
    """

    outputs: int
    states: int
    hidden: tuple[int, ...]

    @nn.compact
    def __call__(self, x: Float[Array, " inputs"]) -> Float[Array, " outputs"]:
        state, context = jnp.split(x, [self.states])
        gain = dhp.Residual(self.outputs * (self.states + 1), self.hidden)(context).reshape(self.outputs, -1)
        return linalg.matvec(gain, jnp.append(state, 1)) + dhp.Residual(self.outputs, self.hidden)(x)


class ScheduledPotential(nn.Module):
    """`dhp.Potential` on `Scheduled` coefficients. No action moves the context, so it is given no slope."""

    states: int
    hidden: tuple[int, ...]

    @nn.compact
    def __call__(self, x: Float[Array, " inputs"]) -> Float[Array, ""]:
        state, context = jnp.split(x, [self.states])
        x = jnp.concatenate([state, jax.lax.stop_gradient(context)])
        return linalg.dot(Scheduled(self.states + 1, self.states, self.hidden)(x), jnp.append(state / 2, 1))


def policy(controller: Controller, plant: Plant, state: PyTree, context: PyTree) -> Action:
    """The action if the state and the context are known."""
    return dhp.policy(controller.config, controller.policy, plant.problem, (state, context))


def with_networks(config: dhp.Config, plant: Plant) -> dhp.Config:
    """`config`, with `Scheduled` networks wherever it names none."""
    states = len(plant.sensor_noise)
    return config.replace(
        actor=config.actor or Scheduled(plant.action_dim, states, config.hidden),
        critic=config.critic or ScheduledPotential(states, config.hidden),
    )
