"""The default discerner: a bank of learned Kalman filters, one for each account of what has happened.

Most of the time one hypothesis runs. A reading that surprises it raises an alarm: the context may have
jumped, so each leaf of the memory, and a broad Gaussian for contexts never seen, starts a rival. The old
hypothesis stays, in case the reading was wild. Bayes' rule weighs them all, the answer is their weighted
mean, and the bank narrows again within a few observations.
"""

import functools
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, PyTree

from jaxrl_tree.context import hypothesis
from jaxrl_tree.context.discerner import Opinion
from jaxrl_tree.context.family import Family
from jaxrl_tree.context.hypothesis import Hypothesis, Odds, Sensor, Verdict
from jaxrl_tree.context.kalman import Estimate, Filter, Forecast, Scalar
from jaxrl_tree.context.memory import Memory
from jaxrl_tree.context.model import Guess, Model, Outputs, Survey
from jaxrl_tree.core import linalg
from jaxrl_tree.core.pytree import Struct, select, static
from jaxrl_tree.core.xla import fusion
from jaxrl_tree.core.xla.masked import each, once, rank, read, write

_KEPT = 2  # hypotheses that outlive an alarm
_INCUMBENTS = _KEPT + 1  # with the leader's noisier twin
_NEGLIGIBLE = -12.0  # the log weight at which a hypothesis is dropped
_RIVALRY = 25  # observations after an alarm for which a second hypothesis may last
_SETTLED = 16  # observations after which a context is worth remembering
_UNDECLARED = 0.02  # the odds of an outlier against a jump, in a family that declares none
_HONESTY = 0.05  # the weight in the utility of a forecast's log loss


class Slot(Struct):
    """A place in the bank. `State.slots` stacks them: the incumbents first, then the rivals.

    Attributes:
        hypothesis: its occupant.
        verdict: on the latest reading.
        log_weight: the posterior; minus infinity if the slot is empty.
        born: the time at which the hypothesis began.
        novel: whether it began as the broad Gaussian.
    """

    hypothesis: Hypothesis
    verdict: Verdict
    log_weight: Float[Array, "*slots"]
    born: Int[Array, "*slots"]
    novel: Bool[Array, "*slots"]


class State(Struct):
    """The bank.

    Attributes:
        slots: the hypotheses.
        time: observations so far.
        alarm: the time of the last alarm.
        settled: the birth (-1 if none), guess, blur and novelty of the last hypothesis that ran long alone.
        memory: the discerner's memory, and every context settled on since.
    """

    slots: Slot
    time: Int[Array, ""]
    alarm: Int[Array, ""]
    settled: tuple[Int[Array, ""], Guess, Scalar, Bool[Array, ""]]
    memory: Any


class Bank(Struct):
    """The learned `Filter`, the family's `Odds` and the `Memory`. It is a `Rule` and a `Trainable`."""

    hidden: tuple[int, ...] = static()
    leaves: int = static()
    capacity: int = static()
    beam: int = static()
    weights: Any = None
    odds: Any = None
    memory: Any = None

    told: ClassVar[bool] = True  # jumps and outliers are left to Bayes' rule

    def init(self, key: PRNGKeyArray, family: Family, model: Model, survey: Survey) -> "Bank":
        mean = survey.off_saddle(model)
        wild = family.outlier_noise.ravel() / model.unit
        drift = 20 * (family.drift / family.dwell) ** 2  # a steady drift outruns a random walk of equal steps
        outlier = family.outliers + _UNDECLARED / family.dwell
        odds = Odds(1 / family.dwell, drift, outlier, jnp.where(wild > 0, wild, 2))
        bank = self.replace(weights=Filter.create(key, self.hidden, mean), odds=odds)
        if not self.leaves:
            return bank
        known = survey.contexts[: self.capacity]
        if family.pool is not None:  # shown once, or its repeats would promise that nothing else can come
            known = jax.vmap(model.standardise)(family.pool)
        return bank.replace(memory=Memory.empty(len(mean), self.leaves, self.capacity).add_all(known))

    def fresh(self, model: Model) -> Estimate:
        return self.weights.broad()

    def step(
        self, model: Model, state: Estimate, x: PyTree, e: Outputs, seen: Bool[Array, " m"]
    ) -> tuple[Estimate, Scalar]:
        """One update, charged for the reading's log loss as well: Bayes' rule needs honest forecasts."""
        forecast = Forecast.of(model, state, x, seen)
        state, fit = self.weights.correct(model, state, forecast, x, e, self.odds.drift)
        return state, -_HONESTY * fit.evidence / len(e)

    def start(self, model: Model) -> State:
        size = _INCUMBENTS + 1 + (min(self.leaves, self.beam) + 1 if self.leaves else 0)
        n, zero = len(model.centre), jnp.zeros((), jnp.int32)
        estimate, sensor = (
            self.weights.begin(jnp.zeros(n), jnp.eye(n)),
            Sensor(0 * model.noise, jnp.zeros(())),
        )
        slot = Slot(
            Hypothesis.create(estimate, sensor), Verdict.none(), jnp.zeros(()), zero, jnp.asarray(True)
        )
        slots = jax.tree.map(lambda x: jnp.broadcast_to(x, (size, *x.shape)), slot)
        slots = slots.replace(log_weight=jnp.where(jnp.arange(size) == 0, slots.log_weight, -jnp.inf))
        return State(slots, zero, zero, (zero - 1, jnp.zeros(n), jnp.zeros(()), slot.novel), self.memory)

    def opinion(self, model: Model, state: State) -> Opinion:
        weights, estimates = jnp.exp(state.slots.log_weight), state.slots.hypothesis.estimate
        mean = linalg.matvec(estimates.mean.T, weights)

        def add(i: Array, variance: Guess) -> Guess:
            own, covariance = linalg.take(estimates.mean, i, 0), linalg.take(estimates.covariance, i, 0)
            spread = linalg.diagonal(covariance) + linalg.take(state.slots.hypothesis.slip, i, 0)
            return variance + linalg.take(weights, i, 0) * (spread + (own - mean) ** 2)

        recent = (state.slots.born > 0) & (state.slots.born >= state.time - 2)
        variance = each(weights > 0, add, jnp.zeros_like(mean))
        return Opinion(mean, variance, jnp.minimum(jnp.where(recent, weights, 0).sum(), 1))

    def observe(self, model: Model, state: State, x: PyTree, y: Outputs) -> tuple[State, Bool[Array, ""]]:
        time, size = state.time, len(state.slots.born)
        update_one = functools.partial(hypothesis.update, self.weights, self.odds, model)

        def update(i: Array, slots: Slot) -> Slot:
            old = read(slots, i)
            new, verdict = update_one(old.hypothesis, old.verdict, x, y)
            return write(slots, Slot(new, verdict, old.log_weight + verdict.evidence, old.born, old.novel), i)

        # The incumbents and, after an alarm, the rivals: two turns of a loop, so `update` is compiled once.
        def turn(carry: tuple[Array, Array, Slot, Array]) -> tuple[Array, Array, Slot, Array]:
            first, due, slots, last_alarm = carry
            slots = each(due, update, slots)
            alarm = first & ((read(slots.verdict.strikes, jnp.argmax(slots.log_weight)) > 0) | (time == 0))
            slots = once(alarm, lambda slots: self._summon(model, state, slots, x, y), slots)
            rivals = alarm & (jnp.arange(size) >= _INCUMBENTS) & (slots.log_weight > -jnp.inf)
            return jnp.asarray(False), rivals, slots, jnp.where(alarm, time, last_alarm)

        start = jnp.asarray(True), (state.slots.log_weight > -jnp.inf) & (time > 0), state.slots, state.alarm
        _, _, slots, alarm = lax.while_loop(lambda carry: carry[0] | carry[1].any(), turn, start)

        width = jnp.maximum(size // (time - alarm + 1), jnp.where(time - alarm < _RIVALRY, 2, 1))
        log_weight = slots.log_weight - slots.log_weight.max()
        log_weight = jnp.where((log_weight > _NEGLIGIBLE) & (rank(log_weight) < width), log_weight, -jnp.inf)
        slots = slots.replace(log_weight=log_weight - jnp.log(jnp.exp(log_weight).sum()))
        state, best = state.replace(slots=slots, time=time + 1, alarm=alarm), jnp.argmax(log_weight)
        leader = jax.tree.map(lambda x: linalg.take(x, best, 0), slots)
        return (_settle(state, leader) if self.leaves else state), leader.verdict.outlier

    def _summon(self, model: Model, state: State, slots: Slot, x: PyTree, y: Outputs) -> Slot:
        """Move the best hypotheses to the incumbents' slots, and fill the others from the prior."""
        places = rank(slots.log_weight)
        kept = fusion.materialise([read(slots, jnp.argmax(places == place)) for place in range(_KEPT)])
        leader = kept[0].hypothesis
        twin, log_weight = leader.noisier(self.odds, kept[0].verdict.error, jnp.isfinite(y).sum(dtype=float))
        verdict = kept[0].verdict.replace(outlier=jnp.asarray(False))
        kept.append(kept[0].replace(hypothesis=twin, verdict=verdict, log_weight=log_weight))
        for place, slot in enumerate(kept):
            slots = write(slots, slot, place)
        stays = (jnp.arange(len(places)) < _INCUMBENTS) & (state.time > 0)
        slots = slots.replace(log_weight=jnp.where(stays, slots.log_weight, -jnp.inf))

        def enter(slots: Slot, place: Any, estimate: Estimate, share: Scalar, novel: bool) -> Slot:
            rival, log_weight = Hypothesis.create(estimate, leader.sensor), jnp.log(self.odds.jump * share)
            return write(
                slots, Slot(rival, Verdict.none(), log_weight, state.time, jnp.asarray(novel)), place
            )

        def recall(i: Array, carry: tuple[Array, Slot]) -> tuple[Array, Slot]:
            (place, slots), node = carry, read(state.memory.tree.nodes, i)
            covariance = model.by_rows(lambda row: linalg.matvec(node.factor, row), node.factor)
            estimate = self.weights.begin(node.mean, covariance)
            return place + 1, enter(slots, place, estimate, read(shares, i), False)

        if not self.leaves:
            return enter(slots, _INCUMBENTS, self.weights.broad(), jnp.ones(()), True)
        shares = state.memory.recall(leader.sensor.applied(model), x, y, self.beam)
        slots = enter(slots, _INCUMBENTS, self.weights.broad(), state.memory.unknown, True)
        return each(shares > 0, recall, (jnp.int32(_INCUMBENTS + 1), slots))[1]


def _settle(state: State, leader: Slot) -> State:
    """Remember the context last settled on once another has surely taken over, and note the present one."""
    (born, *context), present = state.settled, leader.hypothesis
    over = (born >= 0) & (born != leader.born) & (present.age >= 4)
    memory = once(over, lambda memory: memory.add(*context), state.memory)
    calm = (present.age >= _SETTLED) & (leader.verdict.strikes == 0) & (leader.log_weight > -0.1)
    noted = leader.born, present.estimate.mean, present.blur, leader.novel
    return state.replace(memory=memory, settled=select(calm, noted, (jnp.where(over, -1, born), *context)))
