"""Online reinforcement learning that copes with change: behaviour trees, DHP and context discerners."""

from jaxrl_tree import stats, sweep
from jaxrl_tree.store import load, save

__all__ = ["load", "save", "stats", "sweep"]
