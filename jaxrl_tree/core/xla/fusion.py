"""Compile a loop as one CPU kernel. The only module that touches XLA's undocumented hint.

XLA's CPU runtime dispatches each small operation separately, which costs far more than their arithmetic.
A call marked `xla_cpu_small_call` is emitted as one function instead. That emitter lacks scatter, sort,
LAPACK and large matrix products, and under a user's `jit` its failure cannot be caught, so only programs
made of primitives known to work get the mark.
"""

import math
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend import core

from jaxrl_tree.core import device, linalg
from jaxrl_tree.core.pytree import equations, hoist

T = TypeVar("T")

_ENABLED = jax.make_user_context(True)  # `jit` knows of it, so no program outlives the switch

_FUSIBLE = frozenset(
    """
    abs acos acosh acospi add add_any and argmax argmin asin asinh asinpi atan atan2 atan2pi atanh atanpi
    bitcast_convert_type broadcast_in_dim cbrt ceil clamp closed_call concatenate cond convert_element_type
    copy cos cosh cospi custom_jvp_call custom_vjp_call custom_vmap_call div dynamic_slice
    dynamic_update_slice eq erf erf_inv erfc exp exp2 exp2m1 expm1 floor fma fmuladd gather ge gt integer_pow
    iota is_finite jit le le_to log log1p log2 log2p1 logistic lt lt_to max min mul ne neg nextafter not
    one_minus_square optimization_barrier or pad polynomial pow random_bits random_fold_in random_seed
    random_split random_unwrap random_wrap reduce_and reduce_max reduce_min reduce_or reduce_prod reduce_sum
    rem reshape rev round rsqrt scan select_n shift_left shift_right_arithmetic shift_right_logical sign sin
    sinh sinpi slice split sqrt square squeeze stack stop_gradient sub tan tanh tanpi threefry2x32 transpose
    unstack while xla_metadata_value xor
    """.split()  # noqa: SIM905
)


def set_fusion(enabled: bool) -> None:
    """Turn XLA's hints on or off for every learner, from the next call on. They are on at first.

    Turn them off if a new XLA refuses them. Runs then agree up to rounding, and are far slower on a CPU.
    """
    _ENABLED.set_global(bool(enabled))


def enabled() -> bool:
    """Whether programs get the hints."""
    return _ENABLED.value and device.on_cpu()


def _fusible(equation: core.JaxprEqn) -> bool:
    name, shapes = equation.primitive.name, [getattr(v.aval, "shape", ()) for v in equation.invars]
    if name == "dot_general":  # a matrix times a vector needs no library call; two vectors are a reduction
        ranks, size = sorted(map(len, shapes)), max(map(math.prod, shapes))
        (_, _), (batch, _) = equation.params["dimension_numbers"]
        matrix = ranks == [1, 2] and not batch and min(max(shapes, key=len)) > 1
        return ranks[0] == 1 and (size <= 512 * 512 if matrix else size < linalg.LARGE)
    if name.startswith("reduce_") and math.prod(shapes[0]) >= linalg.LARGE:
        return False
    return name in _FUSIBLE


def obstacles(jaxpr: core.Jaxpr) -> set[str]:
    """The primitives that keep this program from becoming one kernel."""
    return {equation.primitive.name for equation in equations(jaxpr) if not _fusible(equation)}


def apart(function: Callable[..., T], *arguments: Any) -> T:
    """`function(*arguments)` as a call of its own: computed here, once, and all together.

    XLA would otherwise repeat a cheap look-up wherever its result is used, even after the table was written
    to, and keep a copy of the whole table for that.
    """
    if not enabled():
        return function(*arguments)
    return set_xla_metadata(jax.jit(function)(*arguments), inlineable="false")


def materialise(values: T) -> T:
    """Have all of `values` computed before any is used."""
    return apart(_copy, values)


def _copy(values: T) -> T:
    return jax.tree.map(jnp.copy, values)


def one_kernel(function: Callable[..., T], *arguments: Any) -> T:
    """`function(*arguments)`, as one kernel where that is possible. The result is not differentiable.

    Under `vmap` on a CPU the members of the batch run one after another, so that each still is one kernel
    and really skips its untaken branches. Other devices, and programs with `obstacles`, get plain `vmap`.
    """
    evaluate, operands, structure = hoist(function, *arguments)
    if not enabled() or obstacles(evaluate.args[0]):
        return jax.tree.unflatten(structure, evaluate(*operands))

    def filled(*given: Any) -> list[Any]:
        """A kernel takes no empty array, so those are made inside it."""
        rest = iter(given)
        return evaluate(*(next(rest) if jnp.size(x) else jnp.zeros(x.shape, x.dtype) for x in operands))

    return jax.tree.unflatten(structure, _kernel(filled)(*filter(jnp.size, operands)))


def in_turn(function: Callable[..., T], *arguments: Any) -> T:
    """`function(*arguments)`. On a CPU the members of a `vmap` run in turn, and skip what they can."""
    if not device.on_cpu():
        return function(*arguments)
    evaluate, operands, structure = hoist(function, *arguments)
    return jax.tree.unflatten(structure, jax.custom_batching.sequential_vmap(evaluate)(*operands))


def _kernel(evaluate: Callable[..., list[Any]]) -> Callable[..., list[Any]]:
    @jax.jit
    def call(*operands: Any) -> tuple[list[Any], list[Any]]:
        # XLA aborts the process on a kernel with an unused operand, so return an element of each.
        return evaluate(*operands), [lax.slice(x.ravel(), (0,), (1,)).copy() for x in operands]

    @jax.custom_batching.custom_vmap
    def kernel(*operands: Any) -> list[Any]:
        # The barrier keeps a constant from being folded in, which would leave its operand unused after all.
        outputs = call(*lax.optimization_barrier(operands))
        # Every output carries the hint, as an unused output takes its hint with it.
        return set_xla_metadata(outputs, xla_cpu_small_call="true", inlineable="false")[0]

    @kernel.def_vmap
    def one_by_one(size: int, batched: list[bool], *operands: Any) -> tuple[list[Any], list[bool]]:
        def member(i: jax.Array) -> list[Any]:
            return kernel(*(x[i] if b else x for b, x in zip(batched, operands, strict=True)))

        outputs = lax.map(member, lax.iota("int32", size))
        return outputs, [True] * len(outputs)

    return kernel
