"""Count the distinct vectors in a stream, to about 18%, in constant memory (a MinHash sketch)."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, UInt32

SIZE = 32
_GOLDEN = 0x9E3779B9

Sketch = Float[Array, " size"]


def empty() -> Sketch:
    """The sketch of nothing."""
    return jnp.ones(SIZE)


def of(vector: Float[Array, " n"]) -> Sketch:
    """The sketch of one vector: uniform hashes. The sketch of a union is the `minimum` of its parts'."""
    return (_mix(digest(vector) + _salts(SIZE)) >> 8).astype(float) / 2**24


def digest(vector: Float[Array, " n"]) -> UInt32[Array, ""]:
    """A hash of one vector."""
    bits = lax.bitcast_convert_type(vector.astype(jnp.float32), jnp.uint32)
    return _mix(bits + _salts(len(vector))).sum(dtype=jnp.uint32)


def count(sketch: Sketch) -> Float[Array, ""]:
    """The minimum of n exponential draws has rate n, and this is the unbiased estimate of that rate."""
    return (SIZE - 1) / -jnp.log1p(-sketch).sum()


def _salts(size: int) -> UInt32[Array, " size"]:
    return jnp.arange(1, size + 1, dtype=jnp.uint32) * jnp.uint32(_GOLDEN)


def _mix(word: UInt32[Array, " n"]) -> UInt32[Array, " n"]:
    """MurmurHash3's finaliser."""
    for shift, multiplier in (16, 0x85EBCA6B), (13, 0xC2B2AE35):
        word = (word ^ (word >> shift)) * jnp.uint32(multiplier)
    return word ^ (word >> 16)
