"""A controller that survives change: a DHP policy for every context, and a discerner to say which holds."""

from jaxrl_tree.context.control.closed_loop import (
    Estimate,
    Trajectory,
    act,
    observe,
    rollout,
    simulate,
    start,
)
from jaxrl_tree.context.control.controller import (
    Config,
    Controller,
    History,
    attach_discerner,
    policy,
    train,
    with_networks,
)
from jaxrl_tree.context.control.plant import Plant

__all__ = [
    "Config",
    "Controller",
    "Estimate",
    "History",
    "Plant",
    "Trajectory",
    "act",
    "attach_discerner",
    "observe",
    "policy",
    "rollout",
    "simulate",
    "start",
    "train",
    "with_networks",
]
