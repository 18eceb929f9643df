"""The driver of a Gaussian-sum filter: it keeps hypotheses in fixed slots, and works on the live ones only.

Most of the time one hypothesis runs. A reading that surprises the leader raises an alarm, and rivals are
spawned. The incumbents stay, in case the reading was wild. Bayes' rule weighs them all, and the bank narrows
again within a few readings. What a hypothesis is, and how it takes a reading, is the caller's business.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxrl_tree.core.pytree import Struct, take
from jaxrl_tree.core.xla import fusion
from jaxrl_tree.core.xla.masked import each, once, rank, read, write
from jaxrl_tree.filtering import gaussian_sum
from jaxrl_tree.filtering.kalman import Scalar

T = TypeVar("T")

_KEPT = 2  # hypotheses that outlive an alarm
_INCUMBENTS = _KEPT + 1  # with the leader's twin
ERA = 2**30  # readings after which the clock is set back, long before it would overflow


class Verdict(Struct):
    """How a hypothesis fared at a reading.

    Attributes:
        evidence: the log density that it gave the reading.
        error: the mean squared error of its forecast.
        strikes: surprising readings in a row, this one included.
        outlier: the reading was set aside.
    """

    evidence: Scalar
    error: Scalar
    strikes: Int[Array, ""]
    outlier: Bool[Array, ""]

    @classmethod
    def none(cls) -> "Verdict":
        """Before any reading."""
        return cls(jnp.zeros(()), jnp.zeros(()), jnp.zeros((), jnp.int32), jnp.asarray(False))


class Slot(Struct):
    """A place in the bank.

    Attributes:
        hypothesis: its occupant.
        verdict: on the latest reading.
        log_weight: the posterior; minus infinity if the slot is empty.
        born: the time at which the hypothesis began.
        novel: whether it began as `Spawn.novel`.
    """

    hypothesis: Any
    verdict: Verdict
    log_weight: Float[Array, "*slots"]
    born: Int[Array, "*slots"]
    novel: Bool[Array, "*slots"]


@dataclasses.dataclass(frozen=True)
class Spawn:
    """The hypotheses that an alarm starts.

    Attributes:
        twin: another account of the reading that the leader has just taken, and its log weight.
        novel: a change to something never seen, and its prior probability.
        priors: those of changes to known things. Only the positive ones are started.
        known: makes one of those from its index.
        inborn: how many of those, from the first, are kinds of thing and were not met. They count as novel.
    """

    twin: tuple[Any, Scalar]
    novel: tuple[Any, Scalar]
    priors: Float[Array, " known"] | None = None
    known: Callable[[Array], Any] | None = None
    inborn: int = 0


class Bank(Struct):
    """The hypotheses.

    Attributes:
        slots: stacked; the incumbents first, then the rivals.
        time: readings so far, less those by which the clock was set back.
        alarm: the time of the last alarm.
    """

    slots: Slot
    time: Int[Array, ""]
    alarm: Int[Array, ""]

    @classmethod
    def start(cls, hypothesis: Any, known: int) -> "Bank":
        """One hypothesis, and room for an alarm that starts `known` known ones."""
        size, zero = _INCUMBENTS + 1 + known, jnp.zeros((), jnp.int32)
        slot = Slot(hypothesis, Verdict.none(), jnp.zeros(()), zero, jnp.asarray(True))
        slots = jax.tree.map(lambda x: jnp.broadcast_to(x, (size, *x.shape)), slot)
        return cls(
            slots.replace(log_weight=jnp.where(jnp.arange(size) == 0, slots.log_weight, -jnp.inf)), zero, zero
        )

    @property
    def leader(self) -> Slot:
        """The likeliest hypothesis."""
        return take(self.slots, jnp.argmax(self.slots.log_weight))

    def set_back(self, moment: Int[Array, "*batch"]) -> Int[Array, "*batch"]:
        """A time, on the clock of the next reading. The first reading stays 0, and the distant past is 1."""
        return jnp.where((self.time >= ERA) & (moment > 0), jnp.maximum(moment - ERA // 2, 1), moment)

    def changed(self, within: int) -> Scalar:
        """The probability of the hypotheses that began at one of the last readings, the very first aside."""
        recent = (self.slots.born > 0) & (self.slots.born >= self.time - within)
        return jnp.minimum(jnp.where(recent, jnp.exp(self.slots.log_weight), 0).sum(), 1)

    def expectation(self, function: Callable[[Any], T]) -> T:
        """The weighted mean of `function(hypothesis)`, which is evaluated on the live ones only."""
        weights = jnp.exp(self.slots.log_weight)

        def add(i: Array, total: T) -> T:
            weight, hypothesis = take((weights, self.slots.hypothesis), i)
            return jax.tree.map(lambda so_far, x: so_far + weight * x, total, function(hypothesis))

        shapes = jax.eval_shape(lambda: function(take(self.slots.hypothesis, 0)))
        return each(weights > 0, add, jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), shapes))

    def observe(
        self, update: Callable[[Any, Verdict], tuple[Any, Verdict]], spawn: Callable[[Slot], Spawn]
    ) -> "Bank":
        """Take in one reading, through `update(hypothesis, last verdict)` and perhaps `spawn(leader)`."""
        time, size = self.time, len(self.slots.born)

        def update_slot(i: Array, slots: Slot) -> Slot:
            old = read(slots, i)
            new, verdict = update(old.hypothesis, old.verdict)
            return write(slots, Slot(new, verdict, old.log_weight + verdict.evidence, old.born, old.novel), i)

        # The incumbents and, after an alarm, the rivals: two turns of a loop, so `update` is compiled once.
        def turn(carry: tuple[Array, Array, Slot, Array]) -> tuple[Array, Array, Slot, Array]:
            first, due, slots, last_alarm = carry
            slots = each(due, update_slot, slots)
            alarm = first & ((read(slots.verdict.strikes, jnp.argmax(slots.log_weight)) > 0) | (time == 0))
            slots = once(alarm, lambda slots: _admit(slots, spawn, time), slots)
            rivals = alarm & (jnp.arange(size) >= _INCUMBENTS) & (slots.log_weight > -jnp.inf)
            return jnp.asarray(False), rivals, slots, jnp.where(alarm, time, last_alarm)

        start = jnp.asarray(True), (self.slots.log_weight > -jnp.inf) & (time > 0), self.slots, self.alarm
        _, _, slots, alarm = lax.while_loop(lambda carry: carry[0] | carry[1].any(), turn, start)
        log_weight = gaussian_sum.reduce(
            slots.log_weight, rank(slots.log_weight), gaussian_sum.width(size, time - alarm)
        )
        slots = slots.replace(log_weight=log_weight, born=self.set_back(slots.born))
        return Bank(slots, self.set_back(time) + 1, self.set_back(alarm))


def _admit(slots: Slot, spawn: Callable[[Slot], Spawn], time: Array) -> Slot:
    """Move the best hypotheses to the incumbents' slots, and fill the others with new ones."""
    places = rank(slots.log_weight)
    kept = fusion.materialise([read(slots, jnp.argmax(places == place)) for place in range(_KEPT)])
    new, verdict = spawn(kept[0]), kept[0].verdict.replace(outlier=jnp.asarray(False))
    kept.append(kept[0].replace(hypothesis=new.twin[0], verdict=verdict, log_weight=new.twin[1]))
    for place, slot in enumerate(kept):
        slots = write(slots, slot, place)
    stays = (jnp.arange(len(places)) < _INCUMBENTS) & (time > 0)
    slots = slots.replace(log_weight=jnp.where(stays, slots.log_weight, -jnp.inf))

    def enter(slots: Slot, place: Any, hypothesis: Any, prior: Scalar, novel: Any) -> Slot:
        return write(slots, Slot(hypothesis, Verdict.none(), jnp.log(prior), time, jnp.asarray(novel)), place)

    slots, priors, known = enter(slots, _INCUMBENTS, *new.novel, True), new.priors, new.known
    if priors is None or known is None:
        return slots

    def recall(i: Array, carry: tuple[Array, Slot]) -> tuple[Array, Slot]:
        return carry[0] + 1, enter(carry[1], carry[0], known(i), read(priors, i), i < new.inborn)

    return each(priors > 0, recall, (jnp.int32(_INCUMBENTS + 1), slots))[1]
