"""What a tree is for, how large it may grow, and the rule by which it learns."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from jaxrl_tree.core import checks
from jaxrl_tree.core.calibration import Calibration
from jaxrl_tree.core.pytree import Struct, static
from jaxrl_tree.tree.default import DefaultRule
from jaxrl_tree.tree.driver import driver
from jaxrl_tree.tree.paper import PaperRule
from jaxrl_tree.tree.rule import Rule

MAX_DEPTH = 16
MAX_STIMULI = 128
MAX_RESPONSES = 64
MAX_BYTES = 2**30  # of one tree

Setting = float | Float[Array, ""]
Bounds = ArrayLike | list[float] | tuple[float, ...]


class Config(Struct):
    """Make one with `create` or `paper`. Every number but the sizes is a leaf, so settings `vmap`."""

    low: Float[Array, " dy"]
    high: Float[Array, " dy"]
    rule: Rule[Any, Any]
    stimulus_dim: int = static()
    depth: int = static()
    fuse: bool = static()

    @property
    def response_dim(self) -> int:
        """The size of a response."""
        return self.low.shape[-1]

    @property
    def units(self) -> Calibration:
        """Those in which the bounds of a response are -1 and 1."""
        return Calibration(self.high / 2 + self.low / 2, self.high / 2 - self.low / 2)

    def clip(self, raw: Float[Array, "*batch dy"]) -> Float[Array, "*batch dy"]:
        """The nearest response within the bounds."""
        return jnp.clip(raw, *(jnp.broadcast_to(bound, raw.shape) for bound in (self.low, self.high)))

    @classmethod
    def create(
        cls,
        stimulus_dim: int,
        low: Bounds,
        high: Bounds,
        *,
        depth: int = 7,
        fuse: bool = True,
        learning_rate: Setting = 0.21,
        min_noise: Setting = 0.005,
        tolerance: Setting = 0.04,
        exploration: Setting = 0.002,
        probation: Setting = 5.0,
        period: Setting = 15.0,
        support: Setting = 2.0,
    ) -> "Config":
        """The default rule, which maximises the mean reward. No setting depends on any units.

        Args:
            stimulus_dim: the size of a stimulus.
            low: the least response, one number per dimension.
            high: the greatest.
            depth: the tree has room for 2**depth leaves, as a full tree of this depth has. It spends them
                where they are needed, so one branch may run deeper.
            fuse: on a CPU, compile `run` as one kernel. Turn it off if a new XLA refuses to.
            learning_rate: an expert's longest step, in units of its own noise. Steps shrink where there is
                more noise than signal.
            min_noise: the least standard deviation of a response, as a share of half its range.
            tolerance: the gap in mean reward that counts as a tie, as a share of that between a cell's best
                and worst expert. Higher keeps more solutions in use.
            exploration: the share of responses that go to an expert drawn evenly.
            probation: the number of rewards over which a new expert is tried whatever it earns.
            period: the fewest rewards before a leaf splits. It grows with the dimensions and the tree.
            support: a leaf needs support * dx * (dx - 2) distinct stimuli to split. 0 allows memorising.
        """
        rule = DefaultRule(
            checks.setting("learning_rate", learning_rate, 0, 10),
            checks.setting("min_noise", min_noise, 1e-6, 0.5),
            checks.setting("tolerance", tolerance),
            checks.setting("exploration", exploration, 1e-12, 1),
            checks.setting("probation", probation, positive=True),
            checks.setting("period", period, positive=True),
            checks.setting("support", support),
        )
        return cls._checked(rule, stimulus_dim, low, high, depth, fuse)

    @classmethod
    def paper(
        cls,
        stimulus_dim: int,
        low: Bounds,
        high: Bounds,
        *,
        depth: int = 6,
        fuse: bool = True,
        forgetting: Setting = 0.02,
        period: Setting = 150.0,
        halt_margin: Setting = 0.6,
        prune_margin: Setting = 1.0,
        min_noise: Setting = 0.02,
    ) -> "Config":
        """The rule of Landelius and Knutsson, with the fewest additions that make it learn.

        Args:
            stimulus_dim, low, high, depth, fuse: as in `create`.
            forgetting: the share of a node's mass that fades at each of its updates.
            period: a node is compared with its father (eq. 9) after this many responses.
            halt_margin: the threshold of eq. 8, in standard deviations of the reward.
            prune_margin: the threshold for pruning in eq. 9, likewise.
            min_noise: the least Cholesky pivot, as a share of half the range.
        """
        rule = PaperRule(
            checks.setting("forgetting", forgetting, 0, 1),
            checks.setting("period", period, positive=True),
            checks.setting("halt_margin", halt_margin),
            checks.setting("prune_margin", prune_margin),
            checks.setting("min_noise", min_noise, 1e-6, 0.5),
        )
        return cls._checked(rule, stimulus_dim, low, high, depth, fuse)

    @classmethod
    def _checked(
        cls, rule: Rule[Any, Any], dx: int, low: Bounds, high: Bounds, depth: int, fuse: bool
    ) -> "Config":
        dx = checks.integer("stimulus_dim", dx, 1, MAX_STIMULI)
        depth = checks.integer("depth", depth, 0, MAX_DEPTH)
        low, high = checks.bounds(low, high)
        dy = checks.integer("the length of low and high", len(low), 1, MAX_RESPONSES)
        shapes = jax.tree.leaves(jax.eval_shape(lambda: driver(rule).init(dx, dy, depth)))
        if (size := sum(math.prod(x.shape) * x.dtype.itemsize for x in shapes)) > MAX_BYTES:
            raise ValueError(
                f"depth {depth} with {dx} stimuli and {dy} responses needs {size / 2**30:.1f} GiB, "
                f"and the limit is {MAX_BYTES / 2**30:g} GiB: lower depth"
            )
        return cls(low, high, rule, dx, depth, bool(fuse))
