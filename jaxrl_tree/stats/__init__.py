"""Estimates with confidence intervals."""

from jaxrl_tree.stats.intervals import Estimate, iqm, mean, paired
from jaxrl_tree.stats.off_policy import OffPolicyValue, off_policy_value

__all__ = ["Estimate", "OffPolicyValue", "iqm", "mean", "off_policy_value", "paired"]
