"""Shorthand for the steps: records as dicts of arrays and parts."""

from typing import Any

from jaxrl_tree.store.document import Part


def record(kind: str, **values: Any) -> Part:
    """A record from parts, arrays and None."""

    def wrap(value: Any) -> Part:
        return (
            value
            if isinstance(value, Part)
            else Part("None")
            if value is None
            else Part("array", array=value)
        )

    return Part(kind, {f".{name}": wrap(value) for name, value in values.items()})


def fields(part: Part) -> dict[str, Any]:
    """The children by name, with arrays for leaves."""
    return {step[1:]: child if child.array is None else child.array for step, child in part.children.items()}


def become(part: Part, kind: str, **values: Any) -> None:
    """Change a part in place. It keeps its static fields."""
    part.kind, part.children = kind, record(kind, **values).children
