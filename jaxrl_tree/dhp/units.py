"""The problem's own units, measured from it, so that one set of defaults serves any scale and offset."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, PRNGKeyArray, PyTree

from jaxrl_tree.core.calibration import Calibration, mean_deviation
from jaxrl_tree.core.pytree import Struct, all_finite, select, static
from jaxrl_tree.core.ravel import ravel, unravel
from jaxrl_tree.dhp.problem import Action, Problem

_STARTS = 128
_HOLD = 10  # steps for which a trial action is held
_SLACK = 1.5  # a unit grows only once the spread is this many of it
_RUNAWAY = 100  # a cost this many spreads above the worst at the start means that the plant has run away


class Units(Struct):
    """What the networks' inputs and outputs are measured in.

    Attributes:
        scale: of the `coordinates`, all in one vector because that compiles faster.
        needed: which of the `inputs` the critic is shown.
        usual: the worst mean cost per step from any start, with the best constant action held.
        ceiling: the mean cost per step that no working policy comes near.
        probe: the random actions of `explore`. They have no spread where the starts vary enough.
        ends: where `inputs`, `state` and `action` end in that vector.
    """

    scale: Calibration
    needed: Bool[Array, " inputs"]
    usual: Float[Array, ""]
    ceiling: Float[Array, ""]
    probe: Calibration
    ends: tuple[int, int, int] = static()

    @property
    def inputs(self) -> Calibration:
        """Of `Problem.inputs`."""
        return self.scale.part(0, self.ends[0])

    @property
    def state(self) -> Calibration:
        """Of the differentiable part of the state."""
        return self.scale.part(*self.ends[:2])

    @property
    def action(self) -> Calibration:
        """Of the action."""
        return self.scale.part(*self.ends[1:])

    @property
    def cost(self) -> Float[Array, ""]:
        """The unit of one step's cost."""
        return self.scale.spread[-1]

    @property
    def exploring(self) -> Bool[Array, ""]:
        """Whether training needs `explore`."""
        return self.probe.spread.any()

    def widen(self, rows: Float[Array, "batch n"], counts: Bool[Array, " batch"], rate: Array) -> "Units":
        """Raise each unit toward the spread of the `coordinates` that count, by at most the share `rate`."""
        spread = jnp.sqrt(jnp.mean(self.scale.standardise(rows) ** 2, 0, where=counts[:, None]))
        growth = rate * jnp.where(spread > _SLACK, jnp.minimum(spread - _SLACK, 1), 0)
        return self.replace(scale=self.scale.replace(spread=self.scale.spread * (1 + growth)))

    def observed(self, problem: Problem, s: PyTree) -> Float[Array, " observed"]:
        """What the actor sees, in these units."""
        seen = problem.actor_inputs(s)
        return self.scale.part(0, len(seen)).standardise(seen)


def coordinates(problem: Problem, s: PyTree, action: Action, cost: Float[Array, ""]) -> Float[Array, " n"]:
    """Everything that has a unit, in one vector."""
    return jnp.concatenate([problem.inputs(s), ravel(s), action, cost[None]])


def measure(problem: Problem, key: PRNGKeyArray) -> Units:
    """Take the units from the spread of the starts, and from how the cost answers to a held action."""
    keys = jax.random.split(key, (1 + _HOLD, _STARTS))
    starts = jax.vmap(problem.start)(keys[0])
    rows = jax.vmap(ravel)(starts)
    alike = (rows == rows[:1]).all(0).any()

    def attempt(_: Array, units: Units) -> Units:
        probe = units.action.replace(spread=jnp.where(alike, units.action.spread, 0))
        found = _measure(problem, explore(problem, units.replace(probe=probe), keys[0], starts), keys[1:])
        return found.replace(probe=probe)

    # Starts that are too alike say nothing of what matters, so the units are measured again from wider ones.
    blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(_measure, problem, starts, keys[1:]))
    return lax.fori_loop(0, 1 + alike.astype(int), attempt, blank)


def explore(problem: Problem, units: Units, keys: PRNGKeyArray, starts: PyTree) -> PyTree:
    """Exploring starts: if the starts are too alike, lead each away by up to `_HOLD` random actions.

    From one fixed start, a policy meets too few states to be pinned down, or even to be stable. Actions,
    unlike noise on the state, lead only where the plant can really be.
    """

    def wander(key: PRNGKeyArray, s: PyTree) -> PyTree:
        length_key, action_key, step_key = jax.random.split(jax.random.fold_in(key, 1), 3)
        length = jax.random.randint(length_key, (), 0, _HOLD + 1)

        def advance(s: PyTree, given: tuple[Array, Action]) -> tuple[PyTree, None]:
            t, action = given
            following, _, done = problem.step(jax.random.fold_in(step_key, t), s, problem.clip(action))
            return select((t < length) & ~done & all_finite(ravel(following)), following, s), None

        actions = units.probe.restore(jax.random.normal(action_key, (_HOLD, problem.action_dim)))
        return lax.scan(advance, s, (jnp.arange(_HOLD), actions))[0]

    return lax.cond(units.exploring, lambda: jax.vmap(wander)(keys, starts), lambda: starts)


@jax.jit
def _measure(problem: Problem, starts: PyTree, keys: PRNGKeyArray) -> Units:
    @jax.jit
    def hold(actions: Float[Array, "starts action_dim"]) -> tuple[PyTree, Array]:
        def advance(states: PyTree, keys: PRNGKeyArray) -> tuple[PyTree, Array]:
            return jax.vmap(problem.step)(keys, states, jax.vmap(problem.clip)(actions))[:2]

        return lax.scan(advance, starts, keys)

    def mean_costs(action: Action) -> Float[Array, " starts"]:
        return _finite(hold(jnp.tile(action, (_STARTS, 1)))[1].mean(0))

    centre, held = _best_constant(problem, mean_costs)
    action = _action_scale(problem, mean_costs, centre, held)
    signs = np.random.default_rng(0).permuted(np.resize([1.0, -1.0], (problem.action_dim, _STARTS)), axis=1).T
    trials = action.centre[None] + action.spread[None] * signs
    ends, costs = hold(trials)
    rows = jax.vmap(functools.partial(coordinates, problem))
    first, later = _finite(rows(starts, trials, costs[0])), _finite(rows(ends, trials, costs.mean(0)))

    # Coordinates that start all alike take their unit from later on; those that never vary, from their size.
    middle = jnp.nan_to_num(jnp.nanmean(first, 0))
    unit, wider = jax.vmap(mean_deviation)(
        jnp.stack([jnp.tile(first, (2, 1)), jnp.concatenate([first, later])])
    )
    for other in wider, jnp.abs(middle), 1:
        unit = jnp.where(unit > 0, unit, other)
    usual = jnp.nanmax(held)
    ceiling = usual + _RUNAWAY * jnp.maximum(wider[-1], unit[-1])
    one = jax.tree.map(lambda x: x[0], starts)
    inputs, size = problem.inputs(one).size, ravel(one).size
    layout = inputs, inputs + size, inputs + size + problem.action_dim
    units = Units(Calibration(middle, unit), jnp.ones(inputs, bool), usual, ceiling, action, layout)
    return units if problem.observe is None else units.replace(needed=_needed(problem, units, starts))


def _needed(problem: Problem, units: Units, starts: PyTree) -> Bool[Array, " inputs"]:
    """All but the state's coordinates that the observation gives away.

    So an angle that is observed as a sine and a cosine stays periodic for the critic too.
    """

    def unresolved(s: PyTree) -> Array:
        def seen(vector: Array) -> Array:
            return units.observed(problem, unravel(vector, s))

        jacobian = jax.jacfwd(seen)(ravel(s)) * units.state.spread[None]
        return jnp.diag(jnp.linalg.inv(1e4 * jacobian.T @ jacobian + jnp.eye(jacobian.shape[1])))

    hidden = ~(jax.vmap(unresolved)(starts) < 0.01).all(0)
    observed = jax.eval_shape(jax.vmap(problem.actor_inputs), starts).shape[1]
    return units.needed.at[observed : observed + len(hidden)].set(hidden)


def _finite(x: Array) -> Array:
    return jnp.where(jnp.isfinite(x), x, jnp.nan)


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


def _action_scale(
    problem: Problem, costs: Callable[[Action], Array], centre: Action, held: Array
) -> Calibration:
    """The unit of an action is the change that matters as much to the cost as the choice of start does."""
    widest = jnp.full_like(centre, 2.0**40) if problem.low is None else (problem.high - problem.low) / 2
    spread = mean_deviation(held)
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
    return Calibration(centre, unit)
