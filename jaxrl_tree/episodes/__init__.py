"""The tree as an agent over many steps: critics turn delayed reward into better actions for it."""

from jaxrl_tree.episodes.config import Config
from jaxrl_tree.episodes.environment import Environment
from jaxrl_tree.episodes.informed import inform, recordings
from jaxrl_tree.episodes.learner import Learner
from jaxrl_tree.episodes.running import History, State, evaluate, greedy, init, run, train, update

__all__ = [
    "Config",
    "Environment",
    "History",
    "Learner",
    "State",
    "evaluate",
    "greedy",
    "inform",
    "init",
    "recordings",
    "run",
    "train",
    "update",
]
