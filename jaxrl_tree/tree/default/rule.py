"""One decision and one reward under the default rule."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxrl_tree.core import linalg, sketch
from jaxrl_tree.core.gaussian import Gaussian
from jaxrl_tree.core.pytree import Struct, put, select, take
from jaxrl_tree.tree.default import cells, experts
from jaxrl_tree.tree.default.cells import Cell, Evidence, Window
from jaxrl_tree.tree.default.experts import Experts, Standing
from jaxrl_tree.tree.default.settings import RewardScale, Settings
from jaxrl_tree.tree.rule import (
    STIMULUS_SD,
    Components,
    Flag,
    GatedRule,
    Lesson,
    Place,
    Scalar,
    Stimulus,
    Trial,
    whiten,
)

# After a streak of outliers, a scale that has not settled is doubled. A settled one ignores them as a glitch,
# unless they go on for so long that the rewards must have new units.
_STREAK = 3
_NEW_SCALE = 128


class Leaf(Struct):
    """A cell of stimuli, with its marginal, and the experts that compete in it."""

    stimulus: Gaussian
    experts: Experts
    window: Window
    evidence: Evidence
    cell: Cell

    @classmethod
    def new(cls, stimulus: Gaussian, team: Experts, cell: Cell) -> "Leaf":
        """One that has seen nothing yet."""
        dx = len(stimulus.mean)
        return cls(stimulus, team, Window.blank(dx), Evidence.blank(dx), cell)


class Overview(Struct):
    """What the whole tree knows.

    Attributes:
        scale: of the rewards.
        outliers: how many rewards in a row were off that scale.
        distinct: a sketch of all stimuli.
    """

    scale: RewardScale
    outliers: Int[Array, ""]
    distinct: sketch.Sketch


class DefaultRule(Settings, GatedRule[Leaf, Overview]):
    """See `Config.create` for the settings."""

    def root(self, dx: int, dy: int) -> tuple[Overview, Leaf]:
        zero, stimulus = jnp.zeros(()), Gaussian(jnp.zeros(dx), STIMULUS_SD * jnp.eye(dx))
        leaf = Leaf.new(stimulus, experts.fresh(dx, dy, zero, zero + 1), Cell.blank(dx, zero))
        return Overview(RewardScale.unit(), jnp.zeros((), jnp.int32), sketch.empty()), leaf

    def policy(self, shared: Overview, node: Leaf, x: Stimulus) -> Standing:
        return experts.rank(self, shared.scale, node.experts, whiten(node.stimulus, x))

    def components(self, shared: Overview, node: Leaf) -> Components:
        joint = jax.vmap(experts.joint, (None, 0))(node.stimulus, node.experts)
        shares = experts.rank(self, shared.scale, node.experts, jnp.zeros_like(node.stimulus.mean)).shares
        return Components(joint, shares, node.cell.visits + node.window.count + 1)

    def learn(
        self, shared: Overview, node: Leaf, place: Place, policy: Standing, trial: Trial
    ) -> tuple[Overview, Leaf, Lesson]:
        u, weight, (expert, expected) = (
            policy.u,
            trial.weight,
            take((node.experts, policy.values), trial.expert),
        )
        off_scale = jnp.abs(trial.reward - expected) > self.outlier * shared.scale.range
        outliers = off_scale * (shared.outliers + 1)
        heeded = (outliers <= _STREAK) | ~shared.scale.settled
        scale = select(outliers > _STREAK, shared.scale.doubled(), shared.scale)
        residual = jnp.clip(trial.reward - expected, -self.outlier * scale.range, self.outlier * scale.range)

        better = experts.improve(self, scale, expert, u, trial.noise, residual, weight)
        # A residual that is small beside the range of rewards is no reason to grow.
        misfit = jnp.clip(residual / jnp.hypot(expert.error, scale.range / 100), -2.5, 2.5)
        fingerprint = sketch.of(trial.x)
        node = node.replace(
            experts=put(node.experts, trial.expert, better),
            window=node.window.add(u),
            evidence=node.evidence.add(u, weight * experts.leverage(u) * misfit, weight, fingerprint),
        )
        scale = scale.observe(residual, policy.values, weight)
        seen = Overview(scale, outliers, jnp.minimum(shared.distinct, fingerprint))
        shortfall = place.shortfall + weight / 4 * (
            jnp.clip(-residual / scale.range, -1.5, 1.5) - place.shortfall
        )
        lesson = Lesson(node.window.due, heeded, shortfall, outliers >= _NEW_SCALE, expected + residual)
        return select(heeded, seen, shared.replace(outliers=outliers)), node, lesson

    def fails(self, shared: Overview, shortfall: Scalar, leaves: Scalar) -> Flag:
        """Each leaf has one vote, however often it is visited, so trouble condemns its own place alone."""
        noise = 1.7 * shared.scale.surprise / shared.scale.range + 0.75
        return shortfall > leaves / 8 + noise * jnp.sqrt(leaves)

    def regrow(
        self, shared: Overview, node: Leaf, place: Place, lesson: Lesson
    ) -> tuple[Overview, Leaf, Flag]:
        """Start again, expecting the last reward. At the root, the rewards get new units as well."""
        dy, dx = node.experts.slope.shape[1:]
        value, error = (
            jnp.where(place.root, 0, lesson.message),
            jnp.where(place.root, 1, shared.scale.surprise),
        )
        node = Leaf.new(node.stimulus, experts.fresh(dx, dy, value, error), Cell.blank(dx, node.cell.visits))
        blank = shared.replace(scale=RewardScale.unit(), outliers=jnp.zeros_like(shared.outliers))
        return select(place.root, blank, shared), node, place.root

    def review(self, shared: Overview, node: Leaf, place: Place, trial: Trial) -> tuple[Leaf, Flag]:
        """Refit the stimulus marginal, retire a copy among the experts, and split if that is earned."""
        dx, dy, team, evidence = len(trial.x), len(trial.noise), node.experts, node.evidence
        cell, frame = cells.refit(node.cell, node.window, node.stimulus)
        # Values must not be extrapolated far past the stimuli that they were learned on.
        team = team.replace(value_slope=team.value_slope * 4 / jnp.maximum(node.window.reach, 4))
        team = experts.retire_copy(experts.reframe(team, frame), shared.scale, trial.noise)

        period = self.period * dy * (dx + 1) / 2 * (1 + place.leaves / 8)
        period *= jnp.where(place.root, experts.hardship(dy), 1)  # experts serve their probation first
        # Cells cut from a table of a few hundred rows would memorise it. A handful of stimuli is meant to be.
        few = sketch.count(shared.distinct) < 128
        needed = jnp.where(few, 2, jnp.maximum(2, self.support * dx * (dx - 2)))
        ready = (evidence.age >= period) & (sketch.count(evidence.distinct) >= needed)
        node = Leaf(node.stimulus.compose(frame), team, Window.blank(dx), evidence, cell)
        return node, ready & cells.misfits(cell, evidence, period, place.leaves)

    def split(self, shared: Overview, node: Leaf) -> tuple[Float[Array, " dx+1"], Leaf]:
        """Eq. 10 on the stimulus marginal. Both children inherit every expert, so no response changes."""
        stimulus, dx = node.stimulus, len(node.stimulus.mean)
        slope = take(node.experts.slope, jnp.argmax(node.experts.value))
        metric = node.cell.metric + linalg.matmul(slope.T, slope)
        cell = Cell.blank(dx, node.cell.visits / 2).replace(metric=metric)
        axis, normal = cells.cut(cell, node.evidence, stimulus)

        def child(half: Gaussian) -> Leaf:
            frame = cells.no_narrower(half, stimulus)
            return Leaf.new(
                stimulus.compose(frame), experts.reframe(node.experts, frame), cell.reframe(frame)
            )

        gate = jnp.append(normal, -linalg.dot(normal, stimulus.mean))
        return gate, jax.lax.map(child, Gaussian(jnp.zeros(dx), jnp.eye(dx)).split(axis))
