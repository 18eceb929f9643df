"""The default discerner: a Gaussian sum of learned Kalman filters, one for each account of what happened.

At an alarm (see `filtering.bank`) the context may have jumped. Each leaf of the memory, and a broad Gaussian
for contexts never seen, then starts a hypothesis. The answer is the weighted mean of all that live.
"""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int, PRNGKeyArray, PyTree

from jaxrl_tree.context import hypothesis
from jaxrl_tree.context.discerner import Opinion
from jaxrl_tree.context.family import Family
from jaxrl_tree.context.hypothesis import Hypothesis, Odds, Sensor
from jaxrl_tree.context.learned_filter import Filter, Forecast, Posterior
from jaxrl_tree.context.memory import Memory
from jaxrl_tree.context.model import Guess, Model, Outputs, Survey
from jaxrl_tree.core import linalg
from jaxrl_tree.core.pytree import Struct, select, static, take
from jaxrl_tree.filtering.bank import Bank, Slot, Spawn, Verdict
from jaxrl_tree.filtering.kalman import Scalar

_RECENT = 2  # a jump at one of this many last observations counts as `changed`
_SETTLED = 16  # observations after which a context is worth remembering
_UNDECLARED = 0.02  # the odds of an outlier against a jump, in a family that declares none
_HONESTY = 0.05  # the weight in the utility of a forecast's log loss


class Settled(Struct):
    """The last hypothesis that ran long alone: its `Slot.born` (-1 if none), guess, blur and `Slot.novel`."""

    born: Int[Array, ""]
    mean: Guess
    blur: Scalar
    novel: Bool[Array, ""]


class Tracking(Struct):
    """The state of the default discerner.

    Attributes:
        bank: the hypotheses.
        settled: the context to remember once another has taken over.
        memory: the discerner's memory, and every context settled on since.
    """

    bank: Bank
    settled: Settled
    memory: Any


class GaussianSum(Struct):
    """The learned `Filter`, the family's `Odds` and the `Memory`. It is a `Rule` and a `Trainable`."""

    hidden: tuple[int, ...] = static()
    leaves: int = static()
    capacity: int = static()
    beam: int = static()
    weights: Any = None
    odds: Any = None
    memory: Any = None

    told: ClassVar[bool] = True  # jumps and outliers are left to Bayes' rule

    def init(self, key: PRNGKeyArray, family: Family, model: Model, survey: Survey) -> "GaussianSum":
        mean = survey.off_saddle(model)
        wild = family.outlier_noise.ravel() / model.unit
        drift = 20 * (family.drift / family.dwell) ** 2  # a steady drift outruns a random walk of equal steps
        outlier = family.outliers + _UNDECLARED / family.dwell
        odds = Odds(1 / family.dwell, drift, outlier, jnp.where(wild > 0, wild, 2))
        rule = self.replace(weights=Filter.create(key, self.hidden, mean), odds=odds)
        if not self.leaves:
            return rule
        known = survey.contexts[: self.capacity]
        if family.pool is not None:  # shown once, or its repeats would promise that nothing else can come
            known = jax.vmap(model.standardise)(family.pool)
        return rule.replace(memory=Memory.empty(len(mean), self.leaves, self.capacity).add_all(known))

    def fresh(self, model: Model) -> Posterior:
        return self.weights.broad()

    def step(
        self, model: Model, state: Posterior, x: PyTree, e: Outputs, seen: Bool[Array, " m"]
    ) -> tuple[Posterior, Scalar]:
        """One update, charged for the reading's log loss as well: Bayes' rule needs honest forecasts."""
        forecast = Forecast.of(model, state, x, seen)
        state, fit = self.weights.update(model, state, forecast, x, e, self.odds.drift)
        return state, -_HONESTY * fit.evidence / len(e)

    def start(self, model: Model) -> Tracking:
        n, sensor = len(model.centre), Sensor(0 * model.noise, jnp.zeros(()))
        first = Hypothesis.create(self.weights.begin(jnp.zeros(n), jnp.eye(n)), sensor)
        bank = Bank.start(first, min(self.leaves, self.beam) + 1 if self.leaves else 0)
        return Tracking(
            bank, Settled(jnp.int32(-1), jnp.zeros(n), jnp.zeros(()), jnp.asarray(True)), self.memory
        )

    def opinion(self, model: Model, state: Tracking) -> Opinion:
        def variance(one: Hypothesis) -> Guess:
            return linalg.diagonal(one.posterior.covariance) + one.process_noise

        bank = state.bank
        return Opinion(*bank.moments(bank.slots.hypothesis.posterior.mean, variance), bank.changed(_RECENT))

    def observe(
        self, model: Model, state: Tracking, x: PyTree, y: Outputs
    ) -> tuple[Tracking, Bool[Array, ""]]:
        def update(old: Hypothesis, last: Verdict) -> tuple[Hypothesis, Verdict]:
            return hypothesis.update(self.weights, self.odds, model, old, last, x, y)

        bank = state.bank.observe(update, lambda leader: self._spawn(model, state.memory, leader, x, y))
        settled = state.settled.replace(born=state.bank.set_back(state.settled.born))
        state, leader = state.replace(bank=bank, settled=settled), bank.leader
        return (_settle(state, leader) if self.leaves else state), leader.verdict.outlier

    def _spawn(self, model: Model, memory: Memory | None, leader: Slot, x: PyTree, y: Outputs) -> Spawn:
        """What else may have happened: the sensor is noisier than declared, or the context has jumped."""
        sensor, jump = leader.hypothesis.sensor, self.odds.jump
        twin = leader.hypothesis.noisier(self.odds, leader.verdict.error, jnp.isfinite(y).sum(dtype=float))
        novel = Hypothesis.create(self.weights.broad(), sensor)
        if memory is None:
            return Spawn(twin, (novel, jump))

        def known(i: Array) -> Hypothesis:
            node = take(memory.tree.nodes, i)
            covariance = model.by_rows(lambda row: linalg.matvec(node.factor, row), node.factor)
            return Hypothesis.create(self.weights.begin(node.mean, covariance), sensor)

        shares = memory.recall(sensor.applied(model), x, y, self.beam)
        return Spawn(twin, (novel, jump * memory.unknown), jump * shares, known)


def _settle(state: Tracking, leader: Slot) -> Tracking:
    """Remember the context last settled on once another has surely taken over, and note the present one."""
    last, present = state.settled, leader.hypothesis
    over = (last.born >= 0) & (last.born != leader.born) & (present.age >= 4)
    memory = state.memory.add_if(over, last.mean, last.blur, last.novel)
    calm = (present.age >= _SETTLED) & (leader.verdict.strikes == 0) & (leader.log_weight > -0.1)
    noted = Settled(leader.born, present.posterior.mean, present.blur, leader.novel)
    settled = select(calm, noted, last.replace(born=jnp.where(over, -1, last.born)))
    return state.replace(memory=memory, settled=settled)
