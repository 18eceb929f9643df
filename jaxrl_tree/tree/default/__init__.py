"""The default rule: the tree divides the stimuli into cells, and in each cell a few Gaussians compete."""

from jaxrl_tree.tree.default.rule import DefaultRule

__all__ = ["DefaultRule"]
