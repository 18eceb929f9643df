"""Figures."""

from jaxrl_tree.plot.control import flight, trajectories

__all__ = ["flight", "trajectories"]
