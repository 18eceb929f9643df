"""The defaults stay near their published scores, on other seeds."""

import jax

from experiments._bandits import play_tree, player
from tests import seeds

TARGETS = [
    ("sine", "whole", 0.91),
    ("switch", "final", 0.96),
    ("neg", "final", 0.96),
    ("noisy", "final", 0.94),
    ("hetero", "final", 0.96),
    ("three", "solutions", 2.5),
    ("decep2", "final", 0.85),
    ("sweep", "greedy", 0.9),
    ("sorted", "greedy", 0.9),
    ("shift", "final", 0.9),
    ("quieter", "final", 0.95),
    ("louder", "final", 0.95),
    ("burst", "whole", 0.91),
    ("outlier", "final", 0.96),
    ("student", "final", 0.84),
    ("nostim", "whole", 0.97),
]


def test_the_default_rule():
    play, keys = (
        player(play_tree, [name for name, _, _ in TARGETS], 20_000),
        jax.vmap(jax.random.key)(jax.numpy.arange(4) + seeds.seed()),
    )
    scores = {name: (play(name, keys)[measure].mean(), target) for name, measure, target in TARGETS}
    assert not {name: pair for name, pair in scores.items() if not pair[0] >= pair[1]}
