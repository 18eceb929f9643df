"""Networks for actors and critics."""

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float


class MLP(nn.Module):
    """A tanh network whose output starts small. With no hidden layers it is affine.

    Attributes:
        outputs: the size of the output.
        hidden: the sizes of the hidden layers.
    """

    outputs: int
    hidden: tuple[int, ...] = (32, 32)

    @nn.compact
    def __call__(self, x: Float[Array, "*batch inputs"]) -> Float[Array, "*batch outputs"]:
        for size in self.hidden:
            x = jnp.tanh(_dense(size, 1.0, x))
        return _dense(self.outputs, 0.1, x)


def _dense(size: int, gain: float, x: Array) -> Array:
    """A layer with weights N(0, gain^2 / fan-in), at the precision of its input."""
    start = nn.initializers.variance_scaling(gain**2, "fan_in", "normal")
    return nn.Dense(size, kernel_init=start, param_dtype=x.dtype)(x)
