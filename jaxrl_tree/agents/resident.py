"""The call path of an object that changes: one message in, one compiled step, and one answer out."""

import functools
import math
import threading
from collections import deque
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from jaxrl_tree import store
from jaxrl_tree.core import values
from jaxrl_tree.core.ravel import is_continuous
from jaxrl_tree.core.xla import fusion
from jaxrl_tree.core.xla.packing import Packing
from jaxrl_tree.store import pytrees

pack = jax.jit(Packing.pack, static_argnums=0)
unpack = jax.jit(Packing.unpack, static_argnums=0)


class Resident:
    """A pytree on the device, and `step(pytree, message) -> (pytree, answer)`, compiled at once."""

    def __init__(self, step: Callable[[Any, Array], tuple[Any, Array]], first: PyTree, length: int) -> None:
        packing = Packing(first := jax.tree.map(jnp.asarray, first))
        self._dtype, self._lock = values.precision(), threading.Lock()
        self._pack, self._unpack = functools.partial(pack, packing), functools.partial(unpack, packing)

        def exchange(buffers: list[Array], message: Array) -> tuple[list[Array], Array]:
            held, answer = step(packing.unpack(buffers), message)
            return packing.pack(held), answer

        self._exchange = jax.jit(lambda *both: fusion.one_kernel(exchange, *both), donate_argnums=0)
        for _ in range(2):  # the second call is the first to take JAX's fast path
            self.hold(first)
            self.call(np.zeros(length))
        self.hold(first)
        self._unpack(self._latest[0][0])

    @property
    def held(self) -> Any:
        """A snapshot of the pytree, in NumPy."""
        with self._lock:
            return jax.tree.map(np.array, self._unpack(self._latest[0][0]))

    def hold(self, pytree: PyTree) -> None:
        """Replace the pytree."""
        with self._lock:
            self._latest = deque([(jax.tree.map(jnp.copy, self._pack(pytree)), jnp.zeros(()))], 1)

    def call(self, message: np.ndarray) -> np.ndarray:
        """Take one step."""
        with self._lock:
            # The call consumes the old buffers. `extend` keeps the new ones before Python can raise Ctrl-C.
            self._latest.extend(map(self._exchange, [self._latest[0][0]], [message.astype(self._dtype)]))
            return np.array(self._latest[0][1])


class Layout:
    """How a user's pytree lies in a message. An integer takes two places, so that it keeps every digit."""

    def __init__(self, name: str, like: PyTree) -> None:
        self._name = name
        self._structure: Any
        named, self._structure = jax.tree.flatten_with_path(like)
        self._leaves = [
            (name + jax.tree_util.keystr(path), x.shape, x.dtype, is_continuous(x)) for path, x in named
        ]
        self._sizes = [math.prod(shape) * (1 if real else 2) for _, shape, _, real in self._leaves]
        self.size = sum(self._sizes)

    def flat(self, value: PyTree) -> list[np.ndarray]:
        """The parts of a message, checked."""
        if (value is None) != (not self._leaves):
            raise ValueError(
                f"{self._name} has structure {jax.tree.structure(value)}, expected {self._structure}"
            )
        parts: list[np.ndarray] = []
        for (name, shape, dtype, real), given in zip(
            self._leaves, values.parts(self._name, value, self._structure), strict=True
        ):
            values.refuse_labelled(name, given, len(shape))
            array = (
                values.exact(name, given) if real else np.asarray(values.whole(name, given, dtype), np.int64)
            )
            if array.shape != shape and not array.size == math.prod(shape) == 1:
                raise ValueError(f"{name} has shape {array.shape}, expected {shape}")
            parts += [array.ravel()] if real else np.divmod(array.ravel(), 2**16)
        return parts

    def nested(self, flat: Array) -> PyTree:
        """The pytree again, on the device."""

        def leaf(part: Array, shape: tuple[int, ...], dtype: Any, real: bool) -> Array:
            if not real:
                high, low = jnp.split(part.astype(int), 2)
                part = high * 2**16 + low
            return part.astype(dtype).reshape(shape)

        parts = jnp.split(flat, np.cumsum(self._sizes[:-1], dtype=int)) if self._sizes else []
        return self._structure.unflatten(
            leaf(x, *each[1:]) for x, each in zip(parts, self._leaves, strict=True)
        )


def write(path: store.PathLike, owner: object, contents: dict[str, Any], **about: Any) -> None:
    """Save what an object holds, atomically."""
    pytrees.write_document(path, contents, about | {"opener": _opener(type(owner))})


def read(path: store.PathLike, kind: type) -> tuple[dict[str, Any], dict[str, Any]]:
    """The parts of the document that `write` made, by name, and the rest of its header."""
    document, about = pytrees.read_document(path)
    if about.get("opener") != _opener(kind):
        opener = about.get("opener", "jaxrl_tree.load")
        raise ValueError(
            f"{path} holds a {document.kind}, and is not from {kind.__name__}.save: open it with {opener}"
        )
    return {step[2:-2]: part for step, part in document.children.items()}, about


def _opener(kind: type) -> str:
    """A user's subclass saves as ours does."""
    return next(f"{x.__name__}.load" for x in kind.__mro__ if x.__module__.startswith("jaxrl_tree."))
