"""The library under the switches and transformations that JAX's users set."""

import os
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

from jaxrl_tree import Agent, context, dhp, tree
from jaxrl_tree.baselines import filters
from jaxrl_tree.context import control
from jaxrl_tree.core import device
from jaxrl_tree.tasks import families, plants
from tests import seeds
from tests.test_saved import BOWL, MOMENTUM, PROBLEM, TASK, TREES, XS, opened

KEY = seeds.key()


def trees(key, rule="create"):
    config, x = (
        getattr(tree.Config, rule)(2, [-2.0, -1.0], [2.0, 3.0], depth=2),
        jax.random.uniform(key, (2,)),
    )
    state, history = tree.train(config, key, BOWL, 40)
    decision = tree.act(config, state, key, x)
    state, _ = tree.update(config, state, key, decision, x[0])
    if rule == "create":
        state, _ = tree.fit(
            config, state, key, tree.Log.create(history.stimulus, history.response, history.reward)
        )
    return (
        tree.greedy(config, state, x, depth=1),
        tree.joint_log_prob(config, state, x, decision.raw),
        tree.mixture(config, state, x),
        tree.solutions(config, state, x),
        tree.novelty(config, state, x),
    )


def frugal(key):
    config, x = tree.Config.frugal(2, [-2.0, -1.0], [2.0, 3.0], depth=1), jax.random.uniform(key, (2,))
    state, history = tree.train(config, key, BOWL, 4)
    pending = tree.Decision(history.stimulus, history.response, history.response, history.reward)
    response = tree.act(config, state, key, x, pending=pending).response
    return tree.expected_reward(config, state, x, response), tree.novelty(config, state, x)


def discerners(key):
    family = families.mlp(key)
    paper = context.train(context.Config.paper(num_steps=2), key, family)[0].discerner
    return [context.evaluate(each, key, family, 2, 5) for each in (paper, filters.ekf(key, family))]


def controller(key):
    plant = plants.cart_pole()
    trained, _ = control.train(control.Config.create(), key, plant)
    return control.simulate(trained, key, plant, 5)


PROGRAMS = {
    "tree": trees,
    "paper": lambda key: trees(key, "paper"),
    "frugal": frugal,
    "discerners": discerners,
    "controller": controller,
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_no_call_relies_on_rank_promotion(name):
    with jax.numpy_rank_promotion("raise"):
        assert jax.tree.leaves(jax.eval_shape(PROGRAMS[name], KEY))


def test_several_devices_give_what_vmap_gives():
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "2", "JAX_PLATFORMS": "cpu"}
    done = subprocess.run(
        [sys.executable, "-m", "tests.two_devices"],
        cwd=Path(__file__).parents[1],
        env=environment,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-3000:]
    assert "60/60" in done.stderr


def test_the_learners_run_without_jit():
    config, discerner = TREES["tree"], opened(1, "context")["context-discerner"]
    learner = opened(1, "dhp-halfway")["dhp-halfway"]

    def everything():
        agent = Agent(config)
        agent.tell(agent.ask([0.1])[0], 1.0)
        return (
            tree.train(config, KEY, TASK, 2, progress=True)[1].response.ravel(),
            agent.ask([0.1])[1],
            context.track(discerner, context.prior(discerner), XS[:1], XS[:1])[0].params[None],
            dhp.update(MOMENTUM, learner, KEY, PROBLEM)[1].cost[None],
        )

    compiled = everything()
    with jax.disable_jit():
        np.testing.assert_allclose(np.concatenate(everything()), np.concatenate(compiled), atol=1e-3)


def test_the_default_device_picks_the_form(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    assert not device.on_cpu()
    for chosen in "cpu", jax.devices("cpu")[0]:
        with jax.default_device(chosen):
            assert device.on_cpu()
