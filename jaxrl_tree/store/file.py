"""The file: named arrays and JSON in safetensors, with a version and a checksum, written atomically."""

import contextlib
import hashlib
import json
import os
import secrets
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from jaxrl_tree.core import values

PathLike = str | os.PathLike[str]

FORMAT = "jaxrl_tree"
VERSION = 5

_DTYPES = (
    "bool",
    *(f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)),
    *(f"float{bits}" for bits in (16, 32, 64)),
    "bfloat16",
    "complex64",
)


def write(path: PathLike, arrays: Mapping[str, Any], metadata: Mapping[str, Any]) -> None:
    """Write named arrays and JSON metadata. The file appears whole or not at all."""
    arrays = {name: plain(name, array) for name, array in arrays.items()}
    about = json.dumps(metadata)
    header = {"format": FORMAT, "version": str(VERSION), "about": about, "sha256": _digest(arrays, about)}
    data = safetensors.numpy.save(arrays, header)
    target = Path(path).expanduser().resolve()  # through a link, not over it
    if target.exists() and not target.is_file():
        raise ValueError(f"path must name a file, but {path} is a folder or a device")
    target.parent.mkdir(parents=True, exist_ok=True)
    drafts = f".{hashlib.sha256(os.fsencode(target.name)).hexdigest()[:16]}.*.tmp"
    while not _replace(target, target.with_name(drafts.replace("*", secrets.token_hex(8))), data):
        pass
    for left in target.parent.glob(drafts):  # by saves that were killed
        with contextlib.suppress(OSError):
            left.unlink()
    if os.name == "posix":  # the rename lasts only once its folder is on the disk
        folder = os.open(target.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def plain(name: str, value: Any) -> np.ndarray:
    """An array as a file holds it. One that would not come back as it is, is refused."""
    if values.is_pandas(value) or np.ma.is_masked(value):
        raise ValueError(f"{name} has labels or a mask, which a file would lose: save those as arrays too")
    array = np.asarray(value, order="C")
    if not array.dtype.isnative:
        array = array.astype(array.dtype.newbyteorder("="))
    if array.dtype.name not in _DTYPES:
        what = type(value).__name__ if array.dtype.kind in "OSU" else f"array of {array.dtype}"
        raise ValueError(
            f"{name} is a {what}, but only arrays and numbers of {', '.join(_DTYPES)} can be saved"
        )
    return array


def _replace(target: Path, draft: Path, data: bytes) -> bool:
    """Write the draft and rename it. False means that another save of this file cleared it away first."""
    file = draft.open("xb")
    try:
        with file:
            if target.exists():
                shutil.copymode(target, draft)
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, target)
    except FileNotFoundError:
        return False
    finally:
        draft.unlink(missing_ok=True)
    return True


def read(path: PathLike) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    """The arrays and the metadata that `write` was given."""
    return read_versioned(path)[:2]


def read_versioned(path: PathLike) -> tuple[dict[str, np.ndarray], dict[str, Any], int]:
    """`read`, and the format version in which the file was written."""
    path = os.path.expanduser(path)
    with open(path, "rb") as file:
        start = file.read(9)  # safetensors opens with the length of its header, and then the header's JSON
    try:
        with safetensors.safe_open(path, "numpy") as content:
            header = content.metadata() or {}
            if header.get("format") != FORMAT:
                raise ValueError(f"{path} is a safetensors file, but not a {FORMAT} file")
            if (version := header.get("version")) not in [str(n + 1) for n in range(VERSION)]:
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
    return arrays, json.loads(header["about"]), int(header["version"])


def _digest(arrays: Mapping[str, np.ndarray], about: str) -> str:
    digest = hashlib.sha256(about.encode())
    for name in sorted(arrays):
        digest.update(arrays[name].tobytes())
    return digest.hexdigest()
