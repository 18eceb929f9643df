"""What holds for every rule, a user's own included. `test_distribution` does the same for the densities."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from matplotlib.figure import Figure

import jaxrl_tree
from jaxrl_tree import Agent, Record, plot, tree
from tests import seeds
from tests.conftest import RULES, make_config

pytestmark = pytest.mark.parametrize("rule", RULES)
KEY = seeds.key()


def test_it_learns_the_sine(sine, rule):
    assert sine(rule)[2].reward[-2000:].mean() > {"create": 0.97, "paper": 0.75, "own": 0.35}[rule]


def test_a_run_cut_saved_and_recorded_otherwise_is_the_same_run(sine, rule, tmp_path):
    config, whole, history = sine(rule)
    state, record = tree.init(config), Record(1500, mean=True, fields=["reward"])
    for _ in range(2):
        state, means = tree.run(config, state, KEY, sine.task, 10_000, record=record)
        jaxrl_tree.save(tmp_path / "tree", (config, state))
        config, state = jaxrl_tree.load(tmp_path / "tree", (config, whole) if rule == "own" else None)
    chex.assert_trees_all_close(
        state, whole, rtol=0, atol=1e-6
    )  # another program may round its sums otherwise
    assert state.step == 20_000
    assert means.reward[-1] == pytest.approx(float(history.reward[-1000:].mean()), abs=1e-6)
    with pytest.raises(ValueError, match=rf"depth is {config.depth} in the file, but 4"):
        jaxrl_tree.load(tmp_path / "tree", like=(config, tree.init(config.replace(depth=4))))


def test_values_that_are_not_finite_change_only_the_counters_of_their_own_seed(sine, rule):
    config, state, _ = sine(rule)
    stimuli = jnp.array([[0.2], [jnp.nan], [jnp.inf], [0.2], [0.2]])
    rewards = jnp.array([0.5, 0.5, 0.5, jnp.nan, -jnp.inf])
    decisions = jax.vmap(tree.act, (None, None, None, 0))(config, state, KEY, stimuli)
    assert (np.abs(decisions.response) <= 1.5).all()
    states, info = jax.vmap(tree.update, (None, None, None, 0, 0))(config, state, KEY, decisions, rewards)
    assert info.skipped.tolist() == [False, True, True, True, True]
    for seed in range(1, 5):
        chex.assert_trees_all_equal(
            jax.tree.map(lambda x, i=seed: np.asarray(x)[i], states),
            state.replace(step=state.step + 1, skipped=state.skipped + 1),
        )
    chex.assert_tree_all_finite(states)
    assert (states.nodes.rows.arrays["float32"][0] != state.nodes.rows.arrays["float32"]).any()


def test_a_decision_that_the_tree_would_no_longer_make_teaches_it_nothing(sine, rule):
    config, state, _ = sine(rule)
    fresh = tree.act(config, state, KEY, [0.5])
    assert not tree.update(config, state, KEY, fresh, 1.0)[1].stale
    after, info = tree.update(config, state, KEY, fresh.replace(raw=jnp.array([300.0])), 1.0)
    assert info.stale
    chex.assert_trees_all_equal(after.nodes, state.nodes)


def test_an_agent_saves_it_and_goes_on_exactly(sine, rule, tmp_path):
    config, state, _ = sine(rule)
    agent = Agent(config, state=state)
    ticket, _ = agent.ask([0.3])
    agent.save(tmp_path / "agent")
    twin = Agent.load(tmp_path / "agent", config if rule == "own" else None)
    for each in agent, twin:
        each.tell(ticket, 0.1)
    assert agent.ask([0.3])[1] == twin.ask([0.3])[1]
    chex.assert_trees_all_equal(agent.state, twin.state)


def test_it_can_be_drawn(sine, rule):
    config, state, _ = sine(rule)
    axes = Figure().subplots(1, 2)
    plot.tree.ellipses(axes[0], config, state)
    plot.tree.structure(axes[1], config, state)
    assert len(axes[0].lines) >= len(axes[1].collections[0].get_offsets()) == state.leaves


def test_it_learns_in_float64(rule):
    """The stimuli differ by less than float32 can hold."""

    def draw(key, step):
        x = jax.random.uniform(key, (1,), minval=-1)
        return 1 + 1e-9 * x, x

    with jax.enable_x64():
        config = make_config(rule, 1, [-2.0], [2.0])
        task = tree.Task(draw, lambda key, x, y: jnp.exp(-((y[0] - x[0]) ** 2) / 0.2))
        state, _ = tree.train(config, KEY, task, 10_000)
        decision = tree.act(config, state, KEY, [1.0])
        chex.assert_trees_all_equal_dtypes(tree.update(config, state, KEY, decision, 1.0)[0], state)
        assert decision.raw.dtype == jnp.float64
        assert tree.greedy(config, state, [1 + 0.6e-9])[0] == pytest.approx(0.6, abs=0.2)
