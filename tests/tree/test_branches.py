import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_tree.tree.branches import Branches
from tests import seeds


@jax.jit
def change(branches, node, grow):
    grown, left = branches.prune(node, ~grow).split(node, grow & branches.has_room(node))
    return grown, left, grown.live()


def test_random_growing_and_pruning_match_a_dictionary_of_paths():
    rng, branches, paths, refused = seeds.rng(0), Branches.root(3), {"": 0}, 0
    for _ in range(600):
        leaves = [path for path in paths if path + "0" not in paths]
        grow = rng.random() < 0.75
        path = rng.choice(leaves if grow else list(paths))
        branches, left, live = jax.device_get(change(branches, jnp.int32(paths[path]), jnp.asarray(grow)))
        if not grow:
            paths = {p: row for p, row in paths.items() if p == path or not p.startswith(path)}
        elif len(leaves) < 8:
            paths |= {path + "0": int(left), path + "1": int(left) + 1}
        else:
            refused += 1
        assert sorted(paths.values()) == np.flatnonzero(live).tolist()
        for p, row in paths.items():
            assert branches.links.fields.level[row] == len(p)
            assert branches.links.fields.leaves[row] == sum(
                q.startswith(p) and q + "0" not in paths for q in paths
            )
    assert refused > 10
