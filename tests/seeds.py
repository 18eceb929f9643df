"""The tests' seeds. `make seeds` shifts them all, to show that no test passes by luck.

They stay below 1000, where the seeds of the reported results begin.
"""

import os

import jax
import numpy as np

_STRIDE = 100
_FIRST = _STRIDE * (int(os.environ.get("SEED", "0")) % 10)


def seed(number=0):
    assert 0 <= number < _STRIDE
    return _FIRST + number


def key(number=0):
    return jax.random.key(seed(number))


def rng(number=0):
    return np.random.default_rng(seed(number))
