"""A pytree as plain data, apart from the classes of any one release. Migrations work on this."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

ROOT = "state"  # every array's name begins with this


@dataclasses.dataclass
class Part:
    """One node of a pytree.

    Attributes:
        kind: what it is: see `kinds`.
        children: by the step that leads to each, such as `.mean`, `['a']` or `[0]`.
        static: its fields that are not arrays, as JSON.
        array: at a leaf.
    """

    kind: str
    children: dict[str, "Part"] = dataclasses.field(default_factory=dict)
    static: dict[str, Any] = dataclasses.field(default_factory=dict)
    array: Any = None

    def walk(self, name: str = ROOT) -> Iterator[tuple[str, "Part"]]:
        """This part and all below it, with their names, in the order of the pytree's leaves."""
        yield name, self
        for step, child in self.children.items():
            yield from child.walk(name + step)

    def leaves(self) -> dict[str, "Part"]:
        """The parts that hold an array, by name."""
        return {name: part for name, part in self.walk() if part.array is not None}

    def arrays(self) -> dict[str, Any]:
        """Those arrays."""
        return {name: part.array for name, part in self.leaves().items()}

    def outline(self) -> dict[str, Any]:
        """All but the arrays, as JSON."""
        children = {step: child.outline() for step, child in self.children.items()}
        return {
            name: value
            for name, value in {"kind": self.kind, "children": children, "static": self.static}.items()
            if value
        }

    @classmethod
    def of(cls, outline: Mapping[str, Any], arrays: Mapping[str, np.ndarray], name: str = ROOT) -> "Part":
        """The inverse of `outline` and `arrays`."""
        children = {
            step: cls.of(child, arrays, name + step) for step, child in outline.get("children", {}).items()
        }
        return cls(outline["kind"], children, outline.get("static", {}), arrays.get(name))
