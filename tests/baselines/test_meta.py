import jax
import numpy as np
import pytest

from jaxrl_tree.baselines import meta
from tests import seeds


@pytest.mark.parametrize("method", [meta.MAML(0.05, 1), meta.CAVIA(1.0, 1), meta.Recurrent(8)])
def test_each_learns_to_read_a_units_level_from_its_readings(method):
    rng = seeds.rng()
    xs = rng.uniform(-1, 1, (300, 6, 1)).astype(np.float32)
    ys = xs + rng.normal(size=(300, 1, 1)).astype(np.float32)
    weights = meta.train(method, seeds.key(), xs[:200], ys[:200], shots=3, rate=0.01, num_steps=400)
    guessed = jax.vmap(method.predict, (None, 0, 0, 0))(weights, xs[200:, :3], ys[200:, :3], xs[200:, 3:])
    assert np.mean((guessed - ys[200:, 3:]) ** 2) < 0.1  # it is 1 without adapting
