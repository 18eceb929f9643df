"""What the learners are compared with."""

from jaxrl_tree.baselines import augmented, filters, gp, grids, lqr, meta, policies, recurrent

__all__ = ["augmented", "filters", "gp", "grids", "lqr", "meta", "policies", "recurrent"]
