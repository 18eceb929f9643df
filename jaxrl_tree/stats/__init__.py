"""Estimates with confidence intervals."""

from jaxrl_tree.stats.intervals import Estimate, iqm, mean, paired

__all__ = ["Estimate", "iqm", "mean", "paired"]
