"""The behaviour tree: a growing, self-pruning tree of Gaussians that learns actions from reward."""

from jaxrl_tree.core.loop import Record
from jaxrl_tree.tree.config import Config
from jaxrl_tree.tree.distilling import distil
from jaxrl_tree.tree.distribution import (
    Forecast,
    Mixture,
    Solutions,
    expected_reward,
    joint_log_prob,
    log_prob,
    mixture,
    novelty,
    solutions,
)
from jaxrl_tree.tree.fitting import fit
from jaxrl_tree.tree.learner import Decision, Info, act, greedy, update
from jaxrl_tree.tree.logs import Log, update_batch
from jaxrl_tree.tree.running import ClosedLoop, History, Task, run, run_closed_loop, train
from jaxrl_tree.tree.state import State, init
from jaxrl_tree.tree.text import summary

__all__ = [
    "ClosedLoop",
    "Config",
    "Decision",
    "Forecast",
    "History",
    "Info",
    "Log",
    "Mixture",
    "Record",
    "Solutions",
    "State",
    "Task",
    "act",
    "distil",
    "expected_reward",
    "fit",
    "greedy",
    "init",
    "joint_log_prob",
    "log_prob",
    "mixture",
    "novelty",
    "run",
    "run_closed_loop",
    "solutions",
    "summary",
    "train",
    "update",
    "update_batch",
]
