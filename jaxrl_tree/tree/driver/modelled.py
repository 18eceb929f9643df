"""A gated tree whose leaves hold models of the reward. They search for a response, and have no density."""

import jax.numpy as jnp
from jaxtyping import PRNGKeyArray

from jaxrl_tree.tree.branches import Index
from jaxrl_tree.tree.driver.base import Candidates, Nodes, Visit
from jaxrl_tree.tree.driver.gated import Gated
from jaxrl_tree.tree.rule import Occasion, Response, Scalar, Stimulus


class Modelled(Gated):
    """Drives a `ModelRule`. Read at a depth, a node answers with the model that it had when it split."""

    def visit(self, nodes: Nodes, x: Stimulus, key: PRNGKeyArray | None = None) -> Visit:
        return Visit(self.locate(nodes, x), None)  # type: ignore[arg-type]

    def respond(
        self, nodes: Nodes, x: Stimulus, key: PRNGKeyArray, occasion: Occasion
    ) -> tuple[Visit, Response, Index, Response]:
        visit = self.visit(nodes, x)
        y = nodes.rows.read(
            visit.index, lambda row: self.rule.respond(nodes.shared, row.node, x, key, occasion)
        )
        return visit, y, jnp.int32(0), y

    def greedy(self, nodes: Nodes, x: Stimulus, occasion: Occasion) -> Response:
        return nodes.rows.read(
            self.locate(nodes, x), lambda row: self.rule.greedy(nodes.shared, row.node, x, occasion.allow)
        )

    def forecast(self, nodes: Nodes, x: Stimulus, y: Response) -> tuple[Scalar, Scalar]:
        """The expected reward and its standard error."""
        return nodes.rows.read(
            self.locate(nodes, x), lambda row: self.rule.forecast(nodes.shared, row.node, x, y)
        )

    def candidates(self, nodes: Nodes, x: Stimulus, visit: Visit) -> Candidates:
        raise ValueError(
            "this tree searches for each response, so its responses have no density. Use tree.greedy or "
            "tree.expected_reward, or turn it into a default tree with tree.distil"
        )
