"""From version 1, which recorded the names of the arrays but not the types that held them.

So a type is recognised by its fields. One that is not stays unknown, and its file then needs `like`.
"""

import math
import re
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxrl_tree.store.document import ROOT, Part
from jaxrl_tree.store.migrations.editing import become, fields, record

_STEP = re.compile(r"""\.\w+|\[(?:'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|[^\]])*\]""")
_UNKNOWN = "class that version 1 did not record"

# The types that only gain a name. Fields after a bar may have been None, which left no trace.
_SAME = {
    "core.Calibrator": "centre spread window filled",
    "core.Gaussian": "mean factor",
    "tree.Config": "low high rule",
    "tree.Decision": "stimulus response raw log_prob",
    "tree.Info": "grew pruned full stale skipped",
    "tree.Log": "stimulus response reward log_prob",
    "tree.History": "| reward score stimulus response leaves grew pruned full skipped",
    "tree.Mixture": "weights means covariances",
    "tree.Solutions": "responses shares found",
    "tree.Density": "nodes child count points blur inserted recent",
    "tree.DefaultRule": "learning_rate entropy min_noise temperature exploration probation period "
    "support outlier",
    "tree.PaperRule": "forgetting period halt_margin prune_margin min_noise",
    "tree.Performance": "count mean variance",
    "dhp.Info": "| cost critic_loss escaped dropped skipped",
    "context.Belief": "params skipped state | std changed",
    "context.Opinion": "mean | variance changed",
    "context.Trace": "params info | std changed",
    "context.Info": "skipped missing outlier",
    "context.Progress": "| error critic_loss skipped",
    "context.Exam": "params xs ys probes",
    "context.Score": "errors",
    "context.Memory": "tree novelty",
    "context.Sensor": "noise outliers",
    "context.Posterior": "mean covariance misfit tails surprise",
    "filtering.Slot": "hypothesis verdict log_weight born novel",
    "filtering.Verdict": "evidence error strikes outlier",
    "filtering.Filtered": "state slope context",
    "control.Estimate": "belief filtered",
    "control.Trajectory": "state action cost context | guess changed",
    "control.History": "policy discerner",
}
_MOVED = {
    f"context.{name}": f"control.{name}" for name in ("Controller", "Estimate", "Trajectory", "History")
}


def parse(arrays: dict[str, np.ndarray], about: dict[str, Any]) -> Part:
    """The document that the names spell out. `about` keeps only what is not part of it."""
    if "sweep" in about:  # a chunk, whose outputs were numbered
        outputs = {f"[{i}]": Part("numpy", array=arrays[str(i)]) for i in range(len(arrays) - 1)}
        about |= {"opener": "sweep.load", "numbered": True}
        return Part(
            "dict", {"['outputs']": Part("list", outputs), "['runs']": Part("numpy", array=arrays["runs"])}
        )
    if about["kind"] == "Agent":
        arrays = {re.sub(r"^\w+", rf"{ROOT}['\g<0>']", name): array for name, array in arrays.items()}
        sizes = about.pop("sizes")
        static = {f"{ROOT}['config'].{name}": size for name, size in sizes.items()}
        about |= {
            "kind": "dict",
            "opener": "Agent.load",
            "static": static | {f"{ROOT}['state'].depth": sizes["depth"]},
        }
    document = Part(about.pop("kind"))

    def find(steps: list[str]) -> Part:
        part = document
        for step in steps:
            part = part.children.setdefault(step, Part(_UNKNOWN))
        return part

    for name, array in arrays.items():
        leaf = find(_STEP.findall(name))
        leaf.kind, leaf.array = "array", array
    for name, value in about.pop("static").items():
        *steps, field = _STEP.findall(name)
        find(steps).static[field[1:]] = value
    return document


def upgrade(document: Part, about: dict[str, Any], like: Part | None) -> None:
    """Name the types, and reshape those that changed."""
    kind, expected = _MOVED.get(document.kind, document.kind), dict(like.walk()) if like else {}
    for name, part in reversed(list(document.walk())):  # children before their parents
        if part.kind == _UNKNOWN or part is document:
            _recognise(part, kind if part is document else None)
        if {".fixed", ".input_centre"} <= part.children.keys() and (named := expected.get(f"{name}.fixed")):
            _name_weights(part.children[".fixed"], named)
    document.kind = "control.Config" if ".mismatch" in document.children else kind


def _recognise(part: Part, kind: str | None) -> None:
    steps = part.children.keys()
    if all(re.fullmatch(r"\[\d+\]", step) for step in steps) and steps and kind in (None, "tuple", "list"):
        length = max(int(step[1:-1]) for step in steps) + 1
        if length <= 2 * len(steps) + 8:  # the gaps were None; wider ones are a dict's keys
            part.kind, part.children = (
                "tuple",
                {f"[{i}]": part.children.get(f"[{i}]", Part("None")) for i in range(length)},
            )
            return
    if steps and all(step.startswith("[") and not step.startswith("[<") for step in steps):
        part.kind = "dict"
        return
    found = {step[1:] for step in steps}
    for signature, reshape in _CHANGED.items():
        if _fits(found, signature):
            return reshape(part)
    matches = [name for name, signature in _SAME.items() if _fits(found, signature) and kind in (None, name)]
    if len(matches) == 1:
        part.kind = matches[0]
        for field in _SAME[part.kind].partition("|")[2].split():
            part.children.setdefault(f".{field}", Part("None"))


def _fits(found: set[str], signature: str) -> bool:
    needed, _, optional = signature.partition("|")
    return bool(found) and set(needed.split()) <= found <= {*needed.split(), *optional.split()}


def _tree(part: Part) -> None:
    """The nodes' fields, which each had their own array, are now the fields of two tables."""
    state = fields(part)
    nodes = fields(state["nodes"])
    branches = fields(nodes["branches"])
    free, spare = branches.pop("free"), branches.pop("spare")

    def table(rows: Part) -> Part:
        return Part("core.Table", {".fields": rows}, {"leading": free.ndim})

    if "accounts" in nodes:
        row, shared = _paper_nodes(nodes, free.ndim)
    elif "records" in nodes:
        row, shared = _default_nodes(nodes)
    else:  # a user's rule
        return
    links = record("tree.Branches", links=table(record("tree.Link", **branches)), free=free, spare=spare)
    become(
        part,
        "tree.State",
        **state | {"nodes": record("tree.Nodes", branches=links, rows=table(row), shared=shared)},
    )


def _paper_nodes(nodes: dict[str, Any], leading: int) -> tuple[Part, Part]:
    joint = record(
        "core.Gaussian", **{name: x.squeeze(leading) for name, x in fields(nodes["joint"]).items()}
    )
    node = record("tree.PaperNode", joint=joint, **fields(nodes["accounts"]))
    shared = record("tree.RewardRange", **{name: nodes[name] for name in ("overall", "worst", "best")})
    return record("tree.Row", node=node, gate=None, shortfall=None), shared


def _default_nodes(nodes: dict[str, Any]) -> tuple[Part, Part]:
    """Each expert had a joint Gaussian. The stimulus marginal, the same in all, is now kept once."""
    joint, team, dx = fields(nodes["joint"]), fields(nodes["records"]), nodes["gates"].shape[-1] - 1
    mean, factor = joint["mean"], joint["factor"]
    team["value_slope"], team["evolution_path"] = team.pop("slope"), team.pop("path")
    node = record(
        "tree.Leaf",
        stimulus=record("core.Gaussian", mean=mean[..., 0, :dx], factor=factor[..., 0, :dx, :dx]),
        experts=record(
            "tree.Experts",
            mean=mean[..., dx:],
            slope=factor[..., dx:, :dx],
            noise=factor[..., dx:, dx:],
            **team,
        ),
        window=record("tree.Window", **fields(nodes["windows"])),
        evidence=record("tree.Evidence", **fields(nodes["evidence"])),
        cell=record("tree.Cell", **fields(nodes["cells"])),
    )
    scale = record("tree.RewardScale", **fields(nodes["scale"]))
    shared = record("tree.Overview", scale=scale, outliers=nodes["outliers"], distinct=nodes["distinct"])
    return record("tree.Row", node=node, gate=nodes["gates"], shortfall=nodes["shortfall"]), shared


def _trainee(part: Part) -> None:
    """The optimiser's state is now second in a chain, and is kept as arrays by path."""
    moments = part.children.get(".moments", Part("None")).walk("[1]")
    flat = {f"[{path!r}]": leaf for path, leaf in moments if leaf.array is not None}
    become(part, "dhp.Trainee", **fields(part) | {"moments": Part("dict", flat)})


def _dhp(part: Part) -> None:
    """The units are now a calibration, and say whether the starts need exploring: until now, never."""
    state = fields(part)
    units, batch = fields(state["units"]), state["ages"].ndim
    centre, spread = (fields(units["scale"])[name] for name in ("centre", "unit"))
    episodes = part.children[".episodes"].arrays().values()
    size = sum(math.prod(x.shape[batch:]) for x in episodes if jnp.issubdtype(x.dtype, jnp.floating))
    ends = [inputs := units["needed"].shape[-1], inputs + size, centre.shape[-1] - 1]
    actions = centre[..., ends[1] : ends[2]]
    units["scale"] = record("core.Calibration", centre=centre, spread=spread)
    state["units"] = record(
        "dhp.Units", **units, probe=record("core.Calibration", centre=actions, spread=0 * actions)
    )
    state["units"].static = {"ends": ends}
    become(part, "dhp.State", **state)


def _hypothesis(part: Part) -> None:
    found = fields(part)
    found["posterior"], found["process_noise"] = found.pop("estimate"), found.pop("slip")
    become(part, "context.Hypothesis", **found)


def _tracking(part: Part) -> None:
    found = fields(part)
    bank = record("filtering.Bank", **{name: found[name] for name in ("slots", "time", "alarm")})
    settled = dict(zip(("born", "mean", "blur", "novel"), found["settled"].children.values(), strict=True))
    become(
        part,
        "context.Tracking",
        bank=bank,
        settled=record("context.Settled", **settled),
        memory=found.get("memory"),
    )


def _name_weights(fixed: Part, like: Part) -> None:
    """A model's fixed weights were numbered in the order of tracing, which is that of `like`'s names."""
    if len(fixed.children) == len(like.children):
        fixed.children = dict(zip(like.children, fixed.children.values(), strict=True))


_CHANGED: dict[str, Callable[[Part], None]] = {
    "nodes stimuli rewards step skipped": _tree,
    "weights step skipped | moments": _trainee,
    "actor critic units episodes ages dropped diverged": _dhp,
    "estimate trend slip sensor blur age": _hypothesis,
    "slots time alarm settled | memory": _tracking,
}
