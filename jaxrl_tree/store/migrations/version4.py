"""From version 4, in which a discerner learned neither wear nor the width of its forecasts."""

from typing import Any

import numpy as np

from jaxrl_tree.store.document import Part
from jaxrl_tree.store.migrations.editing import become, fields, record

_CLASSES = 5  # of a forecast's width


def upgrade(document: Part, about: dict[str, Any], like: Part | None) -> None:
    """Nothing has been learned of either yet. A belief's covariance follows from its state."""
    for _, part in list(document.walk()):
        if part.kind in _ADDED:
            become(part, part.kind, **(old := fields(part)), **_ADDED[part.kind](old))


def _wear(hypothesis: dict[str, Any]) -> dict[str, Any]:
    zeros = {
        name: np.zeros_like(hypothesis["trend"])
        for name in ("process_noise", "movement", "variance", "count")
    }
    return {"wear": record("filtering.Wear", **zeros)}


def _stretch(sensor: dict[str, Any]) -> dict[str, Any]:
    noise = sensor["noise"]
    return {"stretch": np.zeros((*noise.shape[:-1], _CLASSES, noise.shape[-1]), noise.dtype)}


def _initial(state: dict[str, Any]) -> dict[str, Any]:
    """The first weights were not kept, so further training must beat the present ones."""
    return {
        "initial": fields(state["actor"])["weights"].copy(),
        "reverted": np.zeros_like(state["error"], bool),
    }


def _covariance(belief: dict[str, Any]) -> dict[str, Any]:
    """The correlations are in the state, and the scales in `std`."""
    state, std, batch = belief["state"], belief["std"], belief["skipped"].shape
    parts = list(std.arrays().values()) if isinstance(std, Part) else [std]
    kind = state.kind if isinstance(state, Part) and parts else None
    if kind == "context.Tracking":
        slots = fields(fields(fields(state)["bank"])["slots"])
        hypothesis, weights = fields(slots["hypothesis"]), np.exp(slots["log_weight"])[..., None]
        posterior = fields(hypothesis["posterior"])
        offsets = posterior["mean"] - (weights * posterior["mean"]).sum(-2, keepdims=True)
        each = posterior["covariance"] + offsets[..., None] * offsets[..., None, :]
        each = each + hypothesis["process_noise"][..., None, None] * np.eye(offsets.shape[-1])
        scaled = (weights[..., None] * each).sum(-3)
    elif (
        kind == "tuple"
        and len(arrays := list(state.arrays().values())) == 3
        and arrays[1].ndim == len(batch) + 2
    ):
        scaled = arrays[1]  # the extended Kalman filter's
    else:
        return {"covariance": None}
    flat = np.concatenate([x.reshape(*batch, -1) for x in parts], -1)
    scale = flat / np.sqrt(np.maximum(np.diagonal(scaled, 0, -2, -1), 1e-36))
    return {"covariance": (scaled * scale[..., None] * scale[..., None, :]).astype(flat.dtype)}


_ADDED = {
    "context.Hypothesis": _wear,
    "context.Sensor": _stretch,
    "context.State": _initial,
    "context.Belief": _covariance,
}
