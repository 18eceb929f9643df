"""A family's model in the family's own units, so that one set of defaults serves any scale and offset.

Every discerner works on p = (params - centre) / scale, one flat vector, and on errors in units of how much
the outputs differ between contexts.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, PRNGKeyArray, PyTree

from jaxrl_tree.context.family import Family
from jaxrl_tree.core import checks, device
from jaxrl_tree.core.pytree import Struct, static

MAX_PARAMS = 512
MAX_OUTPUTS = 256
_SAMPLES, _SOME = 1024, 128

Guess = Float[Array, " n"]
Outputs = Float[Array, " m"]


@dataclasses.dataclass(frozen=True)
class Layout:
    """The structure, shapes and dtypes of a pytree."""

    structure: Any
    leaves: tuple[jax.ShapeDtypeStruct, ...]

    @classmethod
    def of(cls, tree: PyTree) -> "Layout":
        leaves, structure = jax.tree.flatten(tree)
        return cls(structure, tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in leaves))

    def unravel(self, flat: Float[Array, "*batch n"]) -> PyTree:
        """The pytree that `ravel` made this vector from."""
        parts = lax.split(flat, [math.prod(x.shape) for x in self.leaves], flat.ndim - 1)
        shaped = (part.reshape(flat.shape[:-1] + x.shape) for part, x in zip(parts, self.leaves, strict=True))
        return self.structure.unflatten(shaped)

    def check(self, name: str, value: PyTree, *leading: int | None) -> PyTree:
        """`value` as arrays in this layout, after the `leading` axes. Nothing is broadcast."""
        try:
            parts = self.structure.flatten_up_to(value)
        except (TypeError, ValueError):
            raise ValueError(
                f"{name} has structure {jax.tree.structure(value)}, expected {self.structure}"
            ) from None
        named = jax.tree.leaves_with_path(self.structure.unflatten(self.leaves))
        arrays = []
        for part, (path, like) in zip(parts, named, strict=True):
            where = name + jax.tree_util.keystr(path)
            array = checks.array(where, part, (*leading, *like.shape))
            if not jnp.issubdtype(like.dtype, jnp.floating):
                array = jnp.asarray(part)
                if jnp.issubdtype(array.dtype, jnp.floating):
                    raise ValueError(f"{where} is {array.dtype}, expected {like.dtype}")
            leading = array.shape[: len(leading)]
            arrays.append(array.astype(like.dtype))
        return self.structure.unflatten(arrays)


def ravel(tree: PyTree) -> Float[Array, " n"]:
    """Every leaf as floats, end to end."""
    return jnp.concatenate([jnp.zeros(0), *(x.astype(float).ravel() for x in jax.tree.leaves(tree))])


@dataclasses.dataclass(frozen=True)
class Program:
    """The traced model. What it closed over is kept apart, to be batched and saved like any leaf."""

    function: Any
    text: str = dataclasses.field(repr=False)
    params: Layout
    inputs: Layout
    output: Layout
    jaxpr: Any = dataclasses.field(compare=False, repr=False)


class Model(Struct):
    """The model and its units. Make one with `measure`.

    Attributes:
        fixed: the arrays that the model closed over.
        centre: the mean context.
        scale: each parameter's standard deviation over contexts; 0 for one that never varies.
        low: the least p seen.
        high: the greatest.
        unit: each output's standard deviation over contexts, at one input.
        noise: a reading's standard deviation, in `unit`s.
        input_centre: the mean of the ravelled input.
        input_scale: its standard deviation.
        batched: treat the outputs side by side, as suits training. In turn they fit in one CPU kernel.
    """

    program: Program = static()
    fixed: list[Array]
    centre: Guess
    scale: Guess
    low: Guess
    high: Guess
    unit: Outputs
    noise: Outputs
    input_centre: Float[Array, " k"]
    input_scale: Float[Array, " k"]
    batched: bool = static(default=False)

    def params(self, p: Float[Array, "*batch n"]) -> PyTree:
        """A guess as the user's pytree."""
        return self.program.params.unravel(self.centre + self.scale * p)

    def standardise(self, params: PyTree) -> Guess:
        """The inverse of `params`."""
        return _ratio(ravel(params) - self.centre, self.scale)

    def features(self, x: PyTree) -> Float[Array, " k"]:
        """An input as a network sees it."""
        return _ratio(ravel(x) - self.input_centre, self.input_scale)

    def output(self, p: Guess, x: PyTree) -> Outputs:
        """N(x, p) of eq. 1, flat and in the user's units."""
        return jax.core.eval_jaxpr(self.program.jaxpr, self.fixed, *jax.tree.leaves((self.params(p), x)))[
            0
        ].ravel()

    def error(self, p: Guess, x: PyTree, y: Outputs) -> Outputs:
        """The feedback e of eq. 2; zero where y is missing."""
        return jnp.where(jnp.isfinite(y), self.output(p, x) - y, 0) / self.unit

    def by_rows(self, function: Callable[[Array], Array], rows: Float[Array, "m k"]) -> Array:
        """`function` on each row of a matrix."""
        return lax.map(function, rows) if device.on_cpu() and not self.batched else jax.vmap(function)(rows)

    def linearise(self, p: Guess, x: PyTree, seen: Bool[Array, " m"]) -> tuple[Outputs, Float[Array, "m n"]]:
        """`output`, and de/dp."""
        y, pull = jax.vjp(lambda p: self.output(p, x), p)
        rows = self.by_rows(lambda row: pull(row)[0], jnp.eye(len(y)) / self.unit[None])
        return y, jnp.where(seen[:, None], rows, 0)

    def confine(self, p: Guess, previous: Guess) -> Guess:
        """Keep a new guess near the range of the family. It can leave it, but only step by step."""
        margin = (self.high - self.low) / 4
        low = self.low - margin - 2 * jnp.maximum(self.low - previous, 0)
        high = self.high + margin + 2 * jnp.maximum(previous - self.high, 0)
        return jnp.clip(p, low, high)


class Survey(Struct):
    """What was seen while measuring a family.

    Attributes:
        contexts: sampled contexts, as p.
        xs: some inputs.
        errors: the feedback e when one context is taken for another.
        effect: the summed square of de/dp, over some of those contexts.
        effect_at_mean: the same at the mean context.
    """

    contexts: Float[Array, "samples n"]
    xs: PyTree
    errors: Float[Array, "samples m"]
    effect: Guess
    effect_at_mean: Guess

    def off_saddle(self, model: Model) -> Guess:
        """A guess as good as the mean context, but where every parameter has an effect.

        A network's weights have none at zero. Those parameters take a sampled value, one by one, as long as
        the outputs stay put: a hidden layer becomes random, and the layer after it stays at zero.
        """
        outputs = jax.vmap(model.output, (None, 0))
        mean, idle = jnp.zeros_like(self.effect), self.effect_at_mean < 0.05 * self.effect

        def attempt(i: Array, p: Guess) -> Guess:
            moved = jnp.where(idle & (jnp.arange(len(p)) == i), self.contexts[0], p)
            change = (outputs(moved, self.xs) - outputs(mean, self.xs)) / model.unit[None]
            return jnp.where((change**2).mean() > 0.01, p, moved)

        return lax.fori_loop(0, len(mean), attempt, mean)


def measure(family: Family, key: PRNGKeyArray) -> tuple[Model, Survey]:
    """Trace the model, and take its units from sampled contexts and inputs."""
    context = jax.eval_shape(family.context, key)
    size = sum(x.size for x in jax.tree.leaves(context))
    if not 1 <= size <= MAX_PARAMS:
        raise ValueError(f"params has {size} numbers, expected from 1 to {MAX_PARAMS}")
    x, reading = jax.eval_shape(family.read, key, context, jnp.int32(0))
    traced, y = jax.make_jaxpr(lambda p, x: family.output(p, x), return_shape=True)(context, x)
    if reading.shape != y.shape:
        raise ValueError(f"sample gives readings of shape {reading.shape}, expected the output's {y.shape}")
    if y.size > MAX_OUTPUTS:
        raise ValueError(f"model has {y.size} outputs, expected at most {MAX_OUTPUTS}")
    function = jax.tree.structure(family.model)
    program = Program(
        function, str(traced.jaxpr), Layout.of(context), Layout.of(x), Layout.of(y), traced.jaxpr
    )

    keys = jax.random.split(key, (2, _SAMPLES))
    ages = jnp.arange(_SAMPLES, dtype=jnp.int32) % jnp.minimum(family.dwell, _SAMPLES).astype(jnp.int32)
    contexts = jax.vmap(family.context)(keys[0])
    xs, _ = jax.vmap(family.read)(keys[1], contexts, ages)
    others = jax.tree.map(lambda a: jnp.roll(a, 1, 0), contexts)
    outputs = jax.vmap(lambda params, x: family.output(params, x).ravel())
    differences = outputs(contexts, xs) - outputs(others, xs)
    unit = _root_mean_square(differences) / math.sqrt(2)
    noise = jnp.broadcast_to(family.noise, y.shape).ravel()
    unit = jnp.where(unit > 0, unit, jnp.where(noise > 0, noise, 1))
    flat = jax.vmap(ravel)(contexts)
    centre, scale = _moments(flat)
    p = _ratio(flat - centre[None], scale[None])
    inputs = _moments(jax.vmap(ravel, axis_size=_SAMPLES)(xs))
    fixed = [jnp.asarray(constant) for constant in traced.consts]
    model = Model(program, fixed, centre, scale, p.min(0), p.max(0), unit, noise / unit, *inputs)

    def effect(p: Guess, x: PyTree) -> Guess:
        jacobian = model.replace(batched=True).linearise(p, x, unit > 0)[1]
        return jnp.where(jnp.isfinite(jacobian), jacobian**2, 0).sum(0)

    some, xs = jax.tree.map(lambda a: a[:_SOME], (p, xs))
    effects = jax.vmap(jax.vmap(effect), (0, None))(jnp.stack([some, 0 * some]), xs).sum(1)
    errors = jnp.where(jnp.isfinite(differences), differences, 0) / unit[None]
    return model, Survey(p, xs, errors, *effects)


def _ratio(a: Array, b: Array) -> Array:
    return jnp.where(b > 0, a / jnp.where(b > 0, b, 1), 0)


def _moments(x: Float[Array, "samples n"]) -> tuple[Array, Array]:
    """Mean and standard deviation, about the first row: exact for a constant, and safe at any offset."""
    centre = x[0] + (x - x[:1]).mean(0)
    return centre, _root_mean_square(x - centre[None])


def _root_mean_square(x: Float[Array, "samples n"]) -> Float[Array, " n"]:
    """Over the finite rows, and free of overflow."""
    finite = jnp.isfinite(x)
    x = jnp.where(finite, x, 0)
    top = jnp.abs(x).max(0)
    return top * jnp.sqrt(_ratio((_ratio(x, top[None]) ** 2).sum(0), finite.sum(0, dtype=float)))
