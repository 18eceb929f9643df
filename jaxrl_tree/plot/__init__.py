"""Figures, by subject. Each function draws on the matplotlib axis it is given."""

from jaxrl_tree.plot import context, control, curves, tree

__all__ = ["context", "control", "curves", "tree"]
