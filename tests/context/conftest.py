"""Compiling dominates these tests, so they share a few shapes and pass what varies as leaves."""

import pytest

from jaxrl_tree import context
from jaxrl_tree.tasks import families
from tests import seeds


@pytest.fixture(scope="session")
def mlp():
    return families.mlp(seeds.key(0))


@pytest.fixture(scope="session")
def trained(mlp):
    """The default discerner's state after training on the paper's network, with noise."""
    return context.train(context.Config.create(), seeds.key(1), mlp.replace(noise=0.05))[0]
