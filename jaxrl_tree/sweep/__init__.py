"""Run any function of a key over seeds and a grid of settings, on every core, device and host."""

from jaxrl_tree.sweep.loading import load
from jaxrl_tree.sweep.result import Result
from jaxrl_tree.sweep.runner import run

__all__ = ["Result", "load", "run"]
