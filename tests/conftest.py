import os
from pathlib import Path

import jax
import pytest

from jaxrl_tree import tree
from jaxrl_tree.tasks import bandits

jax.config.update("jax_compilation_cache_dir", str(Path(__file__).parents[1] / ".cache" / "jax"))
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)
# Nearly all of the tests' time is compilation. `.ci/install` runs the README optimised.
jax.config.update("jax_disable_most_optimizations", True)
os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"  # for the processes that tests start


@pytest.fixture(scope="session")
def sine():
    """The sine task, a config of each rule, and what they learn in 20,000 steps."""
    task, trained = bandits.make("sine", jax.random.key(0)).task, {}

    def train(rule="create"):
        if rule not in trained:
            config = getattr(tree.Config, rule)(1, [-1.5], [1.5])
            trained[rule] = config, *tree.train(config, jax.random.key(1000), task, 20_000)
        return trained[rule]

    train.task = task
    return train
