"""The settings of a discerner and of its training."""

from typing import Any, Protocol

from jaxtyping import Array, Bool, Float, PRNGKeyArray, PyTree

from jaxrl_tree.context.default import GaussianSum
from jaxrl_tree.context.family import Family
from jaxrl_tree.context.gain import Gain
from jaxrl_tree.context.model import Model, Outputs, Survey
from jaxrl_tree.core import checks
from jaxrl_tree.core.pytree import static
from jaxrl_tree.dhp.optimiser import Factory, adam
from jaxrl_tree.dhp.trainer import Trainer

MAX_LEAVES = 1024


class Trainable(Protocol):
    """What DHP needs of a `Rule`: `weights`, and a differentiable step on states with a field `mean`."""

    @property
    def weights(self) -> PyTree:
        """What is learned. It must be a field, so that `replace` can set it."""

    @property
    def told(self) -> bool:
        """Whether training is told of jumps, to start again from `fresh`, and is spared outliers."""

    def init(self, key: PRNGKeyArray, family: Family, model: Model, survey: Survey) -> Any:
        """The rule with its first weights."""

    def fresh(self, model: Model) -> Any:
        """The state of a step before any observation."""

    def step(
        self, model: Model, state: Any, x: PyTree, e: Outputs, seen: Bool[Array, " m"]
    ) -> tuple[Any, Array]:
        """The next state, and any cost besides its error."""


class Config(Trainer):
    """Make one with `create` or `paper`, which describe the fields."""

    rule: Trainable
    power: Float[Array, ""]
    episode_length: int = static()
    contexts: int | None = static()

    @classmethod
    def create(
        cls,
        discount: float | Array = 0.9,
        *,
        num_steps: int = 400,
        lookahead: int = 10,
        batch: int = 8,
        episode_length: int = 50,
        contexts: int | None = None,
        power: float | Array = 0.25,
        hidden: tuple[int, ...] = (16,),
        actor_rate: float | Array = 6e-3,
        critic_rate: float | Array = 1e-2,
        optimiser: Factory = adam,
        bootstrap: bool = True,
        leaves: int | None = None,
        capacity: int | None = None,
        beam: int | None = None,
        rule: Trainable | None = None,
    ) -> "Config":
        """The defaults: a Gaussian sum of learned Kalman filters with a memory, trained by n-step DHP.

        Args:
            discount: per observation, from 0 to 1.
            num_steps: the updates that `train` makes. The learning rates fall to zero over them.
            lookahead: observations that an update unrolls before the critic takes over.
            batch: streams run side by side, which jump at different times.
            episode_length: observations of one context in training, rounded up to whole lookaheads.
            contexts: train on only this many contexts of the family; by default each one is new.
                The memory then starts with those.
            power: the utility is (mean e^2)^power / power, and its logarithm at 0.
            hidden: the hidden layers of the discerner's network and of the critic.
            actor_rate: the discerner's first learning rate.
            critic_rate: the critic's.
            optimiser: makes an optax optimiser from a learning rate, as `optax.adam` does.
            bootstrap: False ignores the critic, which leaves truncated backpropagation through time.
            leaves: of the memory's tree, by default 16; 0 turns the memory off.
            capacity: the latest contexts that the memory keeps, by default 256.
            beam: the most leaves that are tried after a jump, by default 16.
            rule: a discerner of your own, in place of the default.
        """
        shared = cls.checked(
            discount, actor_rate, critic_rate, optimiser, num_steps, lookahead, batch, hidden, bootstrap
        )
        memory = {"leaves": leaves, "capacity": capacity, "beam": beam}
        if rule is not None and (given := [name for name, value in memory.items() if value is not None]):
            raise ValueError(f"{' and '.join(given)} cannot be used: only the default discerner has a memory")
        default = GaussianSum(
            shared["hidden"],
            checks.integer("leaves", 16 if leaves is None else leaves, 0, MAX_LEAVES),
            checks.integer("capacity", 256 if capacity is None else capacity),
            checks.integer("beam", 16 if beam is None else beam),
        )
        return cls(
            **shared,
            rule=default if rule is None else rule,
            power=checks.setting("power", power, 0, 1),
            episode_length=checks.integer("episode_length", episode_length, 2),
            contexts=None if contexts is None else checks.integer("contexts", contexts, 2),
        )

    @classmethod
    def paper(cls, discount: float | Array = 0.5, **settings: Any) -> "Config":
        """The paper's method: a memoryless network, one-step DHP, and 50 contexts of 100 observations each.

        It takes the settings of `create`, but has no memory.
        """
        paper = {"num_steps": 20_000, "lookahead": 1, "batch": 1, "episode_length": 100, "contexts": 50}
        completions = {"power": 0.0, "hidden": (32,), "actor_rate": 3e-3, "critic_rate": 5e-4}
        config = cls.create(discount, **{**paper, **completions, **settings, "rule": Gain(())})
        return config.replace(rule=settings.get("rule") or Gain(config.hidden))
