"""The only objects that change: learners behind plain Python calls."""

from jaxrl_tree.agents.agent import Agent
from jaxrl_tree.agents.episodic import EpisodicAgent
from jaxrl_tree.agents.pilot import Pilot
from jaxrl_tree.agents.tracker import Tracker

__all__ = ["Agent", "EpisodicAgent", "Pilot", "Tracker"]
