"""What a learning rule is: a few pure functions, with one node in and one node out.

A rule defines two pytrees: its `Node`, and what the whole tree has in common, its `Shared`. The driver
stores them, finds the nodes that a decision concerns, and discards a result that is not wanted, so a rule
never sees a table or a mask. Rules work in standard units: stimuli and responses fill about [-1, 1].
"""

import abc
import dataclasses
from collections.abc import Callable
from typing import Any, Generic, Self, TypeVar

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray

from jaxrl_tree.core import linalg
from jaxrl_tree.core.gaussian import Gaussian
from jaxrl_tree.core.pytree import Struct

Stimulus = Float[Array, " dx"]
Response = Float[Array, " dy"]
Scalar = Float[Array, ""]
Flag = Bool[Array, ""]

Node = TypeVar("Node")
Shared = TypeVar("Shared")

STIMULUS_SD = 3**-0.5  # that of a uniform stimulus on [-1, 1]
_TRUSTED = 16  # how many times its usual squared distance from a node a stimulus may lie


class Policy(Struct):
    """One node's p(y | x): a mixture of experts. A subclass can carry more from `policy` to `learn`.

    Attributes:
        shares: each expert's chance to respond.
        responses: their Gaussians over y.
        best: the expert whose mean is the response without exploration.
    """

    shares: Float[Array, " experts"]
    responses: Gaussian
    best: Int[ArrayLike, ""]


class Components(Struct):
    """One node's part of the behaviour distribution p(x, y) of eq. 4.

    Attributes:
        joint: its experts' Gaussians over (x, y). They share a stimulus marginal.
        shares: their weights within the node.
        mass: the node's weight: beside the other leaves if gated, and beside its sibling if soft.
    """

    joint: Gaussian
    shares: Float[Array, "*nodes experts"]
    mass: Float[Array, "*nodes"]


class Trial(Struct):
    """A decision with its reward.

    Attributes:
        x: the stimulus.
        expert: who responded.
        noise: the standard normal draw that gave its response.
        reward: standardised.
        weight: in (0, 1]; below 1 if the tree has become less likely to make this decision.
    """

    x: Stimulus
    expert: Int[Array, ""]
    noise: Response
    reward: Scalar
    weight: Scalar


class Place(Struct):
    """Where a node stands in the tree.

    Attributes:
        root: whether it is the root.
        leaves: the size of the whole tree.
        shortfall: in a gated tree, the last `Lesson.shortfall` of a leaf, or their sum under a node.
    """

    root: Flag
    leaves: Scalar
    shortfall: Scalar


class Lesson(Struct):
    """What `learn` asks of the driver.

    Attributes:
        review: the node is due for `review`.
        heeded: if not, the node stays as it was, and only the shared part changes.
        shortfall: how far this leaf has lately earned less than it did; see `GatedRule.fails`.
        restart: a gated tree must `regrow` from its root.
        message: any pytree, for `GatedRule.regrow` or `SoftRule.absorb`.
    """

    review: Bool[ArrayLike, ""]
    heeded: Bool[ArrayLike, ""] = True
    shortfall: Float[ArrayLike, ""] = 0.0
    restart: Bool[ArrayLike, ""] = False
    message: Any = None


@dataclasses.dataclass(frozen=True)
class Occasion:
    """What a rule that searches should know of one decision.

    Attributes:
        allow: moves each row of responses to the nearest one that may be given.
        pending: the stimuli and responses of decisions that wait for their rewards, with NaN in spare rows.
    """

    allow: Callable[[Array], Array]
    pending: tuple[Float[Array, "rows dx"], Float[Array, "rows dy"]] | None = None


class Rule(Struct, Generic[Node, Shared], abc.ABC):
    """What every rule has. Subclass `GatedRule` or `SoftRule`, with the settings as fields."""

    @abc.abstractmethod
    def root(self, dx: int, dy: int) -> tuple[Shared, Node]:
        """A tree that knows nothing."""

    @abc.abstractmethod
    def policy(self, shared: Shared, node: Node, x: Stimulus) -> Policy:
        """How this node responds to x."""

    @abc.abstractmethod
    def learn(
        self, shared: Shared, node: Node, place: Place, policy: Any, trial: Trial
    ) -> tuple[Shared, Node, Lesson]:
        """Update the node that responded, whose `policy` for the trial's stimulus is given."""

    @abc.abstractmethod
    def components(self, shared: Shared, node: Node) -> Components:
        """The node as Gaussians over (x, y), for densities, summaries and plots."""

    def unbridled(self) -> Self:
        """The rule without any limit on its steps, for imagined trials."""
        return self

    def unrewarded(self, shared: Shared, node: Node) -> tuple[Shared, Node]:
        """After imagined trials: keep the responses, and forget what they earned. By default, keep all."""
        return shared, node


class GatedRule(Rule[Node, Shared]):
    """Fixed hyperplanes lead each stimulus to one leaf, and only leaves respond and learn."""

    @abc.abstractmethod
    def review(self, shared: Shared, node: Node, place: Place, trial: Trial) -> tuple[Node, Flag]:
        """Do a leaf's rare work, and say whether it should split."""

    @abc.abstractmethod
    def split(self, shared: Shared, node: Node) -> tuple[Float[Array, " dx+1"], Node]:
        """A gate, and two children, stacked. A stimulus goes to the second if gate . (x, 1) > 0."""

    def fails(self, shared: Shared, shortfall: Scalar, leaves: Scalar) -> Flag:
        """Whether a subtree of this many leaves, with this summed shortfall, is pruned. By default, no."""
        return jnp.asarray(False)

    def regrow(self, shared: Shared, node: Node, place: Place, lesson: Lesson) -> tuple[Shared, Node, Flag]:
        """The leaf that replaces a pruned subtree, and whether to measure the rewards' units again."""
        return shared, node, jnp.asarray(False)

    def merge_cost(self, shared: Shared, left: Node, right: Node, needy: Node) -> Scalar:
        """In a full tree, two sibling leaves may make room for a `needy` one to split if this is below 1."""
        return jnp.full((), jnp.inf, float)

    def merge(self, shared: Shared, father: Node, left: Node, right: Node) -> Node:
        """The leaf that replaces them. By default it is the father, as it was when it split."""
        return father


class ModelRule(GatedRule[Node, Shared]):
    """A gated rule whose leaves model the reward, and search that model for a response.

    It finds the units of stimuli and rewards itself, so they reach it unscaled, from the very first.
    """

    @abc.abstractmethod
    def respond(
        self, shared: Shared, node: Node, x: Stimulus, key: PRNGKeyArray, occasion: Occasion
    ) -> Response:
        """The next response to try."""

    @abc.abstractmethod
    def greedy(self, shared: Shared, node: Node, x: Stimulus, allow: Callable[[Array], Array]) -> Response:
        """The best that is known."""

    @abc.abstractmethod
    def forecast(self, shared: Shared, node: Node, x: Stimulus, y: Response) -> tuple[Scalar, Scalar]:
        """The expected reward, and its standard error."""


class SoftRule(Rule[Node, Shared]):
    """A node is one Gaussian. Siblings compete by their densities, and any node may respond (eq. 4-6)."""

    @abc.abstractmethod
    def halts(self, shared: Shared, father: Node, child: Node) -> Scalar:
        """The probability that a descent turns back from the child, so that the father responds."""

    @abc.abstractmethod
    def absorb(self, node: Node, lesson: Lesson) -> Node:
        """Update a node on the path through the responder. `lesson.message.point` is the decision (x, y)."""

    @abc.abstractmethod
    def fade(self, node: Node, lesson: Lesson) -> Node:
        """Update the sibling of such a node."""

    @abc.abstractmethod
    def review(
        self, shared: Shared, node: Node, father: Node, place: Place, key: PRNGKeyArray
    ) -> tuple[Flag, Flag]:
        """Whether to prune under the father, and whether the node should split if it is a leaf."""

    @abc.abstractmethod
    def split(self, shared: Shared, node: Node) -> Node:
        """Two children, stacked."""


def whiten(stimulus: Gaussian, x: Stimulus) -> Float[Array, " dx"]:
    """x in a node's whitened coordinates, held to a distance at which linear responses can be trusted."""
    u, limit = stimulus.whiten(x), _TRUSTED * (len(x) + 1)
    return u * jnp.sqrt(limit / jnp.maximum(linalg.dot(u, u), limit))
