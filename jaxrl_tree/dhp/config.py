"""The settings of a DHP run."""

from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxrl_tree.core import checks
from jaxrl_tree.core.pytree import static
from jaxrl_tree.dhp.optimiser import Factory, adam
from jaxrl_tree.dhp.trainer import Trainer


class Config(Trainer):
    """Make one with `create` or `paper`, which describe the fields."""

    episode_length: Float[Array, ""]
    actor: nn.Module | None = static()
    critic: nn.Module | None = static()
    potential: bool = static(default=True)
    fine: bool = static(default=False)  # stress the states near rest, as any problem with an `error` does

    @classmethod
    def create(
        cls,
        discount: float | Array = 0.99,
        *,
        num_steps: int = 3000,
        lookahead: int = 10,
        batch: int = 64,
        episode_length: float | Array | None = None,
        hidden: tuple[int, ...] | None = None,
        actor: nn.Module | None = None,
        critic: nn.Module | None = None,
        actor_rate: float | Array | None = None,
        critic_rate: float | Array | None = None,
        optimiser: Factory = adam,
        bootstrap: bool = True,
    ) -> "Config":
        """The defaults: n-step DHP.

        Args:
            discount: per step of the plant, from 0 to 1.
            num_steps: the updates that `train` makes. The learning rates fall to zero over them.
            lookahead: steps of the plant that an update unrolls before the critic takes over.
            batch: episodes run side by side. Every other one starts afresh at each update.
            episode_length: steps after which the others are cut, at the end of an update. A cut is not an
                end: the critic still looks past it. By default 2 / (1 - discount), at most 500.
            hidden: the hidden layers of the default networks, by default (32, 32); `()` makes them affine.
            actor: a flax module from one standardised observation vector to `action_dim` outputs.
            critic: a flax module from one standardised `Problem.inputs` vector either to the costate, with an
                output for each floating-point number of the state, or to a scalar whose gradient it is.
            actor_rate: the actor's first learning rate. By default 0.003, or 0.01 for affine networks, whose
                few weights have further to go.
            critic_rate: the critic's.
            optimiser: makes an optax optimiser from a learning rate, as `optax.adam` does.
            bootstrap: False ignores the critic, which leaves truncated backpropagation through time.
        """
        if hidden is not None and actor is not None and critic is not None:
            raise ValueError("hidden is for the default networks, but both actor and critic are given")
        hidden = (32, 32) if hidden is None else hidden
        usual = 3e-3 if hidden else 1e-2
        actor_rate, critic_rate = (usual if rate is None else rate for rate in (actor_rate, critic_rate))
        shared = cls.checked(
            discount, actor_rate, critic_rate, optimiser, num_steps, lookahead, batch, hidden, bootstrap
        )
        if episode_length is None:
            episode_length = 2 / jnp.maximum(1 - shared["discount"], 2 / 500)
        for name, network in ("actor", actor), ("critic", critic):
            if network is not None and not isinstance(network, nn.Module):
                raise ValueError(f"{name} must be an instance of flax.linen.Module, got {network!r}")
        length = checks.setting("episode_length", episode_length, 1)
        return cls(**shared, episode_length=length, actor=actor, critic=critic)

    @classmethod
    def paper(cls, discount: float | Array = 0.99, **settings: Any) -> "Config":
        """The paper's method: the critic takes over after one step, and its outputs are the costate itself.

        It takes the settings of `create`.
        """
        config = cls.create(discount, **{"lookahead": 1, "num_steps": 10_000, **settings})
        return config.replace(potential=False)
