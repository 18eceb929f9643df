"""Names for the arrays that a model closes over, so that a file never depends on the order of tracing."""

import collections
import functools
import inspect
import types
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

_MOST = 100_000  # objects that are looked at


def name_constants(function: Any, constants: Sequence[Any]) -> list[str]:
    """How `function` reaches each constant of its trace, such as `args[0]['Dense_0/kernel']` or `weights`.

    Those that it computes while it is traced have no name, and are numbered in order: `#0`, `#1`.
    """
    names: list[str | None] = [None] * len(constants)
    for name, value in _reachable(function) if constants else ():
        if isinstance(value, np.ndarray | jax.Array) and name not in names:
            for i, constant in enumerate(constants):
                if names[i] is None and _same(value, constant):
                    names[i] = name
                    break
            if all(names):
                break
    numbers = iter(range(len(constants)))
    return [name or f"#{next(numbers)}" for name in names]


def _same(value: Any, constant: Any) -> bool:
    """JAX keeps its own arrays as they are, but casts NumPy's to the precision in use."""
    if isinstance(value, jax.Array) or isinstance(constant, jax.Array):
        return value is constant
    return value.shape == constant.shape and np.array_equal(value.astype(constant.dtype), constant)


def _reachable(root: Any) -> Iterator[tuple[str, Any]]:
    """Everything that can be reached from an object, nearest first, with the path that leads there."""
    queue = collections.deque([("", root)])
    seen: dict[int, Any] = {}
    while queue and len(seen) < _MOST:
        path, item = queue.popleft()
        if id(item) not in seen:
            seen[id(item)] = item  # which keeps it alive, so that its id is not given out again
            yield path.lstrip("."), item
            queue.extend((path + step, part) for step, part in _parts(item))


def _parts(item: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(item, functools.partial):
        yield from (("", item.func), (".args", item.args), (".keywords", item.keywords))
    elif isinstance(item, types.MethodType):
        yield from (("", item.__func__), (".self", item.__self__))
    elif isinstance(item, types.FunctionType):
        variables = dict(zip(item.__code__.co_freevars, item.__closure__ or (), strict=True))
        variables = {name: cell.cell_contents for name, cell in variables.items() if _filled(cell)}
        variables |= {
            name: item.__globals__[name] for name in _names(item.__code__) if name in item.__globals__
        }
        variables |= {
            name: p.default for name, p in inspect.signature(item, follow_wrapped=False).parameters.items()
        }
        yield from ((f".{name}", variables[name]) for name in sorted(variables))
    elif isinstance(item, dict):
        yield from ((f"[{key!r}]", value) for key, value in item.items())
    elif isinstance(item, list | tuple):
        yield from ((f"[{i}]", value) for i, value in enumerate(item))
    elif not isinstance(item, types.ModuleType | type | jax.Array):
        yield from ((f".{name}", value) for name, value in getattr(item, "__dict__", {}).items())


def _names(code: types.CodeType) -> set[str]:
    """The global names that a function uses, also in the lambdas and comprehensions inside it."""
    inner = (_names(constant) for constant in code.co_consts if isinstance(constant, types.CodeType))
    return set(code.co_names).union(*inner)


def _filled(cell: types.CellType) -> bool:
    """Whether a closure's variable has been assigned yet. Only an empty cell equals an empty one."""
    return bool(cell != types.CellType())
