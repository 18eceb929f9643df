"""One decision and one reward under the default rule."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, PRNGKeyArray

from jaxrl_tree.core import linalg, sketch
from jaxrl_tree.core.gaussian import Gaussian
from jaxrl_tree.core.pytree import select
from jaxrl_tree.core.xla import masked
from jaxrl_tree.core.xla.masked import read, write
from jaxrl_tree.tree.branches import Flag, Index
from jaxrl_tree.tree.default import experts
from jaxrl_tree.tree.default import nodes as structure
from jaxrl_tree.tree.default.experts import Standing
from jaxrl_tree.tree.default.nodes import DefaultNodes
from jaxrl_tree.tree.default.settings import Scale, Settings
from jaxrl_tree.tree.rule import Candidates, Choice, Events, Response, Rule, Scalar, Stimulus

# After a streak of outliers, a scale that has not settled is doubled. A settled one ignores them as a glitch,
# unless they go on for so long that the rewards must have new units.
_STREAK = 3
_NEW_SCALE = 128


class DefaultRule(Settings, Rule[DefaultNodes]):
    """See `Config.create` for the settings."""

    def init(self, dx: int, dy: int, depth: int) -> DefaultNodes:
        return DefaultNodes.root(dx, dy, depth)

    def _survey(self, nodes: DefaultNodes, leaf: Index, x: Stimulus) -> tuple[Array, Standing]:
        """The whitened stimulus, held to a distance at which the slopes can be trusted, and the standing."""
        u = nodes.stimulus(leaf).whiten(x)
        limit = 16 * (len(x) + 1)
        u *= jnp.sqrt(limit / jnp.maximum(linalg.dot(u, u), limit))
        return u, experts.rank(self, nodes.scale, read(nodes.records, leaf), u)

    def respond(self, nodes: DefaultNodes, key: PRNGKeyArray, x: Stimulus) -> tuple[Response, Choice]:
        leaf = nodes.locate(x)
        u, standing = self._survey(nodes, leaf, x)
        dy = nodes.records.path.shape[-1]
        dice = jax.random.uniform(key, (1 + dy,), minval=2**-24)  # one call, as each costs a tenth of a step
        below = jnp.tri(experts.COUNT - 1, experts.COUNT)
        slot = (dice[0] >= linalg.matvec(below, standing.shares)).sum(dtype=jnp.int32)
        noise = 2**0.5 * lax.erf_inv(2 * dice[1:] - 1)
        return read(nodes.joint, leaf, slot).condition(u).sample(noise), Choice(leaf, slot, noise)

    def best(self, nodes: DefaultNodes, x: Stimulus) -> Response:
        leaf = nodes.locate(x)
        u, standing = self._survey(nodes, leaf, x)
        return read(nodes.joint, leaf, standing.best).condition(u).mean

    def candidates(self, nodes: DefaultNodes, x: Stimulus) -> Candidates:
        leaf, slots = nodes.locate(x), jnp.arange(experts.COUNT, dtype=jnp.int32)
        u, standing = self._survey(nodes, leaf, x)
        response = read(nodes.joint, leaf).condition(u[None])
        return Candidates(jnp.log(standing.shares), response, jnp.full_like(slots, leaf), slots)

    def learn(
        self,
        nodes: DefaultNodes,
        key: PRNGKeyArray,
        x: Stimulus,
        choice: Choice,
        reward: Scalar,
        weight: Scalar,
        where: Flag,
    ) -> tuple[DefaultNodes, Events]:
        leaf, slot = choice.node, choice.slot
        u, standing = self._survey(nodes, leaf, x)
        expert, expected = nodes.experts(leaf, slot), read(standing.values, slot)
        off_scale = jnp.abs(reward - expected) > self.outlier * nodes.scale.range
        outliers = jnp.where(where, jnp.where(off_scale, nodes.outliers + 1, 0), nodes.outliers)
        where &= (outliers <= _STREAK) | ~nodes.scale.settled
        scale = select(where & (outliers > _STREAK), nodes.scale.doubled(), nodes.scale)
        residual = jnp.clip(reward - expected, -self.outlier * scale.range, self.outlier * scale.range)

        better = experts.improve(self, scale, expert, u, choice.noise, residual, weight)
        # A residual that is small beside the range of rewards is no reason to grow.
        misfit = jnp.clip(residual / jnp.hypot(expert.record.error, scale.range / 100), -2.5, 2.5)
        fingerprint = sketch.of(x)
        evidence = read(nodes.evidence, leaf).add(
            u, weight * experts.leverage(u) * misfit, weight, fingerprint
        )
        window = read(nodes.windows, leaf).add(u)
        nodes = nodes.with_experts(better, leaf, slot, where=where).replace(
            windows=write(nodes.windows, window, leaf, where=where),
            evidence=write(nodes.evidence, evidence, leaf, where=where),
            scale=select(where, scale.observe(residual, standing.values, weight), scale),
            distinct=jnp.where(where, jnp.minimum(nodes.distinct, fingerprint), nodes.distinct),
        )

        nodes, failed = structure.note_shortfall(nodes, leaf, residual, weight, where)
        failed = jnp.where(outliers >= _NEW_SCALE, 0, failed)
        pruned, restarted = failed >= 0, failed == 0
        nodes = masked.when(
            pruned, lambda n: structure.prune(n, jnp.maximum(failed, 0), expected + residual, pruned), nodes
        )
        due = where & ~pruned & window.due
        nodes, grew = masked.when(
            due, lambda c: structure.review(self, c[0], leaf, choice.noise, due), (nodes, jnp.asarray(False))
        )
        nodes = nodes.replace(
            scale=select(restarted, Scale.unit(), nodes.scale), outliers=jnp.where(restarted, 0, outliers)
        )
        return nodes, Events(grew, pruned, restarted)

    def _shares(self, nodes: DefaultNodes) -> Float[Array, "nodes experts"]:
        """Each expert's chance to respond at the centre of its cell."""
        return jax.vmap(lambda record: experts.rank(self, nodes.scale, record, jnp.zeros(nodes.dx)).shares)(
            nodes.records
        )

    def masses(self, nodes: DefaultNodes) -> Float[Array, "nodes experts"]:
        visits = jnp.where(nodes.branches.tips(), nodes.cells.visits + nodes.windows.count + 1, 0)
        return (visits / visits.sum())[:, None] * self._shares(nodes)

    def coarsen(self, nodes: DefaultNodes, depth: int) -> DefaultNodes:
        """Inner nodes stop learning when they split, so each is given the moments of the leaves below it."""
        branches, masses = nodes.branches, self.masses(nodes)
        size = len(branches.child)
        merged = (branches.level == depth) & (branches.child > 0) & branches.live()
        head = branches.sum_down(jnp.where(merged, jnp.arange(size) + 1, 0)) - 1  # -1 is dropped from sums

        def average(values: Array) -> Array:
            weights = (masses / mass[head, None]).reshape(masses.shape + (1,) * (values.ndim - 2))
            return jax.ops.segment_sum((weights * values).sum(1), head, size)

        mass = jax.ops.segment_sum(masses.sum(1), head, size)
        mean = average(nodes.joint.mean)
        offset = nodes.joint.mean - mean[head, None]
        covariance = average(nodes.joint.covariance + linalg.outer(offset, offset))
        coarse = Gaussian(mean, linalg.cholesky(covariance, 1e-3))

        def overwrite(new: Array, old: Array) -> Array:
            return jnp.where(merged.reshape(-1, *[1] * (old.ndim - 1)), new[:, None], old)

        visits = jax.ops.segment_sum(
            jnp.where(branches.tips(), nodes.cells.visits + nodes.windows.count + 1, 0), head, size
        )
        return nodes.replace(
            branches=branches.cut(depth),
            joint=jax.tree.map(overwrite, coarse, nodes.joint),
            cells=nodes.cells.replace(visits=jnp.where(merged, visits - 1, nodes.cells.visits)),
        )
