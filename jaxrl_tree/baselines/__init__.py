"""What the learners are compared with."""

from jaxrl_tree.baselines import filters, lqr, policies

__all__ = ["filters", "lqr", "policies"]
