"""Problems to learn."""

from jaxrl_tree.tasks.gymnax_adapter import from_gymnax
from jaxrl_tree.tasks.plants import TEXTBOOK_POLE, cart_pole, linear, two_rotor, unstable_matrices

__all__ = ["TEXTBOOK_POLE", "cart_pole", "from_gymnax", "linear", "two_rotor", "unstable_matrices"]
