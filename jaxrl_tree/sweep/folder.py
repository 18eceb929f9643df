"""A sweep's folder: a manifest of what is being run, and one atomic file for each finished chunk."""

import dataclasses
import hashlib
import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.extend import core

from jaxrl_tree import store
from jaxrl_tree.core.ravel import is_key
from jaxrl_tree.store import pytrees
from jaxrl_tree.store.document import Part
from jaxrl_tree.sweep.grid import Grid

_MANIFEST = "sweep.safetensors"


def describe(grid: Grid, programs: Sequence[core.ClosedJaxpr]) -> dict[str, Any]:
    """All that decides a sweep's results, as JSON."""
    digest = hashlib.sha256()
    for program in programs:
        for part in _parts(program):
            digest.update(part)
    axes = {name: axis if name == "seed" else list(map(_text, axis)) for name, axis in grid.axes.items()}
    manifest = {"axes": axes, "jax": jax.__version__, "program": digest.hexdigest()}
    # This switch changes what a key draws, but not the traced program.
    return manifest if jax.config.jax_threefry_partitionable else manifest | {"partitionable": False}  # type: ignore[attr-defined]


def stamp(manifest: dict[str, Any]) -> str:
    """A short name for what `describe` returns."""
    return hashlib.sha256(json.dumps(manifest).encode()).hexdigest()


def labelled(like: Any, leaves: Sequence[np.ndarray]) -> Any:
    """Plain arrays as the leaves of a pytree. Those that hold the data of random keys become keys again."""

    def wrap(old: Any, new: np.ndarray) -> Any:
        return jax.random.wrap_key_data(jax.numpy.asarray(new), dtype=old.dtype) if is_key(old) else new

    return jax.tree.map(wrap, like, jax.tree.unflatten(jax.tree.structure(like), leaves))


@dataclasses.dataclass(frozen=True)
class Chunk:
    """Some finished runs.

    Attributes:
        path: their file.
        runs: their numbers.
        outputs: with a row for each.
        numbered: the outputs are a bare list of leaves, as format version 1 kept them.
    """

    path: Path
    runs: np.ndarray
    outputs: Part
    numbered: bool

    def restore(self, like: Any, axes: tuple[int, ...]) -> Any:
        """The outputs as NumPy arrays in the structure of one run's, with these axes in front."""
        like = jax.eval_shape(lambda tree: tree, like)
        like = jax.tree.map(lambda x: jax.ShapeDtypeStruct((*axes, *x.shape), x.dtype), like)
        leaves = jax.tree.leaves(
            pytrees.restore(self.path, self.outputs, jax.tree.leaves(like) if self.numbered else like)
        )
        return jax.tree.unflatten(
            jax.tree.structure(like), [x if is_key(x) else np.asarray(x) for x in leaves]
        )


class Folder:
    """Keeps finished chunks. Opening it claims a new folder, or checks that an old one is this sweep's."""

    def __init__(self, path: store.PathLike, manifest: dict[str, Any]) -> None:
        self.path, self.manifest, self.stamp = Path(path).expanduser(), manifest, stamp(manifest)
        if not (self.path / _MANIFEST).exists():
            store.write(self.path / _MANIFEST, {}, manifest)
        if difference := _difference(store.read(self.path / _MANIFEST)[1], manifest):
            raise ValueError(
                f"{path} holds a sweep with other settings: {difference}. Use another folder; sweep.load "
                "still opens this one."
            )

    @classmethod
    def open(cls, path: store.PathLike) -> "Folder":
        """Whatever sweep is there."""
        if not (Path(path).expanduser() / _MANIFEST).is_file():
            raise ValueError(f"{path} is not a sweep's folder: it has no {_MANIFEST}")
        return cls(path, store.read(Path(path) / _MANIFEST)[1])

    def add(self, runs: np.ndarray, outputs: Any) -> None:
        """Keep one chunk."""
        path, about = (
            self.path / f"runs-{runs[0]}-{runs[-1]}.safetensors",
            {"sweep": self.stamp, "opener": "sweep.load"},
        )
        pytrees.write_document(path, {"runs": runs, "outputs": outputs}, about)

    def chunks(self) -> Iterator[Chunk]:
        """Every chunk kept so far."""
        for path in sorted(self.path.glob("runs-*.safetensors")):
            try:
                document, about = pytrees.read_document(path)
            except ValueError as error:
                raise ValueError(f"{error}. Delete that file to have its runs redone.") from None
            if about.get("sweep") != self.stamp:
                raise ValueError(f"{path} belongs to a sweep with other settings. Use another folder.")
            yield Chunk(
                path,
                document.children["['runs']"].array,
                document.children["['outputs']"],
                "numbered" in about,
            )


def _difference(old: dict[str, Any], new: dict[str, Any]) -> str:
    if list(old["axes"]) != list(new["axes"]):
        return f"its axes are {list(old['axes'])}, not {list(new['axes'])}"
    for name, axis in new["axes"].items():
        if old["axes"][name] != axis:
            return f"its {name} is {_brief(old['axes'][name])}, not {_brief(axis)}"
    if old["jax"] != new["jax"]:
        return f"it was run on JAX {old['jax']}, not {new['jax']}"
    if (was := old.get("partitionable", True)) != new.get("partitionable", True):
        return f"it was run with jax_threefry_partitionable={was}, which draws other random numbers"
    if old["program"] != new["program"]:
        return "the function differs, or something that it uses (a step count, a constant, data, the library)"
    return ""


def _brief(axis: list[Any]) -> str:
    shown = axis if len(axis) <= 12 else [*axis[:5], f"... {len(axis) - 10} more ...", *axis[-5:]]
    return f"[{', '.join(map(str, shown))}]"


def _text(value: Any) -> str:
    """`repr` without memory addresses, which change from one process to the next."""
    return re.sub(r" at 0x[0-9a-f]+", "", repr(value))


def _parts(item: Any) -> Iterator[bytes]:
    """A traced program as bytes: its operations, wiring and constants, but not its names or addresses."""
    if isinstance(item, core.ClosedJaxpr | core.Jaxpr):
        jaxpr = getattr(item, "jaxpr", item)
        numbers = {variable: i for i, variable in enumerate([*jaxpr.constvars, *jaxpr.invars])}

        def wires(variables: Sequence[Any]) -> list[Any]:
            return [v.val if isinstance(v, core.Literal) else f"%{numbers[v]}" for v in variables]

        yield from _parts(list(getattr(item, "consts", ())))
        for equation in jaxpr.eqns:
            params = [value for name, value in sorted(equation.params.items()) if name != "name"]
            yield from _parts([equation.primitive.name, params, wires(equation.invars)])
            for variable in equation.outvars:
                numbers[variable] = len(numbers)
                yield str(variable.aval).encode()
        yield from _parts(wires(jaxpr.outvars))
    elif isinstance(item, list | tuple):
        for part in item:
            yield from _parts(part)
        yield b";"
    elif hasattr(item, "__array__") and not isinstance(item, type):
        array = np.asarray(jax.random.key_data(item) if is_key(item) else item)
        yield f"{array.dtype}{array.shape}".encode() + array.tobytes()
    elif not callable(item):
        yield _text(item).encode()
