import os
from pathlib import Path

import jax
import pytest

from jaxrl_tree import tree
from jaxrl_tree.tasks import bandits
from tests import seeds
from tests.tree.own_rule import HillClimber

CACHE = str(Path(__file__).parents[1] / ".cache" / "jax")
jax.config.update("jax_compilation_cache_dir", CACHE)
os.environ["JAX_COMPILATION_CACHE_DIR"] = CACHE  # for the processes that tests start
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)
# Nearly all of the tests' time is compilation, so XLA optimises little unless this variable is 0.
jax.config.update(
    "jax_disable_most_optimizations", os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1") == "1"
)

RULES = "create", "paper", "own"


@pytest.fixture(autouse=True, scope="module")
def _free_programs():
    """Each compiled program holds memory maps, and the whole suite's would pass Linux's limit."""
    yield
    jax.clear_caches()


def make_config(rule, *sizes, **settings):
    if rule == "own":
        return tree.Config.create(*sizes, **{"depth": 5, **settings}).replace(rule=HillClimber())
    return getattr(tree.Config, rule)(*sizes, **settings)


@pytest.fixture(scope="session")
def sine():
    """The sine task, a config of each rule, and what they learn in 20,000 steps."""
    task, trained = bandits.make("sine", seeds.key(0)).task, {}

    def train(rule="create"):
        if rule not in trained:
            config = make_config(rule, 1, [-1.5], [1.5])
            trained[rule] = config, *tree.train(config, seeds.key(0), task, 20_000)
        return trained[rule]

    train.task = task
    return train
