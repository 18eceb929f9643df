"""From version 2, whose default rule followed something like the median reward.

A tree keeps its shape, its experts and their values, and so its greedy responses. The statistics that only
the new rule has start as they would for a tree that has just settled.
"""

from typing import Any

import numpy as np

from jaxrl_tree.store.document import Part
from jaxrl_tree.store.migrations.editing import become, fields, record

# What version 3 was released with.
_CAUTION, _WINDOW, _WATCH, _BINS, _MARGIN = 2.8, 16, 64, 8, 8
_LEVELS = 4.0 ** np.arange(-16, 16)
_DEFAULTS = {
    "learning_rate": (0.105, 0.21),
    "tolerance": (0.13, 0.04),
    "probation": (16, 5),
    "period": (40, 15),
}
_PROBATION = 16.0  # version 2's default, for a tree that was saved without its config


def upgrade(document: Part, about: dict[str, Any], like: Part | None) -> None:
    """Reshape the default rule's settings and trees, and make all calibrations final."""
    parts = [part for _, part in document.walk()]
    rules = [fields(part) for part in parts if part.kind == "tree.DefaultRule"]
    probation = rules[0]["probation"] if len(rules) == 1 and not rules[0]["probation"].ndim else _PROBATION
    for part in parts:
        if part.kind == "core.Calibrator":
            old = fields(part)
            become(part, part.kind, **old, support=np.where(old["spread"] > 0, _WATCH, 0).astype(np.int32))
        elif part.kind == "tree.DefaultRule":
            _settings(part)
        elif part.kind == "tree.Nodes" and part.children[".shared"].kind == "tree.Overview":
            _tree(part, float(probation))


def _settings(part: Part) -> None:
    """A setting whose scale has changed keeps its ratio to the default."""
    old = fields(part)
    old["tolerance"] = old.pop("temperature")
    del old["entropy"], old["outlier"]
    scaled = {
        name: np.asarray(old[name] / was * now, old[name].dtype) for name, (was, now) in _DEFAULTS.items()
    }
    become(part, part.kind, **old | scaled)


def _tree(nodes: Part, probation: float) -> None:
    shared, leaf = nodes.children[".shared"], fields(fields(nodes.children[".rows"])["fields"])["node"]
    overview, parts = fields(shared), fields(leaf)
    scale, team = fields(overview["scale"]), fields(parts["experts"])
    dy, dx = team["slope"].shape[-2:]
    pooled = np.pi / 2 * scale["surprise"].astype(float) ** 2  # from the mean absolute residual

    def like(model: np.ndarray, value: Any, *more: int) -> np.ndarray:
        return np.broadcast_to(value, (*model.shape, *more)).astype(scale["range"].dtype)

    # The leader had the best value less a bonus, and now has the best less CAUTION standard errors. Those
    # errors are set to the bonus, plus what is the same for all of a leaf's experts.
    bonus = (
        4 * scale["range"][..., None, None] / (1 + team["trials"] / (probation * (1 if dy == 1 else 16))) ** 2
    )
    variance = np.maximum(team.pop("error").astype(float) ** 2, pooled[..., None, None])
    error = bonus / _CAUTION + np.sqrt(variance.min(-1, keepdims=True) / (_WINDOW + 1))
    variance, value = np.maximum(variance, error**2), team["value"]
    del team["retirements"], team["evolution_path"]
    become(
        parts["experts"],
        "tree.Experts",
        **team,
        velocity=like(value, 0, dy),
        variance=like(value, variance),
        memory=like(value, variance / error**2 - 1),
        gain=like(value, 0.5),  # at full gain those variances would pass for promise, and draw responses
        evolution_path=like(value, 0, dy + 2),
        copy=like(value, 0),
    )
    evidence, cell = fields(parts["evidence"]), fields(parts["cell"])
    del evidence["unexplained"]
    become(
        parts["evidence"],
        "tree.Evidence",
        **evidence,
        bins=like(value, 0, dx, _BINS),
        bin_chance=like(value, 0),
    )
    become(
        parts["cell"],
        "tree.Cell",
        **cell,
        reviewed=np.zeros(cell["visits"].shape, np.int32),
        pace=like(cell["visits"], 0),
    )

    # Residuals were believed up to four times the range.
    width, none = scale["range"], like(scale["range"], 0, len(_LEVELS))
    tails = record(
        "tree.Tails",
        beyond=like(none, scale["count"][..., None] / 2 * (width[..., None] >= _LEVELS)),
        signed=none,
        one_sided=none,
        exposure=like(width, 0, dy + 1, _BINS),
        totals=like(width, 0, dy + 1, _BINS, len(_LEVELS)),
        squares=none,
        ignored=none,
    )
    upgraded = record(
        "tree.RewardScale",
        tails=tails,
        variance=like(width, pooled),
        range=width,
        highest=like(width, _MARGIN * width),
        count=scale["count"],
        streak=overview["outliers"],
    )
    become(
        shared,
        "tree.Overview",
        scale=upgraded,
        distinct=overview["distinct"],
        time=np.zeros_like(overview["outliers"]),
    )
