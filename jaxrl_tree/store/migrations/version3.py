"""From version 3, in which a state did not record its terms, and a value could not have an origin."""

from collections.abc import Callable
from typing import Any

import numpy as np

from jaxrl_tree.store.document import Part
from jaxrl_tree.store.migrations.editing import become, fields, record


def upgrade(document: Part, about: dict[str, Any], like: Part | None) -> None:
    """Give the new fields the values that change nothing. Terms that were not recorded stay unknown."""
    expected = dict(like.walk()) if like else {}
    if about.get("opener") == "Agent.load":
        about["columns"] = None
    configs = [fields(part) for _, part in document.walk() if part.kind == "tree.Config"]
    for name, part in list(document.walk()):
        if part.kind == "tree.State":
            _responses(part, configs, expected.get(f"{name}.responses.centre"))
        elif part.kind in _ADDED:
            become(part, part.kind, **(old := fields(part)), **_ADDED[part.kind](old))


def _responses(part: Part, configs: list[dict[str, Any]], like: Part | None) -> None:
    """A spread of 0 stands for units that are unknown. Their number shows in the nodes of our own rules."""
    state = fields(part)
    centre = fields(state["stimuli"])["centre"]
    sizes = {name.rpartition(".node")[2]: x.shape[-1:] for name, x in state["nodes"].arrays().items()}
    if ".experts.mean" in sizes:
        (dy,) = sizes[".experts.mean"]
    elif ".joint.mean" in sizes and ".performance.count" in sizes:
        dy = sizes[".joint.mean"][0] - centre.shape[-1]
    else:
        dy = like.array.shape[-1] if like else configs[0]["low"].shape[-1] if configs else 1
    unknown = np.zeros((*centre.shape[:-1], dy), centre.dtype)
    become(part, part.kind, **state, responses=record("core.Calibration", centre=unknown, spread=unknown))


def _flags(estimate: dict[str, Any]) -> dict[str, Any]:
    none = np.zeros_like(fields(estimate["belief"])["skipped"])
    return {
        "info": record("context.Info", skipped=none.astype(bool), missing=none, outlier=none.astype(bool))
    }


_ADDED: dict[str, Callable[[dict[str, Any]], dict[str, Any]]] = {
    "core.Calibrator": lambda old: {"origin": np.zeros_like(old["centre"])},
    "tree.Decision": lambda old: {"remainder": np.zeros_like(old["stimulus"])},
    "tree.Experts": lambda old: {"staleness": np.zeros_like(old["value"])},
    "dhp.State": lambda old: {"idle": np.zeros_like(old["diverged"])},
    "context.Belief": lambda old: {"terms": np.zeros(old["skipped"].shape, np.uint32)},
    "control.Estimate": _flags,
}
