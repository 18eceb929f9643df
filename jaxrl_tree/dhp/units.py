"""The problem's own units, measured from it, so that one set of defaults serves any scale and offset."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, PRNGKeyArray, PyTree

from jaxrl_tree.core.pytree import Struct, select, static
from jaxrl_tree.dhp.problem import Action, Problem, ravel, unravel

_STARTS = 128
_HOLD = 10  # steps for which a trial action is held
_SLACK = 1.5  # a unit grows only once the spread is this many of it
_RUNAWAY = 100  # a cost this many spreads above the worst at the start means that the plant has run away


class Scale(Struct):
    """An offset and a unit for each coordinate."""

    centre: Float[Array, " n"]
    unit: Float[Array, " n"]

    def standardise(self, x: Float[Array, "*batch m"]) -> Float[Array, "*batch m"]:
        """`x` in these units. It may hold only the first coordinates."""
        centre, unit = (jnp.broadcast_to(v[: x.shape[-1]], x.shape) for v in (self.centre, self.unit))
        return (x - centre) / unit


class Units(Struct):
    """What the networks' inputs and outputs are measured in.

    Attributes:
        scale: of the `coordinates`, all in one vector because that compiles faster.
        needed: which of the `inputs` the critic is shown.
        usual: the worst mean cost per step from any start, with the best constant action held.
        ceiling: the mean cost per step that no working policy comes near.
        ends: where `inputs`, `state` and `action` end in that vector.
    """

    scale: Scale
    needed: Bool[Array, " inputs"]
    usual: Float[Array, ""]
    ceiling: Float[Array, ""]
    ends: tuple[int, int, int] = static()

    @property
    def inputs(self) -> Scale:
        """Of `Problem.inputs`."""
        return self._part(0, self.ends[0])

    @property
    def state(self) -> Scale:
        """Of the differentiable part of the state."""
        return self._part(*self.ends[:2])

    @property
    def action(self) -> Scale:
        """Of the action."""
        return self._part(*self.ends[1:])

    @property
    def cost(self) -> Float[Array, ""]:
        """The unit of one step's cost."""
        return self.scale.unit[-1]

    def widen(self, rows: Float[Array, "batch n"], counts: Bool[Array, " batch"], rate: Array) -> "Units":
        """Raise each unit toward the spread of the `coordinates` that count, by at most the share `rate`."""
        spread = jnp.sqrt(jnp.mean(self.scale.standardise(rows) ** 2, 0, where=counts[:, None]))
        growth = rate * jnp.where(spread > _SLACK, jnp.minimum(spread - _SLACK, 1), 0)
        return self.replace(scale=self.scale.replace(unit=self.scale.unit * (1 + growth)))

    def _part(self, start: int, stop: int) -> Scale:
        return jax.tree.map(lambda x: x[start:stop], self.scale)


def coordinates(problem: Problem, s: PyTree, action: Action, cost: Float[Array, ""]) -> Float[Array, " n"]:
    """Everything that has a unit, in one vector."""
    return jnp.concatenate([problem.inputs(s), ravel(s), action, cost[None]])


def measure(problem: Problem, key: PRNGKeyArray) -> Units:
    """Take the units from the spread of the starts, and from how the cost answers to a held action."""
    keys = jax.random.split(key, (1 + _HOLD, _STARTS))
    starts = jax.vmap(problem.start)(keys[0])

    @jax.jit
    def hold(actions: Float[Array, "starts action_dim"]) -> tuple[PyTree, Array]:
        def advance(states: PyTree, keys: PRNGKeyArray) -> tuple[PyTree, Array]:
            return jax.vmap(problem.step)(keys, states, jax.vmap(problem.clip)(actions))[:2]

        return lax.scan(advance, starts, keys[1:])

    def mean_costs(action: Action) -> Float[Array, " starts"]:
        return _finite(hold(jnp.tile(action, (_STARTS, 1)))[1].mean(0))

    centre, held = _best_constant(problem, mean_costs)
    action = _action_scale(problem, mean_costs, centre, held)
    signs = np.random.default_rng(0).permuted(np.resize([1.0, -1.0], (problem.action_dim, _STARTS)), axis=1).T
    trials = action.centre[None] + action.unit[None] * signs
    ends, costs = hold(trials)
    rows = jax.vmap(functools.partial(coordinates, problem))
    first, later = _finite(rows(starts, trials, costs[0])), _finite(rows(ends, trials, costs.mean(0)))

    # Coordinates that start all alike take their unit from later on; those that never vary, from their size.
    middle = jnp.nan_to_num(jnp.nanmean(first, 0))
    unit, wider = jax.vmap(_spread)(jnp.stack([jnp.tile(first, (2, 1)), jnp.concatenate([first, later])]))
    for other in wider, jnp.abs(middle), 1:
        unit = jnp.where(unit > 0, unit, other)
    usual = jnp.nanmax(held)
    ceiling = usual + _RUNAWAY * jnp.maximum(wider[-1], unit[-1])
    one = jax.tree.map(lambda x: x[0], starts)
    inputs, size = problem.inputs(one).size, ravel(one).size
    layout = inputs, inputs + size, inputs + size + problem.action_dim
    units = Units(Scale(middle, unit), jnp.ones(inputs, bool), usual, ceiling, layout)
    return units if problem.observe is None else units.replace(needed=_needed(problem, units, starts))


def _needed(problem: Problem, units: Units, starts: PyTree) -> Bool[Array, " inputs"]:
    """All but the state's coordinates that the observation gives away.

    So an angle that is observed as a sine and a cosine stays periodic for the critic too.
    """

    def unresolved(s: PyTree) -> Array:
        def seen(vector: Array) -> Array:
            return units.inputs.standardise(problem.actor_inputs(unravel(vector, s)))

        jacobian = jax.jacfwd(seen)(ravel(s)) * units.state.unit[None]
        return jnp.diag(jnp.linalg.inv(1e4 * jacobian.T @ jacobian + jnp.eye(jacobian.shape[1])))

    hidden = ~(jax.vmap(unresolved)(starts) < 0.01).all(0)
    observed = jax.eval_shape(jax.vmap(problem.actor_inputs), starts).shape[1]
    return units.needed.at[observed : observed + len(hidden)].set(hidden)


def _finite(x: Array) -> Array:
    return jnp.where(jnp.isfinite(x), x, jnp.nan)


def _spread(x: Float[Array, "starts *n"]) -> Float[Array, "*n"]:
    """The mean absolute deviation, scaled to a normal's standard deviation; exactly 0 for a constant."""
    x = x - jnp.nanmin(x, 0, keepdims=True)
    return math.sqrt(math.pi / 2) * jnp.nanmean(jnp.abs(x - jnp.nanmean(x, 0, keepdims=True)), 0)


def _best_constant(problem: Problem, costs: Callable[[Action], Array]) -> tuple[Action, Array]:
    """The best action to hold and its costs, by a compass search whose steps grow and shrink to fit."""
    size = problem.action_dim

    def attempt(i: Array, carry: Any) -> Any:
        action, held, stride = carry
        axis = jnp.arange(size) == i % size
        trial = jnp.where(i == 0, action, problem.clip(action + jnp.where(axis, stride, 0)))
        each = costs(trial)
        # Keeping more starts finite comes before a lower cost.
        rescued = jnp.isnan(held).sum() - jnp.isnan(each).sum()
        gain = jnp.where(rescued == 0, jnp.nansum(held - each), rescued.astype(float))
        unfelt = (gain == 0) & (i < 16 * size) & (trial != action).any()
        stride = jnp.where(axis, stride * jnp.where((gain > 0) | unfelt, 3, -0.5), stride)
        return *select(gain > 0, (trial, each), (action, held)), stride

    if problem.low is None:
        first, stride = jnp.zeros(size), jnp.ones(size)
    else:
        first, stride = (problem.low + problem.high) / 2, (problem.high - problem.low) / 16
    return lax.fori_loop(0, 64 * size, attempt, (first, jnp.full(_STARTS, jnp.nan), stride))[:2]


def _action_scale(problem: Problem, costs: Callable[[Action], Array], centre: Action, held: Array) -> Scale:
    """The unit of an action is the change that matters as much to the cost as the choice of start does."""
    widest = jnp.full_like(centre, 2.0**40) if problem.low is None else (problem.high - problem.low) / 2
    spread = _spread(held)
    matters = jnp.where(spread > 0, spread, jnp.nanmean(jnp.abs(held)))

    def bisect(axis: Action, widest: Array) -> Array:
        def halve(i: Array, carry: Any) -> Any:
            low, high, goal = carry
            middle = jnp.where(i == 0, high, (low + high) / 2)
            trials = jnp.stack([centre + sign * axis * widest * 2**middle for sign in (-1, 1)])
            effect = jnp.abs(jax.vmap(costs)(trials) - held[None])
            effect = jnp.mean(jnp.where(jnp.isnan(effect), 2 * goal, effect), where=~jnp.isnan(held)[None])
            # A plant that saturates may never reach the goal, so the first trial, the widest, caps it.
            goal = jnp.where(i == 0, jnp.fmin(goal, 0.9 * effect), goal)
            enough = effect > goal
            return jnp.where(enough, low, middle), jnp.where(enough, middle, high), goal

        _, power, goal = lax.fori_loop(0, 20, halve, (-80.0, 0.0, matters))
        return jnp.where(goal > 0, widest * 2**power, 1.0 if problem.low is None else widest)

    unit = jax.vmap(bisect)(jnp.eye(problem.action_dim), widest)
    if problem.low is not None:
        centre = jnp.clip(centre, problem.low + unit, problem.high - unit)
    return Scale(centre, unit)
