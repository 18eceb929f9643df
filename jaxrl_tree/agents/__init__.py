"""The only objects that change: learners behind plain Python calls."""

from jaxrl_tree.agents.agent import Agent

__all__ = ["Agent"]
