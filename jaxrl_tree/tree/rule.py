"""What a learning rule is. Rules work in standard units: stimuli and responses fill about [-1, 1]."""

import abc
from typing import Generic, TypeVar

from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from jaxrl_tree.core.gaussian import Gaussian
from jaxrl_tree.core.pytree import Struct
from jaxrl_tree.tree.branches import Branches

Stimulus = Float[Array, " dx"]
Response = Float[Array, " dy"]
Scalar = Float[Array, ""]

STIMULUS_SD = 3**-0.5  # that of a uniform stimulus on [-1, 1]


class Nodes(Struct):
    """The tree of Gaussians. Each rule adds its own records of reward.

    Attributes:
        branches: the shape of the tree.
        joint: each node's Gaussians over (stimulus, response). Those of one node share a stimulus marginal.
    """

    branches: Branches
    joint: Gaussian  # [nodes, slots]


class Choice(Struct):
    """Which Gaussian responded, and the standard normal noise that gave its response."""

    node: Int[Array, "*batch"]
    slot: Int[Array, "*batch"]
    noise: Float[Array, "*batch dy"]


class Candidates(Struct):
    """The Gaussians that may respond to one stimulus: p(y | x) of eq. 5."""

    log_weight: Float[Array, " candidates"]
    response: Gaussian  # [candidates]
    node: Int[Array, " candidates"]
    slot: Int[Array, " candidates"]


class Events(Struct):
    """What one reward did to the tree. `restarted` asks for the rewards' units to be measured again."""

    grew: Bool[Array, ""]
    pruned: Bool[Array, ""]
    restarted: Bool[Array, ""]


N = TypeVar("N", bound=Nodes)


class Rule(Struct, Generic[N], abc.ABC):
    """How a tree responds and learns. The fields of a subclass are its settings."""

    @abc.abstractmethod
    def init(self, dx: int, dy: int, depth: int) -> N:
        """A lone root."""

    @abc.abstractmethod
    def respond(self, nodes: N, key: PRNGKeyArray, x: Stimulus) -> tuple[Response, Choice]:
        """A draw from `candidates`, by one descent."""

    @abc.abstractmethod
    def best(self, nodes: N, x: Stimulus) -> Response:
        """The response without exploration."""

    @abc.abstractmethod
    def candidates(self, nodes: N, x: Stimulus) -> Candidates:
        """The exact distribution of `respond`."""

    @abc.abstractmethod
    def learn(
        self,
        nodes: N,
        key: PRNGKeyArray,
        x: Stimulus,
        choice: Choice,
        reward: Scalar,
        weight: Scalar,
        where: Bool[Array, ""],
    ) -> tuple[N, Events]:
        """Learn from a standardised reward, with a weight in (0, 1]. Nothing changes unless `where`."""

    @abc.abstractmethod
    def masses(self, nodes: N) -> Float[Array, "nodes slots"]:
        """The coefficients alpha of eq. 4: they sum to 1 over the leaves, and are 0 elsewhere."""

    @abc.abstractmethod
    def coarsen(self, nodes: N, depth: int) -> N:
        """The tree at a lower resolution (eq. 1), for reading only."""
