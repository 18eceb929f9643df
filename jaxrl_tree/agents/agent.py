"""A tree for a real rig: ask and tell with NumPy, outside `jit`."""

import functools
import math
import threading
from collections import deque
from collections.abc import Callable, Sequence
from itertools import islice
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxrl_tree import store, tree
from jaxrl_tree.agents import resident
from jaxrl_tree.agents.columns import Columns, as_columns, is_named
from jaxrl_tree.agents.tickets import Tickets
from jaxrl_tree.core import checks, loop, values
from jaxrl_tree.core.values import Precise
from jaxrl_tree.core.xla import fusion
from jaxrl_tree.core.xla.masked import once
from jaxrl_tree.core.xla.packing import Packing
from jaxrl_tree.store import pytrees
from jaxrl_tree.tree.state import check_terms, under

_ASK, _TELL, _FIT = range(3)  # the random streams
_EXACT = 2**24  # float32 holds every integer below this
_AWAITED = 16  # the latest pending decisions that a frugal tree steers clear of


class Agent:
    """Responds to stimuli, and learns from rewards that may come late, out of order or never.

    A stimulus is a sequence of numbers, or a dict or a Series. One with names may also hold categories. NaN
    or None marks a value that is missing.

    Args:
        config: from `tree.Config`.
        seed: with the same seed and the same calls, an agent gives the same responses.
        state: a tree to start from, such as one from `tree.fit`.
        max_pending: how many tickets may wait for a reward. Past that, the oldest expires.
        log: whether to keep every rewarded decision for `Agent.log`.
        columns: the names of the stimulus's coordinates. A new agent takes them from its first stimulus.
    """

    _steps: int

    def __init__(
        self,
        config: tree.Config,
        seed: int = 0,
        *,
        state: tree.State | None = None,
        max_pending: int = 10_000,
        log: bool = False,
        columns: Sequence[str] | None = None,
    ) -> None:
        self.config, self._seed = config, checks.integer("seed", seed, 0, 2**31 - 1)
        self._tickets = Tickets(checks.integer("max_pending", max_pending))  # stimulus, raw, log density
        self._log: list[list[float]] | None = [] if log else None  # those rows, with the reward
        self._columns = None if columns is None else Columns.create(columns, config.stimulus_dim)
        self._low, self._high = np.asarray(config.low), np.asarray(config.high)
        self._bounds = [*self._low.tolist(), *self._high.tolist()]
        self._largest = float(np.finfo(self._low.dtype).max)
        self._drawn = config.has_density
        self._lock = threading.RLock()  # rewards often come from another thread
        self._hold(tree.init(config) if state is None else state)

    @property
    def state(self) -> tree.State:
        """A snapshot of the tree, for any function in `tree`."""
        with self._lock:
            self._catch_up()
            return jax.tree.map(jnp.copy, resident.unpack(self._packing, self._latest[0][0])[1])

    @property
    def pending(self) -> list[int]:
        """The tickets that wait for a reward, oldest first."""
        with self._lock:
            return list(self._tickets.rows)

    @property
    def expired(self) -> int:
        """How many tickets have expired."""
        return self._tickets.expired

    @property
    def columns(self) -> tuple[str, ...] | None:
        """The names of the stimulus's coordinates. Set them on an agent that has learned without any."""
        return None if self._columns is None else self._columns.names

    @columns.setter
    def columns(self, names: Sequence[str]) -> None:
        if self._columns is not None:
            raise ValueError(f"this agent's columns are already named {list(self._columns.names)}")
        self._columns = Columns.create(names, self.config.stimulus_dim)

    @property
    def log(self) -> tree.Log:
        """The rewarded decisions with their densities, for `tree.fit` and `stats.off_policy_value`."""
        if self._log is None:
            raise ValueError("this agent keeps no log: make it with log=True")
        with self._lock:
            rows, dx = self._table(self._log, 2), self.config.stimulus_dim
        return tree.Log.create(rows[:, :dx], rows[:, dx:-2], rows[:, -1], log_prob=rows[:, -2])

    def ask(self, stimulus: Any = (), *, low: Any = None, high: Any = None) -> tuple[int, np.ndarray]:
        """A ticket for `tell`, and a response. `low` and `high` narrow the bounds for this decision alone."""
        bounds = self._narrowed(low, high)
        with self._lock:
            columns, numbers = self._stimuli(stimulus, batch=False)
            answer, self._columns = self._ask(numbers.tolist(), bounds), columns
        return answer

    def ask_batch(self, stimuli: Any, *, low: Any = None, high: Any = None) -> tuple[np.ndarray, np.ndarray]:
        """`ask` for each row of an array, a frame or a dict of columns, or for each of a list of dicts."""
        bounds = self._narrowed(low, high)
        with self._lock:
            columns, rows = self._stimuli(stimuli, batch=True)
            if len(rows) > self._tickets.limit:
                raise ValueError(f"{len(rows)} stimuli are more than max_pending, {self._tickets.limit}")
            self._columns, answers = columns, [self._ask(row, bounds) for row in rows.tolist()]
        responses = np.array([response for _, response in answers], self._low.dtype)
        return np.array([ticket for ticket, _ in answers], np.int64), responses.reshape(-1, len(self._low))

    def tell(self, ticket: int, reward: float) -> None:
        """Learn from a ticket's reward. On any error nothing changes, and the ticket can be told again."""
        value = float(self._numbers("reward", reward, ()))
        with self._lock:
            self._tickets.check(ticket)
            self._tell([ticket], [value])

    def tell_batch(self, tickets: Any, rewards: Any) -> None:
        """`tell` for each row. If any is bad, it is named, and nothing changes."""
        tickets, rewards = values.aligned({"tickets": tickets, "rewards": rewards}).values()
        tickets = list(tickets)
        numbers, seen = self._numbers("rewards", rewards, (len(tickets),)), set()
        with self._lock:
            for row, ticket in enumerate(tickets):
                self._tickets.check(ticket, f" in row {row}")
                if ticket in seen:
                    raise ValueError(f"ticket {ticket} in row {row} is in an earlier row too")
                seen.add(ticket)
            self._tell(tickets, numbers.tolist())

    def greedy(self, stimulus: Any = ()) -> np.ndarray:
        """The best response that is known. It takes no ticket, and changes nothing."""
        return np.asarray(self._query(tree.greedy, stimulus))

    def expected_reward(self, stimulus: Any, response: Any) -> tree.Forecast:
        """`tree.expected_reward`, for a frugal agent."""
        response = self._numbers("response", response, self._low.shape)
        return jax.device_get(self._query(tree.expected_reward, stimulus, response))

    def fit(self, stimuli: Any, responses: Any, rewards: Any) -> None:
        """`tree.fit` on past decisions, such as an operator's. Rows that lack a part are skipped and counted.

        The stimuli are as for `ask_batch`. With one response, `responses` may be a single column.
        """
        stimuli, responses, rewards = values.aligned(
            {"stimuli": stimuli, "responses": responses, "rewards": rewards}
        ).values()
        responses = values.exact("responses", responses)
        with self._lock:
            columns, rows = self._encoded(stimuli, batch=True)
            log = tree.Log.create(rows, responses[:, None] if responses.ndim == 1 else responses, rewards)
            key = loop.stream(jax.random.key(self._seed), _FIT, self._steps)
            self._hold(tree.fit(self.config, self.state, key, log)[0])
            self._columns = columns

    def save(self, path: store.PathLike) -> None:
        """Write the config, the tree, the pending tickets and the log to one file, atomically."""
        contents, about = self.__getstate__()
        resident.write(path, self, contents, **about)

    @classmethod
    def load(cls, path: store.PathLike, like: tree.Config | None = None) -> Self:
        """The agent that `save` wrote, at the precision in use. It goes on as that one would have.

        `like` is a config of the same sizes, and is needed only with a rule of your own.
        """
        parts, about = resident.read(path, cls)
        contents = {name: part.array for name, part in parts.items()}
        bounds = checks.bounds(
            *(parts["config"].children[step].array for step in (".low", ".high")), fixed=True
        )
        for leaf in (*parts["config"].leaves().values(), *parts["state"].leaves().values()):
            leaf.array = leaf.array.astype(values.precision()) if leaf.array.dtype.kind == "f" else leaf.array
        config = pytrees.restore(path, parts["config"], like).replace(low=bounds[0], high=bounds[1])
        state = pytrees.restore(path, parts["state"], jax.eval_shape(tree.init, config))
        agent = cls.__new__(cls)
        agent.__setstate__((contents | {"config": config, "state": state}, about))
        return agent

    def __getstate__(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """The arrays and the JSON of a file, or of a copy."""
        with self._lock:
            tickets = self._tickets
            contents = {
                "config": self.config,
                "state": self.state,
                "tickets": np.array(self.pending, np.int64),
                "pending": self._table(list(tickets.rows.values()), 1),
                "log": None if self._log is None else self._table(self._log, 2),
            }
            about = {
                "seed": self._seed,
                "max_pending": tickets.limit,
                "tickets": tickets.count,
                "expired": tickets.expired,
                "columns": self._columns and vars(self._columns),
            }
        return contents, about

    def __setstate__(self, saved: tuple[dict[str, Any], dict[str, Any]]) -> None:
        contents, about = saved
        Agent.__init__(self, contents["config"], about["seed"], state=contents["state"])
        self._tickets = Tickets(about["max_pending"], about["tickets"], about["expired"])
        self._tickets.rows.update(
            zip(contents["tickets"].tolist(), contents["pending"].tolist(), strict=True)
        )
        self._log = None if contents.get("log") is None else contents["log"].tolist()
        if columns := about["columns"]:
            self._columns = Columns(tuple(columns["names"]), columns["kinds"])

    def _hold(self, state: tree.State) -> None:
        """Make this the agent's tree."""
        state = under(self.config, state)
        check_terms(self.config, state)
        contents = jax.tree.map(jnp.asarray, (self.config, state, np.int32(self._seed)))
        self._packing = Packing(contents)
        self._latest = deque(
            [(jax.tree.map(jnp.copy, resident.pack(self._packing, contents)), jnp.zeros(()))], 1
        )
        self._steps = int(state.step)
        self._waiting = False
        # A call costs far more than a step, so the latest reward rides along with the next call.
        self._told = [-1.0] + [0.0] * (self.config.stimulus_dim + self.config.response_dim + 2)

    def _ask(self, stimulus: list[float], bounds: list[float]) -> tuple[int, np.ndarray]:
        drawn, dy = self._exchange(self._tickets.count, stimulus, bounds), len(self._low)
        return self._tickets.issue(stimulus + drawn[dy:].tolist()), drawn[:dy].copy()

    def _tell(self, tickets: list[int], rewards: list[float]) -> None:
        if self._steps + len(tickets) > loop.MAX_STEPS:
            raise ValueError(f"an agent takes at most {loop.MAX_STEPS:,} rewards")
        for ticket, reward in zip(tickets, rewards, strict=True):
            self._catch_up()
            row = [*self._tickets.rows.pop(ticket), reward]
            self._told, self._steps, self._waiting = [self._steps % _EXACT, *row], self._steps + 1, True
            if self._log is not None:
                self._log.append(row)

    def _query(self, function: Callable[..., Any], stimulus: Any, *more: Any) -> Any:
        with self._lock:
            self._catch_up()
            given = values.precise("stimulus", self._stimuli(stimulus, batch=False)[1])
            return _query(self._packing, function, self._latest[0][0], given, *more)

    def _exchange(self, count: int, stimulus: list[float], bounds: list[float]) -> np.ndarray:
        numbers = [*divmod(count, _EXACT), *bounds, *stimulus, *self._told]
        if not self._drawn:
            width = len(stimulus) + len(self._low)
            awaited = [x for row in islice(reversed(self._tickets.rows.values()), _AWAITED) for x in row[:-1]]
            numbers += awaited + [math.nan] * (_AWAITED * width - len(awaited))
        rounded = (exact := np.array(numbers)).astype(self._low.dtype)
        message = np.array([rounded, exact - rounded], self._low.dtype)
        # The call consumes the old buffers. `extend` keeps the new ones before Python can raise Ctrl-C.
        self._latest.extend(map(_learn_and_act, [self._packing], [self._latest[0][0]], [message]))
        self._waiting = False
        return np.asarray(self._latest[0][1])

    def _catch_up(self) -> None:
        if self._waiting:
            self._exchange(0, [0.0] * self.config.stimulus_dim, self._bounds)

    def _narrowed(self, low: Any, high: Any) -> list[float]:
        """The bounds of one decision, end to end. They are rounded inward."""
        if low is None and high is None:
            return self._bounds
        whole, ends = np.isin(np.arange(len(self._low)), self.config.integer), []
        for name, given, own, inward in ("low", low, self._low, 1), ("high", high, self._high, -1):
            end = own if given is None else values.exact(name, given)
            if end.shape != own.shape or np.isnan(end).any():
                raise ValueError(f"{name} must be numbers of shape {own.shape}, got {given}")
            end = np.maximum(inward * end, inward * own)
            ends.append(inward * np.where(whole, np.ceil(end), end))
        if (ends[0] > ends[1]).any():
            raise ValueError(f"low={low} and high={high} leave no response from {self._low} to {self._high}")
        a, b = (end.astype(self._low.dtype) for end in ends)
        a, b = np.where(a < ends[0], np.nextafter(a, b), a), np.where(b > ends[1], np.nextafter(b, a), b)
        return [*np.minimum(a, b).tolist(), *b.tolist()]

    def _encoded(self, given: Any, *, batch: bool) -> tuple[Columns | None, Any]:
        """One stimulus or many as numbers, and the columns to keep if the call succeeds."""
        columns, dx = self._columns, self.config.stimulus_dim
        if batch:
            given = as_columns(given)
        if not is_named(given):
            return columns, given
        if columns is None and (self._steps or self._tickets.count) and dx > 1:
            raise ValueError(
                "this agent has known its stimuli by position alone. Before giving them by name, "
                "set agent.columns to their names in that order"
            )
        return (columns or Columns.create(list(given.keys()), dx)).encode(given, batch)

    def _stimuli(self, given: Any, *, batch: bool) -> tuple[Columns | None, np.ndarray]:
        """`_encoded`, checked."""
        (columns, given), dx = self._encoded(given, batch=batch), self.config.stimulus_dim
        shape = (*np.shape(given)[:1], dx) if batch else (dx,)
        return columns, self._numbers("stimuli" if batch else "stimulus", given, shape, gaps=True)

    def _numbers(self, name: str, value: Any, shape: tuple[int, ...], *, gaps: bool = False) -> np.ndarray:
        """Finite float64. With `gaps`, a part of each row may be missing."""
        array = values.exact(name, value)
        if array.shape != shape:
            raise ValueError(f"{name} has shape {array.shape}, expected {shape}")
        if all(abs(number) <= self._largest for number in array.ravel().tolist()):
            return array
        batch = array.ndim > gaps
        for i, row in enumerate(array.reshape(len(array) if batch else 1, -1).tolist()):
            present = [number for number in row if not (gaps and math.isnan(number))]
            if not present or not all(abs(number) <= self._largest for number in present):
                where, shown = f" in row {i}" if batch else "", row if gaps else row[0]
                raise ValueError(f"{name} must be finite in {self._low.dtype}, got {shown}{where}")
        return array

    def _table(self, rows: list[list[float]], extra: int) -> np.ndarray:
        width = self.config.stimulus_dim + self.config.response_dim + extra
        return np.array(rows, float).reshape(-1, width)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _query(packing: Packing, function: Callable[..., Any], buffers: list[Array], *arguments: Any) -> Any:
    return function(*packing.unpack(buffers)[:2], *arguments)


@functools.partial(jax.jit, static_argnums=0, donate_argnums=1)
def _learn_and_act(packing: Packing, buffers: list[Array], message: Array) -> tuple[list[Array], Array]:
    """Learn from one row, and then respond. Sending a row again does nothing, as its step has passed.

    The message is the decision's number in two digits, its bounds and its stimulus; a step and the row to
    learn then; and for a frugal tree the pending rows. Its second line has what rounding took off the first.
    Returns the response, its raw draw and its log density too, end to end.
    """

    def exchange(buffers: list[Array]) -> tuple[list[Array], Array]:
        config, state, seed = packing.unpack(buffers)
        dx, dy, key = config.stimulus_dim, config.response_dim, jax.random.key(seed)
        parts = jnp.split(message, np.cumsum([2, dy, dy, dx, 1, dx, dy, 1, 1]), 1)
        digits, low, high, stimulus, step, seen, raw, log_prob, reward, rest = (
            Precise(*part) for part in parts
        )

        def learn(state: tree.State) -> tree.State:
            told = tree.Decision(seen.value, raw.value, raw.value, log_prob.value[0], seen.remainder)
            earned = jax.tree.map(jnp.squeeze, reward)
            return tree.update(config, state, loop.stream(key, _TELL, state.step), told, earned)[0]

        state = once(state.step % _EXACT == step.value[0], learn, state)
        first, second = digits.value.astype(jnp.uint32)
        rows, lost = (part.reshape(-1, dx + dy) for part in rest)
        pending = (
            None
            if config.has_density
            else tree.Decision(rows[:, :dx], rows[:, dx:], rows[:, dx:], rows[:, 0], lost[:, :dx])
        )
        ask_key = jax.random.fold_in(loop.stream(key, _ASK, first), second)
        decision = tree.act(config, state, ask_key, stimulus, low=low.value, high=high.value, pending=pending)
        return packing.pack((config, state, seed)), jnp.concatenate(
            [decision.response, decision.raw, decision.log_prob[None]]
        )

    return fusion.one_kernel(exchange, buffers) if packing.unpack(buffers)[0].fuse else exchange(buffers)
