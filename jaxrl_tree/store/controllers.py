"""A controller's file may hold a trained discerner where `like` has an estimator. The file then decides.

Up to format 4 a trained discerner was the default, and the manual's `like` was a controller of the defaults.
"""

import ast
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxrl_tree import context
from jaxrl_tree.context import control
from jaxrl_tree.context.control import training
from jaxrl_tree.store.document import ROOT, Part

_LOOSE = (
    control.Config,
    control.Controller,
    control.State,
    control.History,
    control.Estimate,
    control.Trajectory,
)


def matched(document: Part, like: Any, build: Callable[[Part, str], Any]) -> Any:
    """`like`, with the types of `control` in the document's form. `build` makes a part that holds no code."""
    saved = dict(document.walk())

    def match(path: Any, node: Any) -> Any:
        name = ROOT + jax.tree_util.keystr(path)
        if not isinstance(node, _LOOSE) or name not in saved:
            return node
        held = {step[1:]: part for step, part in saved[name].children.items() if part.kind != "None"}
        if isinstance(node, control.Trajectory):
            return node.replace(**{field: None for field in vars(node) if field not in held})
        if isinstance(node, control.Estimate):
            return build(saved[name], name) if "filtered" in held and node.filtered is None else node
        part = held.get("discerner")
        if (
            part is None
            or part.kind == "control.Estimator"
            or not isinstance(node.discerner, control.Estimator | None)
        ):
            return node
        if isinstance(node, control.Config):
            return node.replace(discerner=context.Config.create())
        for _, inner in part.walk():
            if "program" in inner.static:  # the model is the plant's, and is traced again when it is used
                inner.static["program"] = None
        known = part.kind.startswith("context.")
        return node.replace(discerner=build(part, name) if known else _version_1(node, part))

    return jax.tree.map_with_path(match, like, is_leaf=lambda x: isinstance(x, _LOOSE))


def _version_1(controller: Any, part: Part) -> context.Discerner:
    """That format recorded no types. So they come from a default discerner for a plant of these sizes."""
    low, slack, actions = (getattr(controller.discerner, name) for name in ("low", "slack", "actions"))
    plant = control.Plant(
        lambda c, s, u: s + c.sum() + u.sum(),
        lambda key: jnp.zeros(low.shape[-1]),
        None,
        lambda key: jnp.zeros(slack.shape[-1]),
        actions.centre.shape[-1],
    )

    def begin(policy: Any) -> Any:
        config = control.Config.create(discerner=context.Config.create())
        return training.hand_over(config, jax.random.key(0), plant, policy).controller.discerner

    for _ in low.shape[:-1]:  # a batch of controllers
        begin = jax.vmap(begin)
    found = jax.eval_shape(begin, controller.policy)
    weights = part.children[".model"].children.get(".fixed", Part("None")).children
    fixed = OrderedDict((ast.literal_eval(step[1:-1]), x.array) for step, x in weights.items())
    return found.replace(model=found.model.replace(program=None, fixed=fixed))
