"""The default rule's tree, and the three things that change its shape: review, split and prune."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxrl_tree.core import linalg, sketch
from jaxrl_tree.core.gaussian import Gaussian
from jaxrl_tree.core.xla import masked
from jaxrl_tree.core.xla.masked import read, write
from jaxrl_tree.tree.branches import Branches, Flag, Index
from jaxrl_tree.tree.default import cells, experts
from jaxrl_tree.tree.default.cells import Cell, Evidence, Window
from jaxrl_tree.tree.default.experts import Experts, Record
from jaxrl_tree.tree.default.settings import Scale, Settings
from jaxrl_tree.tree.rule import STIMULUS_SD, Nodes, Scalar, Stimulus


class DefaultNodes(Nodes):
    """Four Gaussians to a node. Only leaves respond.

    Attributes:
        records: per expert.
        windows, evidence, cells: per node.
        gates: a stimulus x goes right if gate . (x, 1) > 0. Gates never move, so nothing learned in one
            cell is disturbed by what happens in another.
        shortfall: at a leaf, the recent mean of -residual / R; elsewhere, the sum over the leaves below.
        scale: of the rewards.
        outliers: how many rewards in a row were off that scale.
        distinct: a sketch of all stimuli.
    """

    records: Record
    windows: Window
    evidence: Evidence
    cells: Cell
    gates: Float[Array, "nodes dx+1"]
    shortfall: Float[Array, " nodes"]
    scale: Scale
    outliers: Int[Array, ""]
    distinct: sketch.Sketch

    @classmethod
    def root(cls, dx: int, dy: int, depth: int) -> "DefaultNodes":
        """A lone root."""
        branches, zero = Branches.root(depth), jnp.zeros(())
        start = experts.fresh(Gaussian(jnp.zeros(dx), STIMULUS_SD * jnp.eye(dx)), dy, zero, zero + 1)
        row = start.joint, start.record, Window.blank(dx), Evidence.blank(dx), Cell.blank(dx, zero)
        size = len(branches.child)
        tables = jax.tree.map(
            lambda x: jnp.broadcast_to(x, (size, *x.shape)), (*row, jnp.zeros(dx + 1), zero)
        )
        return cls(branches, *tables, Scale.unit(), jnp.zeros((), jnp.int32), sketch.empty())  # type: ignore[call-arg]

    @property
    def dx(self) -> int:
        """The size of a stimulus."""
        return self.gates.shape[-1] - 1

    def stimulus(self, node: Index) -> Gaussian:
        """A node's stimulus marginal."""
        return read(self.joint, node, 0).marginal(self.dx)

    def experts(self, *index: Index) -> Experts:
        """The experts of a node, or one of them."""
        return read(Experts(self.joint, self.records), *index)

    def with_experts(self, new: Experts, *index: Index, where: Flag) -> "DefaultNodes":
        """With those replaced."""
        table = write(Experts(self.joint, self.records), new, *index, where=where)
        return self.replace(joint=table.joint, records=table.record)

    def locate(self, x: Stimulus) -> Index:
        """The leaf whose cell holds `x`."""
        point = jnp.append(jax.lax.stop_gradient(x), 1)

        def descend(node: Index) -> Index:
            left = read(self.branches.child, node)
            return jnp.where(left == 0, node, left + (linalg.dot(read(self.gates, node), point) > 0))

        return masked.walk(
            lambda i: read(self.branches.child, i) > 0, descend, jnp.int32(0), self.branches.max_level
        )

    def _with_leaf(self, node: Index, new: Experts, cell: Cell, where: Flag) -> "DefaultNodes":
        return self.with_experts(new, node, where=where).replace(
            windows=write(self.windows, Window.blank(self.dx), node, where=where),
            evidence=write(self.evidence, Evidence.blank(self.dx), node, where=where),
            cells=write(self.cells, cell, node, where=where),
            shortfall=write(self.shortfall, jnp.zeros(()), node, where=where),
        )

    def _without_shortfall(self, node: Index, where: Flag) -> "DefaultNodes":
        return self.replace(
            shortfall=self.branches.add_up(self.shortfall, node, -read(self.shortfall, node), where)
        )


def review(
    settings: Settings, nodes: DefaultNodes, leaf: Index, z: Array, where: Flag
) -> tuple[DefaultNodes, Flag]:
    """Refit a leaf's stimulus marginal, retire a copy among its experts, and split it if that is earned."""
    dx, dy = nodes.dx, len(z)
    window, evidence, team = read(nodes.windows, leaf), read(nodes.evidence, leaf), nodes.experts(leaf)
    cell, frame = cells.refit(read(nodes.cells, leaf), window, nodes.stimulus(leaf))
    # Values must not be extrapolated far past the stimuli that they were learned on.
    team = team.replace(
        record=team.record.replace(slope=team.record.slope * 4 / jnp.maximum(window.reach, 4))
    )
    team = experts.retire_copy(experts.reframe(team, frame), nodes.scale, z, where)

    leaves = nodes.branches.leaves[0].astype(float)
    period = settings.period * dy * (dx + 1) / 2 * (1 + leaves / 8)
    period *= jnp.where(
        leaf == 0, experts.hardship(dy), 1
    )  # experts serve their probation before they have heirs
    # Cells cut from a table of a few hundred rows would memorise it. A handful of stimuli is meant to be.
    few = sketch.count(nodes.distinct) < 128
    needed = jnp.where(few, 2, jnp.maximum(2, settings.support * dx * (dx - 2)))
    ready = (evidence.age >= period) & (sketch.count(evidence.distinct) >= needed)
    grow = where & ready & cells.misfits(cell, evidence, period, leaves) & nodes.branches.has_room(leaf)

    nodes = nodes.with_experts(team, leaf, where=where).replace(
        windows=write(nodes.windows, Window.blank(dx), leaf, where=where),
        cells=write(nodes.cells, cell, leaf, where=where),
    )
    return masked.when(grow, lambda nodes: _split(nodes, leaf, grow), nodes), grow


def _split(nodes: DefaultNodes, leaf: Index, where: Flag) -> DefaultNodes:
    """Eq. 10 on the stimulus marginal. Both children inherit every expert, so no response changes."""
    dx, team, stimulus, cell = nodes.dx, nodes.experts(leaf), nodes.stimulus(leaf), read(nodes.cells, leaf)
    slope = read(team.joint.factor, jnp.argmax(team.record.value))[dx:, :dx]
    cell = Cell.blank(dx, cell.visits / 2).replace(metric=cell.metric + linalg.matmul(slope.T, slope))
    axis, normal = cells.cut(cell, read(nodes.evidence, leaf), stimulus)
    halves = Gaussian(jnp.zeros(dx), jnp.eye(dx)).split(axis)
    gate = jnp.append(normal, -linalg.dot(normal, stimulus.mean))
    branches, left = nodes.branches.split(leaf, where)
    nodes = nodes._without_shortfall(leaf, where)

    def add_child(side: Index, nodes: DefaultNodes) -> DefaultNodes:
        frame = cells.no_narrower(read(halves, side), stimulus)
        return nodes._with_leaf(left + side, experts.reframe(team, frame), cell.reframe(frame), where)

    nodes = nodes.replace(branches=branches, gates=write(nodes.gates, gate, leaf, where=where))
    return jax.lax.fori_loop(0, 2, add_child, nodes)


def note_shortfall(
    nodes: DefaultNodes, leaf: Index, residual: Scalar, weight: Scalar, where: Flag
) -> tuple[DefaultNodes, Index]:
    """Record a residual; also return the highest node whose leaves have stopped earning what they did, or -1.

    Each leaf has one vote, however often it is visited, so trouble in one place condemns that place alone.
    """
    scale = nodes.scale
    change = weight / 4 * (jnp.clip(-residual / scale.range, -1.5, 1.5) - read(nodes.shortfall, leaf))
    noise = 1.7 * scale.surprise / scale.range + 0.75

    def visit(node: Index, active: Flag, carry: tuple[Array, Index]) -> tuple[Array, Index]:
        shortfall, worst = carry
        total, leaves = read(shortfall, node) + change, read(nodes.branches.leaves, node).astype(float)
        failed = active & (total > leaves / 8 + noise * jnp.sqrt(leaves))
        return write(shortfall, total, node, where=active), jnp.where(failed, node, worst)

    shortfall, failed = nodes.branches.climb(leaf, visit, (nodes.shortfall, jnp.int32(-1)), where)
    return nodes.replace(shortfall=shortfall), failed


def prune(nodes: DefaultNodes, node: Index, reward: Scalar, where: Flag) -> DefaultNodes:
    """Start again under `node`, expecting `reward`. At the root, the rewards get new units as well."""
    dy, root = nodes.joint.mean.shape[-1] - nodes.dx, node == 0
    value, error = jnp.where(root, 0, reward), jnp.where(root, 1, nodes.scale.surprise)
    team = experts.fresh(nodes.stimulus(node), dy, value, error)
    cell = Cell.blank(nodes.dx, read(nodes.cells.visits, node))
    nodes = nodes._without_shortfall(node, where)._with_leaf(node, team, cell, where)
    return nodes.replace(branches=nodes.branches.prune(node, where))
