"""Logs of any policy, a safe start, and an agent that serves a rig."""

import jax
import numpy as np
import pandas as pd
import pytest

from experiments import kiln
from jaxrl_tree import Agent, stats, tree
from jaxrl_tree.tree import fitting
from tests import seeds

KEY = seeds.key()


def fitted(rule, log):
    config = getattr(tree.Config, rule)(1, kiln.LOW, kiln.HIGH)
    return config, tree.fit(config, tree.init(config), KEY, log)[0]


@pytest.mark.parametrize(
    ("rule", "log", "most"),
    [
        ("frugal", "spread 5", 1.2),
        ("frugal", "uniform", 1),
        ("frugal", "no spread", 10.5),
        ("frugal", "curved, spread 3", 10),
        ("create", "spread 5", 1.5),
        ("create", "curved, no spread", 10.8),
        ("paper", "spread 15", 2),
    ],
)
def test_a_sorted_log_without_densities_is_matched_or_improved_on(rule, log, most):
    best = kiln.LOGS[log][0]
    assert kiln.error(*fitted(rule, kiln.operators(seeds.seed(), *kiln.LOGS[log])), best) < most


def test_a_fitted_tree_goes_on_learning_from_where_it_is():
    config, state = fitted("create", kiln.operators(seeds.seed(), *kiln.LOGS["spread 5"]))
    errors = tree.run(config, state, KEY, kiln.task(kiln.straight), 3000)[1].score
    assert errors[:500].mean() < 6 and errors[-500:].mean() < 3


def test_a_longer_log_is_not_compiled_again():
    programs = set()
    for rows in 300, 301, 3000:
        assert fitted("frugal", kiln.operators(0, kiln.straight, rows, 5))[1].step == rows
        programs.add(fitting._replay._cache_size())
    assert len(programs) == 1
    with pytest.raises(ValueError, match="none of the log's 3 rows"):
        fitted("frugal", tree.Log.create(np.ones((3, 1)), np.ones((3, 1)), np.full(3, np.nan)))


@pytest.mark.parametrize("spread", [0.0, None])
def test_a_log_too_large_to_model_is_imitated_if_narrow_and_replayed_if_wide(spread):
    rng, config = seeds.rng(), tree.Config.create(17, [-1.5], [1.5], depth=1)
    x = rng.uniform(-1, 1, (4000, 17))
    best = 0.6 * x[:, :1] - 0.4 * x[:, 5:6]
    y = rng.uniform(-1.5, 1.5, (4000, 1)) if spread is None else best
    state, _ = tree.fit(config, tree.init(config), KEY, tree.Log.create(x, y, -((y - best)[:, 0] ** 2)))
    assert np.abs(jax.vmap(tree.greedy, (None, None, 0))(config, state, x) - best).mean() < 0.15


@pytest.mark.parametrize("rule", ["frugal", "create"])
def test_no_trial_strays_further_than_max_step_and_the_optimum_is_found(rule):
    config = getattr(tree.Config, rule)(1, kiln.LOW, kiln.HIGH, start=[1035], max_step=7.5, depth=2)
    agent, rng, errors = Agent(config, seeds.seed()), seeds.rng(), []
    assert agent.greedy([15]) == pytest.approx(1035)
    for moisture in rng.uniform(14.9, 15.1, (500, 1)):
        known, (ticket, temperature) = agent.greedy(moisture), agent.ask(moisture)
        assert abs(temperature - known) <= 7.501
        errors.append(abs(temperature[0] - kiln.straight(moisture[0])))
        agent.tell(ticket, rng.normal() - errors[-1])
    assert max(errors) < 25 and np.mean(errors[-50:]) < 2.5


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"start": [2.0]}, "start must be an allowed response"),
        ({"max_step": 0}, "max_step must be finite and positive"),
        ({"max_step": 0.5, "integer": [0]}, "at least 1 for an integer"),
        ({"integer": True}, "integer must list the places"),
        ({"integer": [0], "high": [1.5]}, "must be whole"),
        ({"stimulus_dim": 17}, "frugal tree must be a Python integer from 0 to 16"),
    ],
)
def test_bad_settings_are_refused_by_name(settings, message):
    with pytest.raises(ValueError, match=message):
        tree.Config.frugal(**{"stimulus_dim": 1, "low": [0.0], "high": [1.0]} | settings)


def test_the_default_rule_serves_integers_with_no_stimulus_within_each_decisions_bounds():
    agent = Agent(tree.Config.create(0, [0, 5], [9, 5], integer=[0], exploration=0, depth=1), log=True)
    for step in range(1500):
        ticket, (count, fixed) = agent.ask(high=[2.5, 5]) if step % 5 == 0 else agent.ask()
        assert count in range(3 if step % 5 == 0 else 10) and fixed == 5
        agent.tell(ticket, -abs(count - 7))
    assert agent.greedy().tolist() == [7, 5]
    with pytest.raises(ValueError, match="leave no response"):
        agent.ask(low=[2.2, 5], high=[2.8, 5])
    with pytest.raises(ValueError, match="needs its density"):
        stats.off_policy_value(agent.config, agent.state, agent.log)


def test_a_frugal_agent_learns_from_a_frame_and_serves_batches(tmp_path):
    rng, now = seeds.rng(), 1.8e9

    def loads(count):
        return pd.DataFrame(
            {"clay": rng.choice(["red", "blue"], count), "time": now + rng.uniform(0, 60, count)}
        )

    def best(table):
        return (950 + 80 * (table.clay == "red") + (table.time - now)).to_numpy(float)

    table, agent = loads(400), Agent(tree.Config.frugal(2, kiln.LOW, kiln.HIGH, depth=2), seeds.seed())
    chosen = rng.normal(best(table) + 10, 8)
    table.loc[3, "time"], chosen[5] = np.nan, np.nan
    agent.fit(table, chosen, -abs(chosen - best(table.fillna({"time": now}))))
    assert (agent.state.step, agent.state.skipped) == (400, 1)
    agent.save(tmp_path / "agent")
    agent = Agent.load(tmp_path / "agent")
    assert agent.greedy({"time": now + 50, "clay": "red"})[0] == pytest.approx(1080, abs=4)
    assert agent.expected_reward({"time": now + 50, "clay": "red"}, [1090]).mean == pytest.approx(-10, abs=3)

    tickets, responses = agent.ask_batch(6 * [{"time": now + 30, "clay": "blue"}], low=[985])

    assert responses.min() >= 985 and agent.pending == tickets.tolist()
    for call, message in [
        (lambda: agent.tell_batch(tickets, [0, 0, np.nan, 0, 0, 0]), "in row 2"),
        (lambda: agent.tell_batch([tickets[0], 5], [0, 0]), "ticket 5 in row 1 is unknown"),
        (lambda: agent.tell_batch(tickets[[0, 1, 0]], [0, 0, 0]), "in row 2 is in an earlier row"),
        (lambda: agent.ask_batch(loads(3).assign(time=[now, np.inf, now])), "in row 1"),
        (lambda: agent.ask_batch(loads(3).assign(clay=["new", "red", 4])), "'clay' in row 2"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    assert agent.pending == tickets.tolist() and agent.state.step == 400
    agent.tell_batch(tickets, 980 - responses[:, 0])
    assert not agent.pending and agent.state.step == 406

    cold = Agent(agent.config, seeds.seed())
    for least in 2, 0:  # with no model, and then with one
        tickets, responses = cold.ask_batch(np.zeros((4, 2)))
        assert np.diff(np.sort(responses[:, 0])).min() > least
        cold.tell_batch(tickets, np.sin(responses[:, 0] / 20))
