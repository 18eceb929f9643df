"""Dual Heuristic Programming: train a differentiable policy with a critic that learns dJ/ds."""

from jaxrl_tree.dhp.equations import Targets, Transition, critic_loss, targets
from jaxrl_tree.dhp.networks import MLP
from jaxrl_tree.dhp.optimiser import Optimiser, Trainee

__all__ = ["MLP", "Optimiser", "Targets", "Trainee", "Transition", "critic_loss", "targets"]
