"""What the learners are compared with."""

from jaxrl_tree.baselines import filters, policies

__all__ = ["filters", "policies"]
