"""Compile a loop as one CPU kernel. The only module that touches XLA's undocumented hint.

XLA's CPU runtime dispatches each small operation separately, which costs far more than their arithmetic.
A call marked `xla_cpu_small_call` is emitted as one function instead. That emitter lacks scatter, sort,
LAPACK and large matrix products, and under a user's `jit` its failure cannot be caught, so only programs
made of primitives known to work get the mark.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import jax
from jax import lax
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend import core

T = TypeVar("T")

_FUSIBLE = frozenset(
    """
    abs acos acosh add add_any and argmax argmin asin asinh atan atan2 atanh bitcast_convert_type
    broadcast_in_dim cbrt ceil clamp closed_call concatenate cond convert_element_type copy cos cosh
    custom_jvp_call custom_vjp_call div dynamic_slice dynamic_update_slice eq erf erf_inv erfc exp exp2 expm1
    floor gather ge gt integer_pow iota is_finite jit le le_to log log1p logistic lt lt_to max min mul ne neg
    nextafter not or pad pow random_bits random_fold_in random_seed random_split random_unwrap random_wrap
    reduce_and reduce_max reduce_min reduce_or reduce_prod reduce_sum rem reshape rev round rsqrt scan
    select_n shift_left shift_right_arithmetic shift_right_logical sign sin sinh slice split sqrt square
    squeeze stack stop_gradient sub tan tanh threefry2x32 transpose unstack while xor
    """.split()  # noqa: SIM905
)


def _equations(jaxpr: core.Jaxpr) -> Iterator[core.JaxprEqn]:
    for equation in jaxpr.eqns:
        yield equation
        for inner in core.jaxprs_in_params(equation.params):
            yield from _equations(inner)


def _fusible(equation: core.JaxprEqn) -> bool:
    if equation.primitive.name == "dot_general":  # products with a vector need no library call
        shapes = [variable.aval.shape for variable in equation.invars]  # type: ignore[attr-defined]
        return min(map(len, shapes)) == 1 and max(map(math.prod, shapes)) <= 64 * 64
    return equation.primitive.name in _FUSIBLE


def obstacles(jaxpr: core.Jaxpr) -> set[str]:
    """The primitives that keep this program from becoming one kernel."""
    return {equation.primitive.name for equation in _equations(jaxpr) if not _fusible(equation)}


def one_kernel(function: Callable[..., T], *arguments: Any) -> T:
    """`function(*arguments)`, as one kernel where that is possible. The result is not differentiable.

    Under `vmap` on a CPU the members of the batch run one after another, so that each still is one kernel
    and really skips its untaken branches. Other devices, and programs with `obstacles`, get plain `vmap`.
    """
    # Tracing turns whatever `function` closes over, vmapped values too, into explicit inputs.
    program, shapes = jax.make_jaxpr(function, return_shape=True)(*arguments)

    @jax.jit
    def call(constants: list[Any], inputs: list[Any]) -> list[Any]:
        return jax.core.eval_jaxpr(program.jaxpr, constants, *inputs)

    @jax.custom_batching.custom_vmap
    def kernel(*operands: list[Any]) -> list[Any]:
        # Every output carries the hint, as an unused output takes its hint with it.
        return set_xla_metadata(call(*operands), xla_cpu_small_call="true", inlineable="false")

    @kernel.def_vmap
    def one_by_one(size: int, batched: list[list[bool]], *operands: list[Any]) -> tuple[Any, Any]:
        def member(i: jax.Array) -> list[Any]:
            return kernel(*jax.tree.map(lambda b, x: x[i] if b else x, tuple(batched), operands))

        outputs = lax.map(member, lax.iota("int32", size))
        return outputs, [True] * len(outputs)

    fuse = jax.default_backend() == "cpu" and not obstacles(program.jaxpr)
    outputs = (kernel if fuse else call)(list(program.consts), jax.tree.leaves(arguments))
    return jax.tree.unflatten(jax.tree.structure(shapes), outputs)
