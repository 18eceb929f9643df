import jax.numpy as jnp
import numpy as np
import pytest

from experiments._search import Ladder, climb
from jaxrl_tree.baselines import grids
from jaxrl_tree.tasks import bandits
from tests import seeds

KEY = seeds.key()


def test_near_stimuli_share_most_tiles_and_far_ones_none():
    here, near, far = (np.asarray(grids.tiles(jnp.array([x, 0.3]), 4, 4))[:4] for x in (0.01, 0.14, 0.52))
    assert len(np.unique(here)) == 4 and (here == near).sum() == 3 and (here == far).sum() == 0
    assert grids.tiles(jnp.zeros(8), 4, 4).shape == (grids.MAX_TILINGS, 8)


def test_thompson_sampling_finds_the_best_arm_of_each_cell():
    """The best of 8 arms lies at 0.5625, and the peak at 0.7."""
    scores = grids.Thompson(bins=2, arms=8, width=1.0).play(bandits.make("step", KEY), KEY, 4000)
    assert scores[-1000:].mean() == pytest.approx(np.exp(-(0.1375**2) / 0.02), abs=0.01)


def test_smoothcb_learns_a_sine():
    scores = grids.SmoothCB().play(bandits.make("sine", KEY), KEY, 20_000)
    assert scores[-2000:].mean() > 0.6, "the best constant earns 0.19"
    with pytest.raises(ValueError, match="6 responses, but a grid serves at most 2"):
        grids.SmoothCB().play(bandits.make("lin6", KEY), KEY, 5)


def test_the_search_leaves_its_first_values_far_behind():
    ladders = {"a": Ladder.around(1.0, 2), "b": Ladder(range(9), 8)}
    assert climb(lambda a, b: -((np.log2(a) - 7) ** 2) - (b - np.log2(a) / 2 - 0.2) ** 2, ladders) == {
        "a": 128,
        "b": 4,
    }
