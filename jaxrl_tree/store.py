"""Save and load any pytree of arrays: one safetensors file, written atomically. Loading never runs code.

`save` and `load` are for states. `write` and `read` are the layer below, for arrays by name and JSON.
"""

import dataclasses
import hashlib
import json
import os
import secrets
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import safetensors.numpy

T = TypeVar("T")
PathLike = str | os.PathLike[str]

FORMAT = "jaxrl_tree"
VERSION = 1


def save(path: PathLike, state: Any) -> None:
    """Write a state, discerner, belief or any other pytree of arrays. A failure leaves the old file whole."""
    write(path, flatten(state), {"kind": _kind(state), "static": dict(_static(state))})


def load(path: PathLike, like: T) -> T:
    """Read what `save` wrote, bit for bit.

    Args:
        path: the file.
        like: a pytree of the same structure, shapes and dtypes, such as a fresh state. It supplies what is
            not an array (functions, sizes); its arrays are not used.

    Raises:
        ValueError: if the file is truncated, damaged, foreign or newer, or does not match `like`.
    """
    arrays, about = read(path)
    try:
        if about.get("kind") != _kind(like):
            raise ValueError(f"it holds a {about.get('kind')}, but like is a {_kind(like)}")
        for name, expected in _static(like):
            if (saved := about["static"].get(name, expected)) != expected:
                raise ValueError(f"{name} is {saved!r} in the file, but {expected!r} in like")
        return restore(arrays, like)
    except ValueError as error:
        raise ValueError(f"{path} does not match: {error}") from None


def flatten(tree: Any, prefix: str = "state") -> dict[str, np.ndarray]:
    """The leaves as NumPy arrays, named by their paths. Random keys become their integer data."""
    arrays = {}
    for path, leaf in jax.tree.leaves_with_path(tree):
        name = prefix + jax.tree_util.keystr(path)
        if isinstance(leaf, jax.core.Tracer):
            raise ValueError(f"{name} is traced: save the result of jit or vmap, outside it")
        arrays[name] = np.asarray(jax.random.key_data(leaf) if is_key(leaf) else leaf)
        if arrays[name].dtype.kind in "OSU":
            raise ValueError(f"{name} is a {type(leaf).__name__}, but only arrays and numbers can be saved")
    return arrays


def restore(arrays: Mapping[str, np.ndarray], like: T, prefix: str = "state") -> T:
    """The inverse of `flatten`. Arrays under other prefixes are ignored; any other difference is an error."""
    leaves = {prefix + jax.tree_util.keystr(path): leaf for path, leaf in jax.tree.leaves_with_path(like)}
    saved = {name for name in arrays if name == prefix or name.startswith((f"{prefix}.", f"{prefix}["))}
    if saved != leaves.keys():
        missing, extra = sorted(leaves.keys() - saved), sorted(saved - leaves.keys())
        raise ValueError(f"only like has {missing[:5]}, and only the file has {extra[:5]}")

    def revive(name: str, leaf: Any) -> Any:
        array = arrays[name]
        if isinstance(leaf, bool | int | float) and not isinstance(leaf, np.generic):
            leaf = np.asarray(leaf)
            if array.shape == () and array.dtype.kind == leaf.dtype.kind:  # its precision was never fixed
                return array.item() if array.dtype == leaf.dtype else jnp.asarray(array)
        expected = jax.eval_shape(jax.random.key_data, leaf) if is_key(leaf) else leaf
        if (array.shape, array.dtype) != (expected.shape, expected.dtype):
            raise ValueError(
                f"{name} is {array.dtype} of shape {array.shape} in the file, "
                f"but {expected.dtype} of shape {expected.shape} in like"
            )
        if is_key(leaf):
            return jax.random.wrap_key_data(jnp.asarray(array), dtype=leaf.dtype)
        return array if isinstance(leaf, np.ndarray | np.generic) else jnp.asarray(array)

    return jax.tree.unflatten(jax.tree.structure(like), [revive(*item) for item in leaves.items()])


def write(path: PathLike, arrays: Mapping[str, Any], metadata: Mapping[str, Any]) -> None:
    """Write named arrays and JSON metadata. The file appears whole or not at all."""
    arrays = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    about = json.dumps(metadata)
    header = {"format": FORMAT, "version": str(VERSION), "about": about, "sha256": _digest(arrays, about)}
    data = safetensors.numpy.save(arrays, header)
    target = Path(path).resolve()  # through a link, not over it
    if target.exists() and not target.is_file():
        raise ValueError(f"path must name a file, but {path} is a folder or a device")
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_name(f".{secrets.token_hex(8)}.tmp")
    try:
        with draft.open("xb") as file:
            if target.exists():
                shutil.copymode(target, draft)
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, target)
    finally:
        draft.unlink(missing_ok=True)


def read(path: PathLike) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    """The arrays and the metadata that `write` was given."""
    with open(path, "rb") as file:
        start = file.read(9)  # safetensors opens with the length of its header, and then the header's JSON
    try:
        with safetensors.safe_open(path, "numpy") as content:
            header = content.metadata() or {}
            if header.get("format") != FORMAT:
                raise ValueError(f"{path} is a safetensors file, but not a {FORMAT} file")
            if (version := header.get("version")) != str(VERSION):
                raise ValueError(
                    f"{path} has format version {version}, newer than the version {VERSION} that this "
                    f"{FORMAT} reads: upgrade {FORMAT}"
                )
            arrays = {name: content.get_tensor(name) for name in content.keys()}  # noqa: SIM118
    except safetensors.SafetensorError as error:
        cause = "truncated or damaged" if start[8:] in (b"", b"{") else f"not a {FORMAT} file"
        raise ValueError(f"{path} is {cause} ({error})") from None
    if header.get("sha256") != _digest(arrays, header.get("about", "")):
        raise ValueError(f"{path} is damaged: its checksum does not match its contents")
    return arrays, json.loads(header["about"])


def _digest(arrays: Mapping[str, np.ndarray], about: str) -> str:
    digest = hashlib.sha256(about.encode())
    for name in sorted(arrays):
        digest.update(arrays[name].tobytes())
    return digest.hexdigest()


def is_key(leaf: Any) -> bool:
    """Whether a leaf is a typed random key."""
    return hasattr(leaf, "dtype") and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _kind(tree: Any) -> str:
    """What the pytree is, in words that survive a move between modules: `tree.State`, `dict`, `array`."""
    if jax.tree_util.all_leaves([tree]):
        return "array"
    package, _, module = type(tree).__module__.partition(".")
    return f"{module.partition('.')[0]}.{type(tree).__name__}" if package == FORMAT else type(tree).__name__


def _static(tree: Any, prefix: str = "state") -> Iterator[tuple[str, Any]]:
    """The sizes and names among the static fields of every dataclass in the pytree."""
    for path, node in jax.tree.leaves_with_path(tree, is_leaf=dataclasses.is_dataclass):
        for field in dataclasses.fields(node) if dataclasses.is_dataclass(node) else ():
            name, value = f"{prefix}{jax.tree_util.keystr(path)}.{field.name}", getattr(node, field.name)
            if field.metadata.get("pytree_node", True):
                yield from _static(value, name)
            elif isinstance(value, int | str):
                yield name, value
