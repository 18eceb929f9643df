"""A model that is learned from recordings, for users who have no equations."""

from jaxrl_tree.context.learned.learning import learn

__all__ = ["learn"]
