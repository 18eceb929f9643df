"""Files that a release wrote still open. `python tests/test_saved.py` writes any that are missing."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl_tree
from jaxrl_tree import Agent, context, dhp, store, tree
from jaxrl_tree.context import control

FOLDER = Path(__file__).parent / "saved" / "1"
KEY = jax.random.key(0)

TREES = {
    "tree": tree.Config.create(1, [-2.0], [2.0], depth=2),
    "tree-paper": tree.Config.paper(1, [-2.0], [2.0], depth=2),
}
TASK = tree.Task(
    lambda key, step: 2 * (jax.random.uniform(key, (1,)),),
    lambda key, x, y: jnp.exp(-20 * (y[0] - x[0]) ** 2),
)
DHP = dhp.Config.create(discount=1.0, hidden=())
PROBLEM = dhp.Problem(
    lambda key, x, u: x + u, lambda x, u, _: x**2 + u**2, lambda key: jax.random.normal(key, (1,)), 1
)
CONTEXTS = {"context": context.Config.create(leaves=2, capacity=8), "context-paper": context.Config.paper()}
FAMILY = context.Family(
    lambda p, x: p * x, lambda key: jax.random.uniform(key, (), minval=1, maxval=3), jax.random.normal
)
PLANT = control.Plant(
    step=lambda gain, s, u: s + 0.1 * gain * u,
    contexts=lambda key: jax.random.uniform(key, (), minval=1, maxval=2),
    cost=lambda s, u, _: s @ s + 0.1 * u @ u,
    reset=lambda key: jax.random.normal(key, (1,)),
    action_dim=1,
    noise=0.01,
)


def trained_tree(name):
    return {name: tree.train(TREES[name], KEY, TASK, 3000)[0]}


def trained_context(name):
    state = context.train(CONTEXTS[name], KEY, FAMILY)[0]
    xs = jnp.linspace(0.5, 1.5, 30)
    belief = context.track(state.discerner, context.prior(state.discerner), xs, 2.5 * xs)[0]
    return {name: state, f"{name}-discerner": state.discerner, f"{name}-belief": belief}


def trained_controller(name):
    controller = control.train(control.Config.create(), KEY, PLANT)[0]
    return {name: controller, f"{name}-estimate": control.start(controller, PLANT, jnp.ones(1))}


MAKERS = {
    **dict.fromkeys(TREES, trained_tree),
    **dict.fromkeys(CONTEXTS, trained_context),
    "dhp": lambda name: {name: dhp.train(DHP, KEY, PROBLEM)[0]},
    "controller": trained_controller,
}


def opened(kind):
    """Everything of one kind, after checking that nothing in its files was left out or changed."""
    likes = jax.eval_shape(lambda: MAKERS[kind](kind))
    loaded = {name: jaxrl_tree.load(FOLDER / f"{name}.safetensors", like) for name, like in likes.items()}
    for name, value in loaded.items():
        np.testing.assert_equal(store.flatten(value), store.read(FOLDER / f"{name}.safetensors")[0])
    return loaded


@pytest.mark.parametrize("kind", TREES)
def test_a_tree_still_knows_the_identity(kind):
    assert tree.greedy(TREES[kind], opened(kind)[kind], [0.7])[0] == pytest.approx(0.7, abs=0.05)


@pytest.mark.parametrize("kind", CONTEXTS)
def test_a_discerner_and_its_belief_go_on(kind):
    loaded = opened(kind)
    belief, _ = context.observe(loaded[f"{kind}-discerner"], loaded[f"{kind}-belief"], 1.0, 2.5)
    assert belief.params == pytest.approx(2.5, abs=0.02)


def test_a_dhp_policy_is_still_riccatis():
    assert dhp.policy(DHP, opened("dhp")["dhp"], PROBLEM, jnp.ones(1))[0] == pytest.approx(-0.618, abs=0.01)


def test_a_controller_still_steers_back():
    loaded = opened("controller")
    assert control.act(loaded["controller"], PLANT, loaded["controller-estimate"])[0] < -1


def test_an_agent_keeps_its_tickets_and_log():
    agent = Agent.load(FOLDER / "agent.safetensors")
    assert (agent.pending, agent.expired, agent.state.step) == ([2, 3], 1, 3001)
    assert agent.log.reward.tolist() == [0.25]
    assert tree.greedy(agent.config, agent.state, [0.7])[0] == pytest.approx(0.7, abs=0.05)


if __name__ == "__main__":
    for kind, make in MAKERS.items():
        if not (FOLDER / f"{kind}.safetensors").exists():
            for name, value in make(kind).items():
                jaxrl_tree.save(FOLDER / f"{name}.safetensors", value)
    if not (FOLDER / "agent.safetensors").exists():
        agent = Agent(TREES["tree"], seed=1, state=opened("tree")["tree"], max_pending=3, log=True)
        tickets = [agent.ask([x])[0] for x in (0.1, 0.2, 0.3, 0.4)]
        agent.tell(tickets[1], 0.25)
        agent.save(FOLDER / "agent.safetensors")
