"""Save and load any pytree of arrays: one safetensors file, written atomically. Loading never runs code.

`save` and `load` are for pytrees. `write` and `read` are the layer below, for arrays by name and JSON.
"""

from jaxrl_tree.store.file import VERSION, PathLike, read, write
from jaxrl_tree.store.pytrees import flatten, load, save

__all__ = ["VERSION", "PathLike", "flatten", "load", "read", "save", "write"]
