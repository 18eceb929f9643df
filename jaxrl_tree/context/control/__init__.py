"""A controller that survives change: a DHP policy for every context, and a discerner to say which holds."""

from jaxrl_tree.context.control.closed_loop import Trajectory, act, rollout, simulate
from jaxrl_tree.context.control.controller import Config, Controller, policy, with_networks
from jaxrl_tree.context.control.estimation import Estimate, Track, observe, start, track
from jaxrl_tree.context.control.estimator import Estimator
from jaxrl_tree.context.control.plant import Plant
from jaxrl_tree.context.control.training import History, State, attach_discerner, init, run, train, update

__all__ = [
    "Config",
    "Controller",
    "Estimate",
    "Estimator",
    "History",
    "Plant",
    "State",
    "Track",
    "Trajectory",
    "act",
    "attach_discerner",
    "init",
    "observe",
    "policy",
    "rollout",
    "run",
    "simulate",
    "start",
    "track",
    "train",
    "update",
    "with_networks",
]
