"""Bring a file of any earlier format to the present one, a version at a time.

`versionN.py` has the step from version N to N + 1. A step sees plain data, never the package's classes, so
it stays right however those change. Once released, it is not edited.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from jaxrl_tree.store.document import Part
from jaxrl_tree.store.file import VERSION
from jaxrl_tree.store.migrations import version1, version2, version3, version4

# Each changes a document and its header in place. It may look at the outline of the user's `like`, if any.
STEPS: dict[int, Callable[[Part, dict[str, Any], Part | None], None]] = {
    1: version1.upgrade,
    2: version2.upgrade,
    3: version3.upgrade,
    4: version4.upgrade,
}


def migrate(
    arrays: dict[str, np.ndarray], about: dict[str, Any], version: int, like: Part | None
) -> tuple[Part, dict[str, Any]]:
    """The document in a file, and the rest of its header."""
    document = version1.parse(arrays, about) if version == 1 else Part.of(about.pop("outline"), arrays)
    for step in range(version, VERSION):
        STEPS[step](document, about, like)
    return document, about
