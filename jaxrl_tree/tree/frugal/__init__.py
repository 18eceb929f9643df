"""The frugal rule: each leaf is a small Gaussian process over remembered trials."""

from jaxrl_tree.tree.frugal.rule import FrugalRule

__all__ = ["FrugalRule"]
