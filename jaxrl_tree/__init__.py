"""Online reinforcement learning that copes with change: behaviour trees, DHP and context discerners."""

from jaxrl_tree import context, dhp, stats, sweep, tree
from jaxrl_tree.agents import Agent
from jaxrl_tree.core.loop import Record
from jaxrl_tree.core.xla.fusion import set_fusion
from jaxrl_tree.store import load, save

__all__ = ["Agent", "Record", "context", "dhp", "load", "save", "set_fusion", "stats", "sweep", "tree"]
