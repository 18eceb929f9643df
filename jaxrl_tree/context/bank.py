"""The default discerner: a bank of learned Kalman filters, one for each account of what has happened.

Most of the time one hypothesis runs. A reading that surprises it raises an alarm: the context may have jumped,
so each leaf of the memory, and a broad Gaussian for contexts never seen, starts a rival. The old hypothesis
stays, in case the reading was wild. Bayes' rule weighs them all, the answer is their weighted mean, and the
bank narrows again within a few observations.
"""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, PyTree

from jaxrl_tree import dhp
from jaxrl_tree.context import kalman
from jaxrl_tree.context.discerner import Opinion
from jaxrl_tree.context.family import Family
from jaxrl_tree.context.kalman import Hypothesis, Odds, Scalar
from jaxrl_tree.context.memory import Memory
from jaxrl_tree.context.model import Guess, Model, Outputs
from jaxrl_tree.core import linalg
from jaxrl_tree.core.gaussian import Gaussian
from jaxrl_tree.core.pytree import Struct, select, static
from jaxrl_tree.core.slots import each, put, rank, row, when
from jaxrl_tree.tree import density

_INCUMBENTS = 2  # hypotheses that outlive an alarm
_NEGLIGIBLE = -12.0  # the log weight at which a hypothesis is dropped
_RIVALRY = 25  # observations after an alarm for which a second hypothesis may last
_SETTLED = 16  # observations after which a context is worth remembering
_BROAD = 0.1, 0.95  # the least and the greatest prior weight of contexts never seen


class State(Struct):
    """The bank.

    Attributes:
        hypotheses: first the incumbents, then the broad rival, then those from the memory.
        log_weights: their posterior; minus infinity for an empty slot.
        born: the observation at which each began.
        time: observations so far.
        alarm: the time of the last alarm.
        settled: the guess, blur and birth of the last hypothesis that ran long and alone; birth -1 if none.
        memory: the discerner's memory, and every context settled on since.
    """

    hypotheses: Hypothesis
    log_weights: Float[Array, " slots"]
    born: Int[Array, " slots"]
    time: Int[Array, ""]
    alarm: Int[Array, ""]
    settled: tuple[Guess, Scalar, Int[Array, ""]]
    memory: Memory | None


class Bank(Struct):
    """The learned weights, the family's odds and the memory. It is a `Rule` and a `Trainable`."""

    hidden: tuple[int, ...] = static()
    leaves: int = static()
    capacity: int = static()
    beam: int = static()
    weights: PyTree = None
    odds: Any = None
    memory: Memory | None = None

    restarts: ClassVar[bool] = True  # jumps are found by Bayes' rule, so training may be told of them

    def init(self, key: PRNGKeyArray, family: Family, model: Model, contexts: Array, xs: PyTree) -> "Bank":
        n = len(model.centre)
        weights = {
            "network": self._network.init(key, jnp.zeros(kalman.FEATURES)),
            "mean": _off_saddle(model, contexts, xs),
            "log_variance": jnp.zeros(n),
            "log_misfit": jnp.zeros(()),
        }
        wild = (
            jnp.broadcast_to(family.outlier_noise, model.program.output.leaves[0].shape).ravel() / model.unit
        )
        drift = 20 * (family.drift / family.dwell) ** 2  # a steady drift outruns a random walk of equal steps
        odds = Odds(
            1 / family.dwell, drift, family.outliers + 0.02 / family.dwell, jnp.where(wild > 0, wild, 2)
        )
        bank = self.replace(weights=weights, odds=odds)
        if not self.leaves:
            return bank
        # A pool is shown once, or its repeats would be taken for a promise that nothing else can come.
        known = contexts[: self.capacity] if family.pool is None else jax.vmap(model.standardise)(family.pool)
        return bank.replace(memory=Memory.empty(n, self.leaves, self.capacity).add_all(known))

    def fresh(self, model: Model) -> Hypothesis:
        """The broad hypothesis."""
        return self._hypothesis(self.weights["mean"], jnp.diag(jnp.exp(self.weights["log_variance"])))

    def step(
        self, model: Model, state: Hypothesis, x: PyTree, e: Outputs, seen: Bool[Array, " m"]
    ) -> tuple[Hypothesis, Scalar]:
        """One update, charged for the reading's log loss as well: Bayes' rule needs honest forecasts."""
        state, verdict = kalman.update(
            self._network, self.weights["network"], self.odds, model, state, x, e, seen
        )
        return state, jnp.minimum(-verdict.evidence / len(e), 100) * _HONESTY

    def start(self, model: Model) -> State:
        size = _INCUMBENTS + 1 + (min(self.leaves, self.beam) + 1 if self.leaves else 0)
        n, zero = len(model.centre), jnp.zeros((), jnp.int32)
        blank = self._hypothesis(jnp.zeros(n), jnp.eye(n))
        hypotheses = jax.tree.map(lambda x: jnp.broadcast_to(x, (size, *x.shape)), blank)
        log_weights = jnp.where(jnp.arange(size) == 0, 0, -jnp.inf).astype(float)
        settled = jnp.zeros(n), jnp.zeros(()), zero - 1
        return State(hypotheses, log_weights, jnp.zeros(size, jnp.int32), zero, zero, settled, self.memory)

    def opinion(self, model: Model, state: State) -> Opinion:
        weights, means = jnp.exp(state.log_weights), state.hypotheses.mean
        mean = (weights[:, None] * means).sum(0)

        def add(i: Array, variance: Guess) -> Guess:
            own = linalg.diagonal(row(state.hypotheses.covariance, i))
            return variance + row(weights, i) * (own + (row(means, i) - mean) ** 2)

        recent = (state.born > 0) & (state.born >= state.time - 2)
        variance = each(weights > 0, add, jnp.zeros_like(mean))
        return Opinion(mean, variance, jnp.minimum(jnp.where(recent, weights, 0).sum(), 1))

    def observe(self, model: Model, state: State, x: PyTree, y: Outputs) -> tuple[State, Bool[Array, ""]]:
        seen, memory, time = jnp.isfinite(y), state.memory, state.time

        def update(i: Array, carry: tuple[State, Array]) -> tuple[State, Array]:
            state, outliers = carry
            old = row(state.hypotheses, i)
            e = model.error(old.mean, x, y)
            new, verdict = kalman.update(
                self._network, self.weights["network"], self.odds, model, old, x, e, seen
            )
            log_weights = put(state.log_weights, i, row(state.log_weights, i) + verdict.evidence)
            state = state.replace(hypotheses=put(state.hypotheses, i, new), log_weights=log_weights)
            return state, put(outliers, i, verdict.outlier)

        # Two rounds of one loop, so that the update is compiled once: the incumbents, and after an alarm the rivals.
        def round_(carry: tuple) -> tuple:
            first, due, state, outliers = carry
            state, outliers = each(due, update, (state, outliers))
            struck = row(state.hypotheses.strikes, jnp.argmax(state.log_weights)) > 0
            alarm = first & (struck | (time == 0))
            state, outliers = when(alarm, lambda c: self._summon(model, memory, x, y, *c), (state, outliers))
            rivals = alarm & (jnp.arange(len(due)) >= _INCUMBENTS) & (state.log_weights > -jnp.inf)
            return jnp.asarray(False), rivals, state, outliers

        due = (state.log_weights > -jnp.inf) & (time > 0)
        carry = jnp.asarray(True), due, state.replace(memory=None), jnp.zeros_like(due)
        _, _, state, outliers = lax.while_loop(lambda c: c[0] | c[1].any(), round_, carry)

        since = time - state.alarm
        width = jnp.maximum(len(due) // (since + 1), jnp.where(since < _RIVALRY, 2, 1))
        log_weights = state.log_weights - state.log_weights.max()
        log_weights = jnp.where(
            (log_weights > _NEGLIGIBLE) & (rank(log_weights) < width), log_weights, -jnp.inf
        )
        log_weights -= jnp.log(jnp.exp(log_weights).sum())
        state = state.replace(log_weights=log_weights, time=time + 1, memory=memory)
        leader = jnp.argmax(log_weights)
        return (_settle(state, leader) if self.leaves else state), row(outliers, leader)

    def _summon(
        self, model: Model, memory: Memory | None, x: PyTree, y: Outputs, state: State, outliers: Array
    ) -> tuple[State, Array]:
        """Move the best hypotheses to the incumbents' slots, and fill the others with the prior."""
        table = state.hypotheses, state.log_weights, state.born, outliers
        places = rank(state.log_weights)
        kept = [row(table, jnp.argmax(places == place)) for place in range(_INCUMBENTS)]
        hypotheses, log_weights, born, outliers = table
        table = hypotheses, jnp.full_like(log_weights, -jnp.inf), born, outliers
        for place, (hypothesis, log_weight, birth, outlier) in enumerate(kept):
            table = put(
                table, place, (hypothesis, jnp.where(state.time > 0, log_weight, -jnp.inf), birth, outlier)
            )

        def enter(table: tuple, slot: Any, hypothesis: Hypothesis, share: Scalar) -> tuple:
            return put(table, slot, (hypothesis, jnp.log(self.odds.jump * share), state.time, False))

        broad = jnp.ones(()) if memory is None else jnp.clip(memory.novelty, *_BROAD)
        table = enter(table, _INCUMBENTS, self.fresh(model), broad)
        if memory is not None:
            tree = memory.tree
            # The root stands for contexts like the remembered ones, but between them.
            root = (jnp.arange(len(tree.count)) == 0) & (tree.child > 0)
            shares = (1 - broad) * jnp.where(root, 0.1, 0.9 * tree.share)

            def recall(i: Array, carry: tuple) -> tuple:
                slot, table = carry
                node = row(tree.nodes, i)
                return slot + 1, enter(
                    table, slot, self._hypothesis(node.mean, node.covariance), row(shares, i)
                )

            leaves = tree.is_leaf
            if self.leaves > self.beam:
                leaves = density.search(tree, lambda node: _log_likelihood(model, node, x, y), self.beam)
            _, table = each(leaves | root, recall, (jnp.int32(_INCUMBENTS + 1), table))
        return state.replace(
            hypotheses=table[0], log_weights=table[1], born=table[2], alarm=state.time
        ), table[3]

    def _hypothesis(self, mean: Guess, covariance: Float[Array, "n n"]) -> Hypothesis:
        return Hypothesis.create(mean, covariance, jnp.exp(3 * self.weights["log_misfit"] - 5))

    @property
    def _network(self) -> dhp.MLP:
        return dhp.MLP(kalman.KNOBS, self.hidden)


_HONESTY = 0.05


def _settle(state: State, leader: Array) -> State:
    """Remember the context last settled on once another has surely taken over; note the present one."""
    hypotheses, born = state.hypotheses, row(state.born, leader)
    age, strikes, *present = row(
        (hypotheses.age, hypotheses.strikes, hypotheses.mean, hypotheses.blur), leader
    )
    mean, blur, birth = state.settled
    over = (birth >= 0) & (birth != born) & (age >= 4)
    memory = when(over, lambda memory: memory.add(mean, blur), state.memory)  # type: ignore[union-attr]
    calm = (age >= _SETTLED) & (strikes == 0) & (row(state.log_weights, leader) > -0.1)
    settled = select(calm, (*present, born), (mean, blur, jnp.where(over, -1, birth)))
    return state.replace(memory=memory, settled=settled)


def _log_likelihood(model: Model, node: Gaussian, x: PyTree, y: Outputs) -> Scalar:
    """Of a reading under one node, with the model linearised at the node's mean."""
    seen = jnp.isfinite(y)
    spread = linalg.matmul(model.linearise(node.mean, x, seen)[1], node.factor)
    forecast = linalg.matmul(spread, spread.T)
    noise = jnp.where(seen, model.noise**2 + 0.01 * linalg.diagonal(forecast).mean() + 1e-8, 1)
    reading = Gaussian(jnp.zeros_like(y), linalg.cholesky(forecast + jnp.diag(noise)))
    return jnp.nan_to_num(reading.log_prob(model.error(node.mean, x, y)), nan=-jnp.inf)


def _off_saddle(model: Model, contexts: Float[Array, "samples n"], xs: PyTree) -> Guess:
    """The first guess: the mean context, unless parameters have no effect there, as a network's weights at 0."""
    count, seen = 32, jnp.ones(len(model.unit), bool)
    points = jnp.stack([jnp.zeros_like(contexts[:count]), contexts[:count]])
    xs = jax.tree.map(lambda x: x[:count], xs)
    jacobians = jax.vmap(lambda ps: jax.vmap(lambda p, x: model.linearise(p, x, seen)[1])(ps, xs))(points)
    at_mean, typical = (jnp.nan_to_num(jacobians, posinf=0, neginf=0) ** 2).sum((1, 2))
    return jnp.where(at_mean < 0.05 * typical, contexts[0], 0)
