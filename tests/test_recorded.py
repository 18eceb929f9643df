"""Short runs of every learner give what they gave when they were recorded.

They are short because learning amplifies the rounding that differs between machines. After a change that is
meant to alter what is learned, `python -m tests.test_recorded NAME ...` records those runs again.
"""

import json
import sys
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxrl_tree import Agent, context, dhp, tasks, tree
from jaxrl_tree.baselines import filters
from jaxrl_tree.context import control
from jaxrl_tree.tasks import bandits, families

FOLDER = Path(__file__).parent / "recorded"
KEY = jax.random.key(3)


def bandit_run(rule, name, steps, **settings):
    bandit = bandits.make(name, KEY, steps)
    config = getattr(tree.Config, rule)(bandit.stimulus_dim, bandit.low, bandit.high, **settings)
    _, history = tree.train(config, KEY, bandit.task, steps, record=tree.Record(steps // 40))
    return {"response": history.response, "leaves": history.leaves}


def agent_run(rule, **settings):
    agent, waiting, responses = (
        Agent(getattr(tree.Config, rule)(1, [-1.0], [2.0], **settings), seed=3),
        [],
        [],
    )
    for step, x in enumerate(np.sin(np.arange(300.0))):
        ticket, y = agent.ask([x])
        waiting.append((ticket, -abs(y[0] - x**2)))
        responses.append(y)
        if len(waiting) > 3:
            agent.tell(*waiting.pop(step % 2))
    return {"response": responses[::10], "leaves": agent.state.leaves}


def dhp_run(make):
    config, problem = make(hidden=(4,), batch=8), tasks.cart_pole().fixed(tasks.TEXTBOOK_POLE)
    state, history = dhp.run(config, dhp.init(config, KEY, problem), KEY, problem, 20)
    return {
        "cost": history.cost,
        "critic": history.critic_loss,
        "policy": dhp.policy(config, state, problem, jnp.full(4, 0.1)),
    }


def tracked(discerner, family):
    stream = context.exam(KEY, family, 3, 25)
    ys = stream.ys.at[40].add(30.0).at[45, 0].set(jnp.nan).at[46].set(jnp.nan)
    trace = context.trace(discerner, context.prior(discerner), stream.xs, ys)[1]
    spread = {} if trace.std is None else {"std": trace.std[::4]}
    return {"guess": trace.params[::4], "outliers": trace.info.outlier.sum(), **spread}


def context_run(make):
    config, family = make(leaves=4, capacity=16, batch=2), families.mlp(KEY).replace(noise=0.05)
    state, history = context.run(config, context.init(config, KEY, family), KEY, family, 12)
    return {"error": history.error, "critic": history.critic_loss, **tracked(state.discerner, family)}


def filter_run(make, **settings):
    family = families.mlp(KEY).replace(noise=0.05)
    return tracked(make(KEY, family, **settings), family)


def control_run():
    plant = control.Plant(
        lambda gain, s, u: 0.9 * s + 0.1 * gain * u,
        lambda key: jax.random.uniform(key, (), minval=1, maxval=3),
        lambda s, u, _: s @ s + 0.1 * u @ u,
        lambda key: jax.random.normal(key, (1,)),
        action_dim=1,
        noise=0.02,
        dwell=10.0,
    )
    config = control.Config.create(
        policy=dhp.Config.create(num_steps=20, hidden=(4,), batch=8),
        discerner=context.Config.create(num_steps=5, leaves=0, batch=2),
    )
    pushes = jnp.sin(jnp.arange(30.0))[:, None]
    run = control.simulate(control.train(config, KEY, plant)[0], KEY, plant, 30, pushes=pushes)
    return {"action": run.action[:12], "guess": run.guess[:12]}


RUNS = {
    "tree": partial(bandit_run, "create", "sine", 400),
    "tree-arm": partial(bandit_run, "create", "arm", 400, period=1.0),
    "tree-pruned": partial(bandit_run, "create", "louder", 800),
    "tree-agent": partial(agent_run, "create"),
    "paper": partial(bandit_run, "paper", "switch", 600, period=10.0, prune_margin=0.2),
    "paper-agent": partial(agent_run, "paper", period=20.0),
    "dhp": partial(dhp_run, dhp.Config.create),
    "dhp-paper": partial(dhp_run, dhp.Config.paper),
    "context": partial(context_run, context.Config.create),
    "context-paper": partial(context_run, lambda batch, **_: context.Config.paper(batch=batch)),
    "ekf": partial(filter_run, filters.ekf, process=1e-3, threshold=8, patience=1, relative=0.03, pull=0.5),
    "gauss-newton": partial(filter_run, filters.gauss_newton),
    "control": control_run,
}


@pytest.mark.filterwarnings("ignore::jaxrl_tree.dhp.Idle")
@pytest.mark.parametrize("name", RUNS)
def test_a_run_is_as_recorded(name):
    recorded, found = json.loads((FOLDER / f"{name}.json").read_text()), RUNS[name]()
    assert found.keys() == recorded.keys()
    for field, values in recorded.items():
        np.testing.assert_allclose(found[field], values, rtol=5e-3, atol=2e-3, err_msg=field)


if __name__ == "__main__":
    for name in sys.argv[1:]:
        rounded = {field: np.round(np.array(x, float), 5).tolist() for field, x in RUNS[name]().items()}
        (FOLDER / f"{name}.json").write_text(json.dumps(rounded) + "\n")
