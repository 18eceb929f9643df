"""What the learners are compared with."""

from jaxrl_tree.baselines import filters, grids, lqr, policies

__all__ = ["filters", "grids", "lqr", "policies"]
