"""`jax.jit` for large programs of small operations, which take far longer to compile than to run."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import jax
from jax import lax

from jaxrl_tree.core import checks
from jaxrl_tree.core.xla import fusion

F = TypeVar("F", bound=Callable[..., Any])

_OPTIONS: dict[str, Any] = {"xla_llvm_disable_expensive_passes": True}
if jax.__version_info__ < (0, 11):  # the older code generator, which compiles in half the time
    _OPTIONS["xla_cpu_use_fusion_emitters"] = False


def quick_jit(function: F, **arguments: Any) -> F:
    """`jax.jit`, with less optimisation on a CPU. Inside another `jit`, that one's options hold."""
    nested = jax.jit(function, **arguments)
    outermost = [
        jax.jit(function, compiler_options={**_OPTIONS, "xla_backend_optimization_level": level}, **arguments)
        for level in (0, 1)
    ]

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if not fusion.enabled() or checks.is_traced(lax.iota("int32", 1)):
            return nested(*args, **kwargs)
        return outermost[not jax.config.read("jax_disable_most_optimizations")](*args, **kwargs)

    return cast(F, call)
