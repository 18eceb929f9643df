"""The names under which types are saved. A name in a file is looked up here, and is never imported."""

import functools
import sys
from collections import OrderedDict
from typing import Any

import flax.linen as nn

from jaxrl_tree import baselines, tasks  # noqa: F401  (so that their types are known in any process)
from jaxrl_tree.context.learned.basis import Basis
from jaxrl_tree.core.pytree import Struct
from jaxrl_tree.dhp import optimiser

_PACKAGE = "jaxrl_tree"

ARRAY, NUMPY, NUMBER, KEY, NONE = "array", "numpy", "number", "key", "None"
TABLE = "core.Table"
CONTAINERS: dict[str, Any] = {"tuple": tuple, "list": list, "dict": dict, "OrderedDict": OrderedDict}
_FUNCTIONS = {"dhp.adam": optimiser.adam}


class Foreign(ValueError):
    """The file names something that only the user's own code can supply."""


def name(cls: type) -> str:
    """Such as `tree.State`: the class and its subpackage, which survives a move between that one's files."""
    package, *modules = cls.__module__.split(".")
    if package != _PACKAGE:
        return cls.__name__
    return f"{'control' if modules[:2] == ['context', 'control'] else modules[0]}.{cls.__name__}"


def own() -> dict[str, Any]:
    """The package's own records and networks, by name."""
    return _own(tuple(module for module in list(sys.modules) if module.startswith(f"{_PACKAGE}.")))


@functools.cache
def _own(modules: tuple[str, ...]) -> dict[str, Any]:
    found = [
        (module, x) for module in modules for x in vars(sys.modules[module]).values() if isinstance(x, type)
    ]
    classes = {
        x for module, x in found if x.__module__ == module and issubclass(x, Struct | nn.Module | tuple)
    }
    named = {name(cls): cls for cls in classes}
    assert len(named) == len(classes), "two types of one subpackage have the same name"
    return named


def encode(value: Any) -> Any:
    """A static field as JSON."""
    if isinstance(value, bool | int | float | str | None):
        return value
    if isinstance(value, tuple):
        return list(map(encode, value))
    for kind, function in _FUNCTIONS.items():
        if value is function:
            return {"kind": kind}
    if isinstance(value, nn.Module | Basis) and name(type(value)) in own():
        fields = [field for field in value.__dataclass_fields__ if field not in ("parent", "name")]
        return {
            "kind": name(type(value)),
            "fields": {field: encode(getattr(value, field)) for field in fields},
        }
    return {"kind": "foreign"}


def decode(value: Any, where: str) -> Any:
    """The inverse of `encode`."""
    if isinstance(value, list):
        return tuple(decode(item, where) for item in value)
    if not isinstance(value, dict):
        return value
    if value["kind"] in _FUNCTIONS:
        return _FUNCTIONS[value["kind"]]
    if not issubclass(cls := own().get(value["kind"], object), nn.Module | Basis):
        raise Foreign(f"{where} is a function or an object of your own")
    return cls(**{field: decode(item, where) for field, item in value["fields"].items()})
