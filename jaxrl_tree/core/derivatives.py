"""Both modes of differentiation, for a simulator that offers one.

diffrax's default adjoint has reverse mode alone, and a solver that loops until it converges, as MJX's does,
has forward mode alone. Either gives the Jacobian J, and the product J t can then be run in both directions.
Second derivatives of such a function are taken as zero, as in the Gauss-Newton method.
"""

from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array, PyTree

from jaxrl_tree.core import linalg
from jaxrl_tree.core.pytree import equations, hoist
from jaxrl_tree.core.ravel import is_continuous, ravel, unravel

Mode = Literal["both", "forward", "reverse"]

_JACOBIANS: dict[Mode, Any] = {"forward": jax.jacfwd, "reverse": jax.jacrev}
_SUSPECTS = "while", "custom_vjp", "callback", "ffi"  # in the name of any primitive that may lack a mode


def offered(name: str, function: Callable[..., PyTree], *shapes: PyTree, moving: int | None = None) -> Mode:
    """The modes in which `function` can be differentiated, by all arguments or by the first `moving`.

    Raises:
        ValueError: if there is none.
    """
    program = jax.make_jaxpr(function)(*shapes).jaxpr
    if not any(word in each.primitive.name for each in equations(program) for word in _SUSPECTS):
        return "both"
    errors = {}
    for mode, jacobian in _JACOBIANS.items():

        def attempt(*arguments: PyTree, jacobian: Any = jacobian) -> Array:
            first = arguments[:moving]
            rest = arguments[len(first) :]
            return jacobian(lambda flat: ravel(function(*unravel(flat, first), *rest)))(ravel(first))

        try:
            jax.eval_shape(attempt, *shapes)
        except (TypeError, ValueError, NotImplementedError) as error:
            errors[mode] = str(error).strip().partition("\n")[0]
    if len(errors) == 2:
        raise ValueError(
            f"{name} has no derivative in forward mode ({errors['forward']}) or in reverse mode "
            f"({errors['reverse']}). Give a callback a jax.custom_jvp, and keep all parts to one mode: "
            "beside MJX or a while_loop, call diffrax with adjoint=diffrax.ForwardMode()"
        )
    return "reverse" if "forward" in errors else "forward" if "reverse" in errors else "both"


def call(mode: Mode, function: Callable[..., PyTree], *arguments: PyTree) -> PyTree:
    """`function(*arguments)`, differentiable in both modes, given the one that it `offered`."""
    if mode == "both":
        return function(*arguments)
    evaluate, operands, structure = hoist(function, *arguments)
    both = jax.custom_jvp(evaluate)

    def push(points: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[list[Any], list[Any]]:
        moving = {
            i: lax.stop_gradient(points[i])
            for i, tangent in enumerate(tangents)
            if is_continuous(points[i]) and not isinstance(tangent, SymbolicZero)
        }

        def flat(vector: Array) -> Array:
            moved = unravel(vector, moving)
            return ravel(evaluate(*(moved.get(i, lax.stop_gradient(x)) for i, x in enumerate(points))))

        outputs, jacobian = both(*points), _JACOBIANS[mode](flat)(ravel(moving))
        change = linalg.matvec(jacobian, ravel([tangents[i] for i in moving]))
        return outputs, unravel(change, outputs, lambda x: SymbolicZero(jax.typeof(x).to_tangent_aval()))

    both.defjvp(push, symbolic_zeros=True)
    return jax.tree.unflatten(structure, both(*map(jnp.asarray, operands)))
