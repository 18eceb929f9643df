"""What a leaf learns about its stimuli: where they lie, and whether and how to divide them.

Everything here is in the leaf's whitened coordinates u.
"""

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxrl_tree.core import linalg, sketch
from jaxrl_tree.core.gaussian import Gaussian
from jaxrl_tree.core.pytree import Struct
from jaxrl_tree.tree.rule import Scalar

MIN_WIDTH = 0.003


class Window(Struct):
    """The count, sum and sum of squares of the stimuli since the leaf's last review."""

    count: Float[Array, "*nodes"]
    first: Float[Array, "*nodes dx"]
    second: Float[Array, "*nodes dx dx"]

    @classmethod
    def blank(cls, dx: int) -> "Window":
        """Just after a review."""
        return cls(jnp.zeros(()), jnp.zeros(dx), jnp.zeros((dx, dx)))

    def add(self, u: Float[Array, " dx"]) -> "Window":
        """After one more stimulus."""
        return Window(self.count + 1, self.first + u, self.second + linalg.outer(u, u))

    @property
    def reach(self) -> Scalar:
        """The mean square of u: about 1, unless the stimuli have moved."""
        return linalg.diagonal(self.second).mean() / jnp.maximum(self.count, 1)

    @property
    def due(self) -> Bool[Array, ""]:
        """Whether there are enough to review the leaf."""
        return self.count >= 8 * (len(self.first) + 1)


class Evidence(Struct):
    """Sums over a leaf's life that say whether one linear response is enough for it.

    Attributes:
        age: the weight of its rewards.
        curvature: H = sum h (uu' - I), with h the scaled residual. Reward falls toward the edges of a cell
            along the directions in which its experts do not fit.
        chance: the expected |H|^2 if the residuals did not depend on u.
        unexplained: sum h^2.
        distinct: a sketch of its stimuli.
    """

    age: Float[Array, "*nodes"]
    curvature: Float[Array, "*nodes dx dx"]
    chance: Float[Array, "*nodes"]
    unexplained: Float[Array, "*nodes"]
    distinct: Float[Array, "*nodes sketch"]

    @classmethod
    def blank(cls, dx: int) -> "Evidence":
        """Of a new leaf."""
        zero = jnp.zeros(())
        return cls(zero, jnp.zeros((dx, dx)), zero, zero, sketch.empty())

    def add(self, u: Float[Array, " dx"], h: Scalar, weight: Scalar, stimulus: sketch.Sketch) -> "Evidence":
        """After one more reward."""
        square = linalg.dot(u, u)
        return Evidence(
            self.age + weight,
            self.curvature + h * (linalg.outer(u, u) - jnp.eye(len(u))),
            self.chance + h**2 * (square**2 - 2 * square + len(u)),
            self.unexplained + h**2,
            jnp.minimum(self.distinct, stimulus),
        )


class Cell(Struct):
    """What changes only at a leaf's reviews.

    Attributes:
        memory: the weight behind its stimulus marginal.
        visits: its stimuli so far, with half of its parent's.
        reviews: how many it has had.
        roaming: the sum over reviews of how far the window's mean lay from the centre: about 1 each for
            independent stimuli, and far more for ones that move slowly.
        metric: the sum of B'B over its ancestors: the directions along which responses have varied.
    """

    memory: Float[Array, "*nodes"]
    visits: Float[Array, "*nodes"]
    reviews: Float[Array, "*nodes"]
    roaming: Float[Array, "*nodes"]
    metric: Float[Array, "*nodes dx dx"]

    @classmethod
    def blank(cls, dx: int, visits: Scalar) -> "Cell":
        """Of a new leaf."""
        zero = jnp.zeros(())
        return cls(zero, visits, zero, zero, jnp.zeros((dx, dx)))

    def reframe(self, frame: Gaussian) -> "Cell":
        """In the coordinates that `frame` whitens."""
        return self.replace(metric=linalg.matmul(frame.factor.T, linalg.matmul(self.metric, frame.factor)))


def refit(cell: Cell, window: Window, stimulus: Gaussian) -> tuple[Cell, Gaussian]:
    """The leaf's stimulus marginal after this window."""
    dx, count = len(window.first), jnp.maximum(window.count, 1)
    memory = jnp.where(window.reach > 12, 0, cell.memory)  # that far away, the old marginal is no guide
    prior = memory + dx + 1
    mean = window.first / (prior + count)
    covariance = (window.second + prior * jnp.eye(dx)) / (prior + count) - linalg.outer(mean, mean)
    frame = no_narrower(Gaussian(mean, linalg.cholesky(covariance, 0.01)), stimulus)
    cell = cell.replace(
        memory=jnp.minimum(memory + count, 1000 * (dx + 1)),
        visits=cell.visits + count,
        reviews=cell.reviews + 1,
        roaming=cell.roaming + (window.first**2).mean() / count,
    )
    return cell.reframe(frame), frame


def no_narrower(frame: Gaussian, stimulus: Gaussian) -> Gaussian:
    """`frame`, widened where it would take a pivot of the stimulus marginal below `MIN_WIDTH`."""
    least = MIN_WIDTH / linalg.diagonal(stimulus.factor)
    return frame.replace(factor=linalg.floor_pivots(frame.factor, least))


def misfits(cell: Cell, evidence: Evidence, period: Scalar, leaves: Scalar) -> Bool[Array, ""]:
    """Whether the cell asks too much of a linear response."""
    dx = len(cell.metric)
    score = ((evidence.curvature**2).sum() / (evidence.chance + 1e-30) - 1) * (dx * (dx + 1) / 4) ** 0.5
    # A misfit need not be quadratic. In a small tree over few dimensions a blind split is cheap, so plain
    # variance counts too.
    score += 20 * evidence.unexplained / (period * leaves * dx**4)
    # An expert can follow a slow stimulus by forgetting, and its rewards then show no misfit at all.
    return (score > 5) | ((cell.roaming > 5 * cell.reviews) & (evidence.age > 1.5 * period))


def cut(cell: Cell, evidence: Evidence, stimulus: Gaussian) -> tuple[Array, Array]:
    """Where to split: the whitened axis for eq. 10, and the normal of the gate across it."""
    factor = stimulus.factor
    metric = cell.metric + 0.003 * linalg.matmul(factor.T, factor)
    misfit = linalg.matmul(evidence.curvature, evidence.curvature) / (evidence.chance + 1e-30)
    axis = linalg.top_eigenvector(metric / linalg.diagonal(metric).sum() + 5 * misfit)
    normal = linalg.solve_lower(factor.T[::-1, ::-1], axis[::-1])[::-1]
    # Small components are mostly noise, and a gate is never moved, so shrink them.
    normal *= jnp.sqrt(jnp.abs(normal) * jnp.sqrt(linalg.dot(factor, factor)))
    axis = linalg.matvec(factor.T, normal)
    length = jnp.sqrt(linalg.dot(axis, axis))
    return axis / length, normal / length
