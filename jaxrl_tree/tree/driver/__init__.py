"""The tree's driver: it reads nodes from their table, calls the rule, masks the results and writes them."""

from typing import Any

from jaxrl_tree.tree.driver.base import Candidates, Driver, Events, Nodes, Visit, calibrate
from jaxrl_tree.tree.driver.gated import Gated
from jaxrl_tree.tree.driver.modelled import Modelled
from jaxrl_tree.tree.driver.soft import Soft
from jaxrl_tree.tree.rule import GatedRule, ModelRule, Rule, SoftRule

__all__ = ["Candidates", "Driver", "Events", "Modelled", "Nodes", "Visit", "calibrate", "driver"]


def driver(rule: Rule[Any, Any], depth: int | None = None) -> Driver:
    """The way through a tree of this rule. With `depth` it reads the tree as if cut there (eq. 1)."""
    if isinstance(rule, ModelRule):
        return Modelled(rule, depth)
    if isinstance(rule, GatedRule):
        return Gated(rule, depth)
    if isinstance(rule, SoftRule):
        return Soft(rule, depth)
    raise ValueError(f"rule must be a tree.rule.GatedRule or SoftRule, got a {type(rule).__name__}")
