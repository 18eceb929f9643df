"""Networks for actors and critics."""

import itertools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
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


class Residual(nn.Module):
    """An affine map plus a tanh network: exact for a linear plant, and still sloped far from the data.

    Its weights are one vector, which compiles and descends much faster than a leaf per layer.

    Attributes:
        outputs: the size of the output.
        hidden: the sizes of the hidden layers. With none, only the affine map is left.
    """

    outputs: int
    hidden: tuple[int, ...] = (32, 32)

    @nn.compact
    def __call__(self, x: Float[Array, "*batch inputs"]) -> Float[Array, "*batch outputs"]:
        sizes = [x.shape[-1], *self.hidden]
        # A layer is a matrix whose last row is its bias. The last layer sees the input again.
        shapes = [(m + 1, n) for m, n in itertools.pairwise(sizes)]
        shapes.append((sizes[-1] + (sizes[0] if self.hidden else 0) + 1, self.outputs))
        spreads = [np.append(np.full((m - 1) * n, (m - 1) ** -0.5), np.zeros(n)) for m, n in shapes]
        spread = np.concatenate([*spreads[:-1], 0.1 * spreads[-1]]).astype(x.dtype)
        weights = self.param("weights", lambda key: spread * jax.random.normal(key, spread.shape, x.dtype))
        parts = jnp.split(weights, np.cumsum([m * n for m, n in shapes[:-1]], dtype=int))

        def layer(index: int, x: Array) -> Array:
            matrix, bias = jnp.split(parts[index], [parts[index].size - shapes[index][1]])
            return x @ matrix.reshape(-1, bias.size) + jnp.broadcast_to(bias, (*x.shape[:-1], bias.size))

        features = x
        for index in range(len(self.hidden)):
            features = jnp.tanh(layer(index, features))
        return layer(-1, jnp.concatenate([features, x], -1) if self.hidden else x)


class Potential(nn.Module):
    """A scalar whose gradient is the costate: a quadratic form whose coefficients are a `Residual`.

    A costate learned as a free vector can point downhill all the way round a loop, such as a pendulum's
    circle, and the actor then follows it round for ever. A gradient cannot.

    Attributes:
        hidden: the sizes of the hidden layers. With none, the costate is affine.
    """

    hidden: tuple[int, ...] = (32, 32)

    @nn.compact
    def __call__(self, x: Float[Array, " inputs"]) -> Float[Array, ""]:
        return (Residual(len(x) + 1, self.hidden)(x) * jnp.append(x / 2, 1)).sum()
