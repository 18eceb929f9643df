"""A soft tree, as in the paper: a descent is random, and may halt at any node. Equation numbers are its."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from jaxrl_tree.core.gaussian import Gaussian
from jaxrl_tree.core.xla import masked
from jaxrl_tree.tree.branches import Flag, Index, descend, sibling
from jaxrl_tree.tree.driver.base import Candidates, Driver, Events, Nodes, Row, Visit
from jaxrl_tree.tree.rule import Lesson, Occasion, Response, Scalar, Stimulus, Trial


class Soft(Driver):
    """Drives a `SoftRule`."""

    def row(self, node: Any, dx: int) -> Row:
        return Row(node, None, None)

    def visit(self, nodes: Nodes, x: Stimulus, key: PRNGKeyArray | None = None) -> Visit:
        """The stochastic traversal of section 3."""

        def fork(father: Index, left: Index, active: Flag, _: None) -> tuple[Index, None]:
            dice = (
                jnp.full(2, 0.5) if key is None else jax.random.uniform(jax.random.fold_in(key, father), (2,))
            )
            child = self._pick(nodes, left, x, dice[0])
            halts = nodes.read(lambda a, b: self.rule.halts(nodes.shared, a.node, b.node), father, child)
            return jnp.where(dice[1] >= halts, child, father), None

        branches = self.branches(nodes)
        return self.read(nodes, x, descend(branches.child, jnp.int32(0), fork, None, branches.max_level)[0])

    def respond(
        self, nodes: Nodes, x: Stimulus, key: PRNGKeyArray, occasion: Occasion
    ) -> tuple[Visit, Response, Index, Response]:
        """Eq. 6: draw a node, and then from its conditional."""
        path_key, noise_key = jax.random.split(key)
        visit = self.visit(nodes, x, path_key)
        return visit, *visit.draw(noise_key)

    def candidates(self, nodes: Nodes, x: Stimulus, visit: Visit) -> Candidates:
        """Eq. 5 with halting: a node responds if the traversal reaches it and goes no further."""
        branches, own, shared = self.branches(nodes), nodes.rows.fields.node, nodes.shared
        links, rows = branches.links.fields, jnp.arange(branches.links.rows, dtype=jnp.int32)
        picked = _log_shares(jax.vmap(self._log_coefficient, (None, 0, None))(shared, own, x))
        fathers = jax.tree.map(lambda leaf: leaf[links.parent], own)
        halts = jax.vmap(self.rule.halts, (None, 0, 0))(shared, fathers, own)
        reach = branches.sum_down(jnp.where(rows == 0, 0, picked + jnp.log1p(-halts)))
        turned_back, left = picked + jnp.log(halts), links.child
        stop = jnp.where(left == 0, 0, jnp.logaddexp(turned_back[left], turned_back[left + 1]))
        responses = jax.vmap(lambda node: _only(self.rule.policy(shared, node, x).responses))(own)
        log_weight = jnp.where(branches.live(), reach + stop, -jnp.inf)
        return Candidates(log_weight, responses, rows, jnp.zeros_like(rows))

    def revisit(self, nodes: Nodes, x: Stimulus, visit: Visit, index: Index) -> Visit:
        return self.read(nodes, x, index)

    def mixture(self, nodes: Nodes) -> tuple[Float[Array, "nodes experts"], Gaussian]:
        branches, parts = self.branches(nodes), self.components(nodes)
        shares = _log_shares(jnp.log(parts.mass)).at[0].set(0)
        mass = jnp.where(branches.tips(), jnp.exp(branches.sum_down(shares)), 0)
        return mass[:, None], parts.joint

    def follow(
        self, nodes: Nodes, key: PRNGKeyArray, visit: Visit, trial: Trial, lesson: Lesson, where: Flag
    ) -> tuple[Nodes, Events]:
        """Section 4: the responder, its ancestors and one path below it take in the decision."""
        branches, heeded, due = nodes.branches, jnp.asarray(lesson.heeded), jnp.asarray(lesson.review)

        def absorb(index: Index, active: Flag, rows: Any) -> Any:
            rows = rows.change(
                index, lambda row: row.replace(node=self.rule.absorb(row.node, lesson)), active
            )
            return rows.change(
                sibling(index),
                lambda row: row.replace(node=self.rule.fade(row.node, lesson)),
                active & (index > 0),
            )

        def fork(father: Index, left: Index, active: Flag, rows: Any) -> tuple[Index, Any]:
            die = jax.random.uniform(jax.random.fold_in(key, father + 1))
            child = self._pick(nodes.replace(rows=rows), left, lesson.message.point, die)
            return child, absorb(child, active & heeded, rows)

        rows = branches.climb(visit.index, absorb, nodes.rows, heeded)
        nodes = nodes.replace(rows=descend(branches.child, visit.index, fork, rows, branches.max_level)[1])
        no = jnp.asarray(False)
        return masked.when(
            due,
            lambda carry: self._review(carry[0], jax.random.fold_in(key, 0), visit.index, due),
            (nodes, Events(no, no, no)),
        )

    def _review(self, nodes: Nodes, key: PRNGKeyArray, index: Index, where: Flag) -> tuple[Nodes, Events]:
        def review(row: Row, above: Row) -> tuple[Flag, Flag, Any]:
            verdict = self.rule.review(nodes.shared, row.node, above.node, nodes.place(index, row), key)
            return *verdict, self.rule.split(nodes.shared, row.node)

        father = jnp.maximum(nodes.branches.parent(index), 0)
        prune, split, children = nodes.read(review, index, father)
        prune &= where & (index > 0)
        nodes = nodes.replace(branches=nodes.branches.prune(father, prune))
        grow = where & ~prune & split & nodes.branches.has_room(index)
        return nodes.split(index, children, grow), Events(grow, prune, jnp.asarray(False))

    def _log_coefficient(self, shared: Any, node: Any, point: Array) -> Scalar:
        """log alpha c of eq. 5, for a stimulus or for a whole decision."""
        parts = self.rule.components(shared, node)
        return jnp.log(parts.mass) + _only(parts.joint).marginal(len(point)).log_prob(point)

    def _pick(self, nodes: Nodes, left: Index, point: Array, die: Scalar) -> Index:
        """Step 1 of eq. 6, between two siblings."""
        a, b = (
            nodes.rows.read(i, lambda row: self._log_coefficient(nodes.shared, row.node, point))
            for i in (left, left + 1)
        )
        return left + (die >= jax.nn.sigmoid(a - b))


def _only(experts: Gaussian) -> Gaussian:
    return jax.tree.map(lambda x: x.squeeze(0), experts)


def _log_shares(log_coefficient: Float[Array, " nodes"]) -> Float[Array, " nodes"]:
    """Every node's share beside its sibling."""
    return jax.nn.log_sigmoid(log_coefficient - log_coefficient[sibling(jnp.arange(len(log_coefficient)))])
