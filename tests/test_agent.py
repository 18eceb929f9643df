import chex
import numpy as np
import pytest

import jaxrl_tree
from jaxrl_tree import Agent, tree
from tests import seeds

CONFIG = tree.Config.create(1, [-1.5], [1.5])


def reward(x, y):
    return np.exp(-((y[0] - np.sin(np.pi * x)) ** 2) / 0.02)


def operate(agent, steps, seed):
    """A tenth of the rewards never come, and the others come in a random order."""
    rng, waiting, responses, rewards = seeds.rng(seed), [], [], []
    for x in rng.uniform(-1, 1, steps):
        ticket, y = agent.ask([x])
        responses.append(y)
        rewards.append(reward(x, y))
        if rng.random() > 0.1:
            waiting.append((ticket, rewards[-1]))
        while len(waiting) > rng.integers(10, 15):
            agent.tell(*waiting.pop(rng.integers(len(waiting))))
    return np.array(responses), np.array(rewards)


def test_it_learns_from_late_shuffled_and_missing_rewards():
    agent = Agent(CONFIG, seed=seeds.seed(), max_pending=300, log=True)
    responses, rewards = operate(agent, 5000, 0)
    assert rewards[-500:].mean() > 0.93
    assert np.abs(responses).max() <= 1.5
    assert len(agent.pending) <= 300
    assert agent.expired + len(agent.pending) + agent.state.step == 5000
    log = agent.log
    assert len(log.reward) == agent.state.step
    np.testing.assert_allclose(
        log.reward, reward(log.stimulus[:, 0], np.clip(log.response.T, -1.5, 1.5)), atol=1e-4
    )


def test_the_logged_density_is_the_trees_and_two_asks_differ(sine):
    agent = Agent(CONFIG, state=sine()[1], log=True)
    (ticket, first), (_, second) = agent.ask([0.4]), agent.ask([0.4])
    assert first != second
    agent.tell(np.int64(ticket), 1)
    assert agent.log.log_prob[0] == pytest.approx(
        float(tree.log_prob(CONFIG, sine()[1], [0.4], first)), abs=1e-3
    )


def test_a_loaded_agent_goes_on_exactly_with_its_tickets(tmp_path):
    agent = Agent(tree.Config.create(1, [-1.5], [1.5], tolerance=0.2), seed=3, log=True)
    operate(agent, 400, 0)
    agent.save(tmp_path / "agent")
    twin = Agent.load(tmp_path / "agent")
    assert twin.pending == agent.pending
    for each in agent, twin:
        each.tell(each.pending[0], 0.5)
    np.testing.assert_array_equal(operate(agent, 300, 1)[0], operate(twin, 300, 1)[0])
    chex.assert_trees_all_equal((agent.config, agent.state, agent.log), (twin.config, twin.state, twin.log))
    jaxrl_tree.save(tmp_path / "state", agent.state)
    with pytest.raises(ValueError, match=r"holds a tree.State, not an Agent"):
        Agent.load(tmp_path / "state")


def test_bad_calls_raise_before_anything_changes():
    agent = Agent(CONFIG, max_pending=2)
    for _ in range(3):
        agent.ask([0.0])
    agent.tell(1, 0.0)
    before = agent.state
    for call, message in [
        (lambda: agent.tell(0, 1.0), "expired"),
        (lambda: agent.tell(1, 1.0), "already told"),
        (lambda: agent.tell(3, 1.0), "unknown"),
        (lambda: agent.tell(2.0, 1.0), "unknown"),
        (lambda: agent.tell(2, np.nan), "reward must be finite"),
        (lambda: agent.tell(2, 1e39), "reward must be finite in float32"),
        (lambda: agent.tell(2, [1.0, 2.0]), "reward has shape"),
        (lambda: agent.tell(2, None), "reward must be numbers"),
        (lambda: agent.ask([np.inf]), "stimulus must be finite"),
        (lambda: agent.ask(["1"]), "stimulus must be numbers"),
        (lambda: agent.ask([[0.0]]), r"stimulus has shape \(1, 1\), expected \(1,\)"),
        (lambda: agent.log, "log=True"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    chex.assert_trees_all_equal(agent.state, before)
    assert agent.pending == [2]
    assert agent.ask([0.0])[0] == 3


def test_responses_stay_within_bounds_that_float32_cannot_hold():
    agent = Agent(tree.Config.create(1, [0.7], [1.1]))  # 0.7 rounds down, and 1.1 up
    responses = []
    for sign in 1, -1:
        for _ in range(600):
            ticket, y = agent.ask([0.0])
            agent.tell(ticket, sign * y[0])
            responses.append(float(y[0]))
    assert 0.7 <= min(responses) < 0.7001
    assert 1.0999 < max(responses) <= 1.1
