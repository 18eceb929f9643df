"""A tree for a real rig: ask and tell with NumPy, outside `jit`."""

import functools
import numbers
import threading
from collections import OrderedDict, deque
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array
from numpy.typing import ArrayLike

from jaxrl_tree import store, tree
from jaxrl_tree.core import checks, loop
from jaxrl_tree.core.xla import fusion
from jaxrl_tree.core.xla.masked import once
from jaxrl_tree.core.xla.packing import Packing
from jaxrl_tree.store import pytrees

_ASK, _TELL = range(2)  # the random streams
_EXACT = 2**24  # float32 holds every integer below this
_OPENER = "Agent.load"


class Agent:
    """Responds to stimuli, and learns from rewards that may come late, out of order or never.

    Args:
        config: from `tree.Config.create` or `.paper`.
        seed: with the same seed and the same calls, an agent gives the same responses.
        state: a tree to start from, such as one from `tree.fit`.
        max_pending: how many tickets may wait for a reward. Past that, the oldest expires.
        log: whether to keep every rewarded decision for `Agent.log`.

    Attributes:
        expired: how many tickets have expired.
    """

    def __init__(
        self,
        config: tree.Config,
        seed: int = 0,
        *,
        state: tree.State | None = None,
        max_pending: int = 10_000,
        log: bool = False,
    ) -> None:
        state = tree.init(config) if state is None else state
        tree.learner.check_state(config, state)
        self.config, self.expired = config, 0
        self._seed = checks.integer("seed", seed, 0, 2**31 - 1)
        self._max_pending = checks.integer("max_pending", max_pending)
        contents = jax.tree.map(jnp.asarray, (config, state, np.int32(self._seed)))
        self._packing = Packing(contents)
        self._latest = deque(
            [(jax.tree.map(jnp.copy, _pack(self._packing, contents)), jnp.zeros(()))], maxlen=1
        )
        self._low, self._high = np.asarray(config.low), np.asarray(config.high)
        self._largest = float(np.finfo(self._low.dtype).max)
        self._tickets, self._steps = 0, int(state.step)
        # A call costs far more than a step, so the latest reward rides along with the next call.
        self._told = [-1.0] + [0.0] * (config.stimulus_dim + config.response_dim + 2)
        self._pending: OrderedDict[int, list[float]] = OrderedDict()  # rows of stimulus, raw, log density
        self._log: list[list[float]] | None = [] if log else None  # those rows, with the reward
        self._waiting = False
        self._lock = threading.RLock()  # rewards often come from another thread

    @property
    def state(self) -> tree.State:
        """A snapshot of the tree, for any function in `tree`."""
        with self._lock:
            self._catch_up()
            return jax.tree.map(jnp.copy, _unpack(self._packing, self._latest[0][0])[1])

    @property
    def pending(self) -> list[int]:
        """The tickets that wait for a reward, oldest first."""
        with self._lock:
            return list(self._pending)

    @property
    def log(self) -> tree.Log:
        """The rewarded decisions with their densities, for `tree.fit` and `stats.off_policy_value`."""
        if self._log is None:
            raise ValueError("this agent keeps no log: make it with log=True")
        with self._lock:
            rows, dx = self._table(self._log, 2), self.config.stimulus_dim
        return tree.Log.create(rows[:, :dx], rows[:, dx:-2], rows[:, -1], log_prob=rows[:, -2])

    def ask(self, stimulus: ArrayLike) -> tuple[int, np.ndarray]:
        """A ticket for `tell`, and a response within the bounds."""
        values = self._finite("stimulus", stimulus, (self.config.stimulus_dim,)).tolist()
        with self._lock:
            ticket = self._tickets
            drawn = self._exchange(ticket, values)
            self._tickets, self._pending[ticket] = ticket + 1, values + drawn.tolist()
            if len(self._pending) > self._max_pending:
                self._pending.popitem(last=False)
                self.expired += 1
        return ticket, np.minimum(np.maximum(drawn[:-1], self._low), self._high)

    def tell(self, ticket: int, reward: float) -> None:
        """Learn from a ticket's reward. On any error nothing changes, and the ticket can be told again."""
        value = float(self._finite("reward", reward, ()))
        with self._lock:
            if (
                isinstance(ticket, bool)
                or not isinstance(ticket, numbers.Integral)
                or not 0 <= ticket < self._tickets
            ):
                raise ValueError(f"ticket {ticket!r} is unknown: this agent never gave it out")
            if ticket not in self._pending:
                cause = f", or expired as more than {self._max_pending} were pending" if self.expired else ""
                raise ValueError(f"ticket {ticket} was already told{cause}")
            self._catch_up()
            row = [*self._pending.pop(ticket), value]
            self._told, self._steps, self._waiting = [self._steps % _EXACT, *row], self._steps + 1, True
            if self._log is not None:
                self._log.append(row)

    def save(self, path: store.PathLike) -> None:
        """Write the config, the tree, the pending tickets and the log to one file, atomically."""
        with self._lock:
            contents = {
                "config": self.config,
                "state": self.state,
                "tickets": np.array(self.pending, np.int64),
                "pending": self._table(list(self._pending.values()), 1),
                "log": None if self._log is None else self._table(self._log, 2),
            }
            about = {
                "seed": self._seed,
                "max_pending": self._max_pending,
                "tickets": self._tickets,
                "expired": self.expired,
            }
        pytrees.write_document(path, contents, about | {"opener": _OPENER})

    @classmethod
    def load(cls, path: store.PathLike, like: tree.Config | None = None) -> Self:
        """The agent that `save` wrote. It goes on exactly as that one would have.

        `like` is a config of the same sizes, and is needed only with a rule of your own.
        """
        document, about = pytrees.read_document(path)
        if about.get("opener") != _OPENER:
            opener = about.get("opener", "jaxrl_tree.load")
            raise ValueError(f"{path} holds a {document.kind}, not an Agent: open it with {opener}")
        config = pytrees.restore(path, document.children["['config']"], like)
        state = pytrees.restore(path, document.children["['state']"], jax.eval_shape(tree.init, config))
        arrays = {
            step[2:-2]: part.array for step, part in document.children.items() if part.array is not None
        }
        agent = cls(config, about["seed"], state=state, max_pending=about["max_pending"])
        agent._tickets, agent.expired = about["tickets"], about["expired"]
        agent._pending.update(zip(arrays["tickets"].tolist(), arrays["pending"].tolist(), strict=True))
        agent._log = arrays["log"].tolist() if "log" in arrays else None
        return agent

    def _exchange(self, ticket: int, stimulus: list[float]) -> np.ndarray:
        message = np.array([*divmod(ticket, _EXACT), *stimulus, *self._told], self._low.dtype)
        # The call consumes the old buffers. `extend` keeps the new ones before Python can raise Ctrl-C.
        self._latest.extend(map(_learn_and_act, [self._packing], [self._latest[0][0]], [message]))
        self._waiting = False
        return np.asarray(self._latest[0][1])

    def _catch_up(self) -> None:
        if self._waiting:
            self._exchange(0, [0.0] * self.config.stimulus_dim)

    def _finite(self, name: str, value: ArrayLike, shape: tuple[int, ...]) -> np.ndarray:
        array = np.asarray(value)
        if array.dtype.kind not in "biuf":
            raise ValueError(f"{name} must be numbers, got {value!r}")
        if array.shape != shape:
            raise ValueError(f"{name} has shape {array.shape}, expected {shape}")
        if not all(abs(number) <= self._largest for number in array.ravel().tolist()):
            raise ValueError(f"{name} must be finite in {self._low.dtype}, got {array}")
        return array

    def _table(self, rows: list[list[float]], extra: int) -> np.ndarray:
        width = self.config.stimulus_dim + self.config.response_dim + extra
        return np.array(rows, self._low.dtype).reshape(-1, width)


_pack = jax.jit(Packing.pack, static_argnums=0)
_unpack = jax.jit(Packing.unpack, static_argnums=0)


@functools.partial(jax.jit, static_argnums=0, donate_argnums=1)
def _learn_and_act(packing: Packing, buffers: list[Array], message: Array) -> tuple[list[Array], Array]:
    """The message is a ticket in two digits, its stimulus, a step, and the row to learn at that step.

    Sending a row again does nothing, as its step has passed. Returns the raw draw and its log density too.
    """

    def exchange(buffers: list[Array]) -> tuple[list[Array], Array]:
        config, state, seed = packing.unpack(buffers)
        dx, key = config.stimulus_dim, jax.random.key(seed)
        (high, low), stimulus, (step,), seen, raw, (log_prob, reward) = jnp.split(
            message, [2, 2 + dx, 3 + dx, 3 + 2 * dx, len(message) - 2]
        )

        def learn(state: tree.State) -> tree.State:
            told = tree.Decision(seen, raw, raw, log_prob)
            return tree.update(config, state, loop.stream(key, _TELL, state.step), told, reward)[0]

        state = once(state.step % _EXACT == step, learn, state)
        ask_key = jax.random.fold_in(loop.stream(key, _ASK, high.astype(jnp.uint32)), low.astype(jnp.uint32))
        decision = tree.act(config, state, ask_key, stimulus)
        return packing.pack((config, state, seed)), jnp.append(decision.raw, decision.log_prob)

    return fusion.one_kernel(exchange, buffers) if packing.unpack(buffers)[0].fuse else exchange(buffers)
