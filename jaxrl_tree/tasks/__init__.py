"""Problems to learn."""

from jaxrl_tree.tasks import bandits, environments, families, few_shot, tables, thrower
from jaxrl_tree.tasks.gymnax_adapter import from_gymnax
from jaxrl_tree.tasks.plants import (
    TEXTBOOK_POLE,
    cart_pole,
    linear,
    reactor,
    servo,
    two_rotor,
    unstable_matrices,
)

__all__ = [
    "TEXTBOOK_POLE",
    "bandits",
    "cart_pole",
    "environments",
    "families",
    "few_shot",
    "from_gymnax",
    "linear",
    "reactor",
    "servo",
    "tables",
    "thrower",
    "two_rotor",
    "unstable_matrices",
]
