"""A sweep as a user's script. Arguments: folder, output file, then a coordinator and a process number."""

import sys

import jax

from jaxrl_tree import store, sweep

GRID = {"seeds": 24, "settings": {"rate": [0.1, 0.5]}}


def walk(key, rate, steps=300_000):
    start = jax.random.normal(key, (3,))
    return {
        "end": jax.lax.fori_loop(0, steps, lambda i, x: 3 * jax.numpy.sin(x + rate), start),
        "up": start > 0,
    }


if __name__ == "__main__":
    folder, output, *job = sys.argv[1:]
    if job:
        jax.distributed.initialize(
            job[0], 2, int(job[1]), cluster_detection_method="deactivate", coordinator_bind_address=job[0]
        )
    store.save(output, sweep.run(walk, **GRID, folder=folder, workers=1, chunk=2).values)
