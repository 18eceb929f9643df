"""What a tree is for, how large it may grow, and the rule by which it learns."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from jaxrl_tree.core import checks
from jaxrl_tree.core.calibration import Calibration
from jaxrl_tree.core.pytree import Struct, static
from jaxrl_tree.tree.default import DefaultRule
from jaxrl_tree.tree.driver import driver
from jaxrl_tree.tree.frugal import FrugalRule
from jaxrl_tree.tree.paper import PaperRule
from jaxrl_tree.tree.rule import ModelRule, Rule

MAX_DEPTH = 16
MAX_STIMULI = 128
MAX_RESPONSES = 64
FRUGAL_STIMULI, FRUGAL_RESPONSES = 16, 6  # the most that a leaf of 128 memories is allowed
MAX_BYTES = 2**30  # of one tree

Setting = float | Float[Array, ""]
Bounds = ArrayLike | list[float] | tuple[float, ...]


class Config(Struct):
    """Make one with `create`, `frugal` or `paper`. All numbers but the sizes are leaves, and `vmap`."""

    low: Float[Array, " dy"]
    high: Float[Array, " dy"]
    rule: Rule[Any, Any]
    stimulus_dim: int = static()
    depth: int = static()
    fuse: bool = static()
    integer: tuple[int, ...] = static(default=())
    max_step: Float[Array, " dy"] | None = None

    @property
    def response_dim(self) -> int:
        """The size of a response."""
        return self.low.shape[-1]

    @property
    def inputs(self) -> int:
        """The size of a stimulus within the tree. Where there is none, a constant stands in."""
        return max(self.stimulus_dim, 1)

    @property
    def has_density(self) -> bool:
        """Whether responses are drawn from a density, and not searched for."""
        return not isinstance(self.rule, ModelRule)

    @property
    def units(self) -> Calibration:
        """Those in which the bounds of a response are -1 and 1. Each integer gets an equal part of that."""
        half = self.high / 2 - self.low / 2 + 0.5 * self._whole
        return Calibration(self.high / 2 + self.low / 2, jnp.where(half > 0, half, jnp.abs(self.low) + 1))

    @property
    def _whole(self) -> Array:
        return jnp.asarray(np.isin(np.arange(self.response_dim), self.integer))

    def clip(
        self, raw: Float[Array, "*batch dy"], low: Any = None, high: Any = None
    ) -> Float[Array, "*batch dy"]:
        """The nearest response that is allowed, within narrower bounds if any are given."""
        low = self.low if low is None else jnp.clip(low, self.low, self.high)
        high = self.high if high is None else jnp.clip(high, self.low, self.high)
        low, high, whole = (jnp.broadcast_to(x, raw.shape) for x in (low, high, self._whole))
        if self.integer:
            raw, low, high = (
                jnp.where(whole, f(x), x) for f, x in ((jnp.round, raw), (jnp.ceil, low), (jnp.floor, high))
            )
        return jnp.clip(raw, low, high)

    @classmethod
    def create(
        cls,
        stimulus_dim: int,
        low: Bounds,
        high: Bounds,
        *,
        depth: int = 7,
        fuse: bool = True,
        integer: Sequence[int] = (),
        start: Bounds | None = None,
        max_step: Bounds | None = None,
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
            stimulus_dim: the size of a stimulus; 0 if there is none.
            low: the least response, one number per dimension.
            high: the greatest. Where it equals `low`, that response is fixed.
            depth: the tree has room for 2**depth leaves, as a full tree of this depth has. It spends them
                where they are needed, so one branch may run deeper.
            fuse: on a CPU, compile `run` as one kernel. Turn it off if a new XLA refuses to.
            integer: the places of the responses that must be whole numbers.
            start: a known good response, near which learning begins.
            max_step: a hard limit on how far a response may be from the greedy one: one number, or one for
                each response. The tree then climbs from where it is, and seeks no other peak.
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
            checks.setting("exploration", exploration, 0, 1),
            checks.setting("probation", probation, positive=True),
            checks.setting("period", period, positive=True),
            checks.setting("support", support),
        )
        return cls._checked(rule, stimulus_dim, low, high, depth, fuse, integer)._bridled(start, max_step)

    @classmethod
    def frugal(
        cls,
        stimulus_dim: int,
        low: Bounds,
        high: Bounds,
        *,
        depth: int = 6,
        integer: Sequence[int] = (),
        start: Bounds | None = None,
        max_step: Bounds | None = None,
        exploration: Setting = 1.5,
        caution: Setting = 2.0,
    ) -> "Config":
        """The rule for few and costly trials. Each leaf is a Gaussian process over remembered ones.

        Args:
            stimulus_dim, low, high, depth, integer, start, max_step: as in `create`.
            exploration: the standard errors that are added to the expected reward in choosing a trial.
            caution: those that are taken off it in choosing the greedy response.
        """
        checks.integer("stimulus_dim of a frugal tree", stimulus_dim, 0, FRUGAL_STIMULI)
        checks.integer(
            "the length of low and high of a frugal tree",
            len(checks.array("low", low, (None,))),
            1,
            FRUGAL_RESPONSES,
        )
        rule = FrugalRule(checks.setting("exploration", exploration), checks.setting("caution", caution))
        return cls._checked(rule, stimulus_dim, low, high, depth, False, integer)._bridled(start, max_step)

    @classmethod
    def paper(
        cls,
        stimulus_dim: int,
        low: Bounds,
        high: Bounds,
        *,
        depth: int = 6,
        fuse: bool = True,
        integer: Sequence[int] = (),
        forgetting: Setting = 0.02,
        period: Setting = 150.0,
        halt_margin: Setting = 0.6,
        prune_margin: Setting = 1.0,
        min_noise: Setting = 0.02,
    ) -> "Config":
        """The rule of Landelius and Knutsson, with the fewest additions that make it learn.

        Args:
            stimulus_dim, low, high, depth, fuse, integer: as in `create`.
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
        return cls._checked(rule, stimulus_dim, low, high, depth, fuse, integer)

    @classmethod
    def _checked(
        cls,
        rule: Rule[Any, Any],
        dx: int,
        low: Bounds,
        high: Bounds,
        depth: int,
        fuse: bool,
        integer: Sequence[int],
    ) -> "Config":
        dx = checks.integer("stimulus_dim", dx, 0, MAX_STIMULI)
        depth = checks.integer("depth", depth, 0, MAX_DEPTH)
        low, high = checks.bounds(low, high, fixed=True)
        dy = checks.integer("the length of low and high", len(low), 1, MAX_RESPONSES)
        shapes = jax.tree.leaves(jax.eval_shape(lambda: driver(rule).init(max(dx, 1), dy, depth)))
        if (size := sum(math.prod(x.shape) * x.dtype.itemsize for x in shapes)) > MAX_BYTES:
            raise ValueError(
                f"depth {depth} with {dx} stimuli and {dy} responses needs {size / 2**30:.1f} GiB, "
                f"and the limit is {MAX_BYTES / 2**30:g} GiB: lower depth"
            )
        if not isinstance(integer, Sequence | np.ndarray):
            raise ValueError(f"integer must list the places of responses, such as [0], got {integer!r}")
        places = tuple(sorted({checks.integer("each place in integer", i, 0, dy - 1) for i in integer}))
        if not checks.is_traced((low, high)) and (np.asarray([low, high])[:, places] % 1).any():
            raise ValueError(
                f"the bounds of an integer response must be whole, got low={low} and high={high}"
            )
        return cls(low, high, rule, dx, depth, bool(fuse), places)

    def _bridled(self, start: Bounds | None, max_step: Bounds | None) -> "Config":
        """With a start and a limit on steps, which the rule gets in its own units."""
        config, dy = self, self.response_dim
        with jax.ensure_compile_time_eval():
            if start is not None:
                known = checks.array("start", start, (dy,))
                slack = 1e-6 * (abs(self.low) + abs(self.high))  # the bounds were rounded inward
                if not checks.is_traced((known, self)) and not (abs(self.clip(known) - known) <= slack).all():
                    raise ValueError(f"start must be an allowed response, got {known}")
                config = config.replace(rule=config.rule.replace(start=self.units.standardise(known)))
            if max_step is not None:
                step = checks.array("max_step", max_step, (dy,) if np.ndim(max_step) else ()) * jnp.ones(dy)
                if (
                    not checks.is_traced(step)
                    and not (jnp.isfinite(step) & (step > 0) & (step >= self._whole)).all()
                ):
                    raise ValueError(
                        f"max_step must be finite and positive, and at least 1 for an integer, got {step}"
                    )
                config = config.replace(
                    max_step=step, rule=config.rule.replace(reach=step / self.units.spread)
                )
        return config
