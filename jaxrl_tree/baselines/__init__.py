"""What the learners are compared with."""

from jaxrl_tree.baselines import filters, gp, grids, lqr, meta, policies

__all__ = ["filters", "gp", "grids", "lqr", "meta", "policies"]
