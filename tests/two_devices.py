"""Run by `test_jax_modes`, in a process of its own, as the number of devices is fixed at the start."""

import functools

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from jaxrl_tree import tree
from jaxrl_tree.tasks import bandits
from tests.test_jax_modes import PROGRAMS

KEYS, SEEDS = jax.random.split(jax.random.key(0), 4), PartitionSpec("seeds")
MESH = jax.make_mesh((2,), ("seeds",))
SHARDED = jax.device_put(KEYS, NamedSharding(MESH, SEEDS))
by_hand = functools.partial(jax.shard_map, mesh=MESH, in_specs=SEEDS, out_specs=SEEDS)


def learn(key, progress=False):
    config = tree.Config.paper(1, [-1.5], [1.5], depth=2)
    task, best = bandits.make("sine", key).task, jax.random.uniform(key)
    task = task.replace(reward=lambda key, hidden, y: -abs(y[0] - best))
    return tree.train(config, key, task, 60, progress=progress)[1].response


expected = jax.vmap(learn)(KEYS)
shown = jax.vmap(functools.partial(learn, progress=True))
for run in (
    by_hand(jax.vmap(jax.jit(learn))),
    jax.vmap(jax.jit(learn)),
    jax.jit(shown),
    jax.jit(by_hand(shown)),
):
    found = run(SHARDED)
    assert len(found.sharding.device_set) == 2
    np.testing.assert_allclose(found, expected, atol=1e-3)

for program in PROGRAMS.values():
    for run in by_hand(jax.vmap(program)), jax.vmap(program):
        assert all(x.sharding.spec[0] == "seeds" for x in jax.tree.leaves(jax.eval_shape(run, SHARDED)))
