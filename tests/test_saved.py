"""Files that any release wrote open whole, and give the answers that they gave.

`python -m tests.test_saved` writes the present format's folder, with those answers. It replaces no file.
"""

import functools
import json
import re
import subprocess
import sys
from pathlib import Path

import chex
import flax.linen as nn
import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxrl_tree
from jaxrl_tree import Agent, EpisodicAgent, Pilot, context, dhp, episodes, store, sweep, tree
from jaxrl_tree.baselines import filters
from jaxrl_tree.context import control

SAVED = Path(__file__).parent / "saved"
VERSIONS = pytest.mark.parametrize("version", range(1, store.VERSION + 1))
KEY = jax.random.key(0)

TREES = {
    "tree": tree.Config.create(1, [-2.0], [2.0], depth=2),
    "tree-paper": tree.Config.paper(1, [-2.0], [2.0], depth=2),
}
TASK = tree.Task(
    lambda key, step: 2 * (jax.random.uniform(key, (1,)),),
    lambda key, x, y: jnp.exp(-20 * (y[0] - x[0]) ** 2),
)
WIDE = tree.Config.create(2, [-2.0, -1.0], [2.0, 3.0], depth=3)
BOWL = tree.Task(
    lambda key, step: 2 * (jax.random.uniform(key, (2,)),),
    lambda key, x, y: -((y - jnp.sin(4 * x)) ** 2).sum(),
)
DHP = dhp.Config.create(discount=1.0, hidden=())
MOMENTUM = dhp.Config.paper(hidden=(3,), num_steps=40, batch=4, optimiser=lambda rate: optax.sgd(rate, 0.9))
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
# What only the default rule of versions 1 and 2 had, or had in other units.
RETIRED = (
    r"\.(records|experts)\.(error|retirements|path|evolution_path)$|\.unexplained$|\.scale\.surprise$"
    r"|\.rule\.(entropy|temperature|outlier|learning_rate|probation|period)$"
)
XS = jnp.linspace(0.5, 1.5, 30)
GRID = jnp.linspace(0.03, 0.97, 9)
SETTINGS = {"rate": [0.1, 0.5], "mode": ["sin", "cos"]}
BASELINES = "sgd", "adam", "gauss_newton", "ekf"


def trained_tree(name):
    return {name: tree.train(TREES[name], KEY, TASK, 3000)[0]}


def tree_answers(config, state, xs):
    def at(x):
        return {
            "greedy": tree.greedy(config, state, x),
            "coarse": tree.greedy(config, state, x, depth=1),
            "novelty": tree.novelty(config, state, x),
        }

    return jax.vmap(at)(xs) | {"leaves": state.leaves, "step": state.step}


def paper_answers(state):
    config = TREES["tree-paper"]
    return tree_answers(config, state, GRID[:, None]) | {
        "density": tree.log_prob(config, state, [0.4], [0.45]),
        "onward": tree.run(config, state, KEY, TASK, 20)[1].response,
    }


def mixed(name):
    """The package's types inside a user's containers, and a batch of trees."""
    states, history = jax.vmap(lambda key: tree.train(WIDE, key, BOWL, 6000, record=tree.Record(2000)))(
        jax.random.split(KEY)
    )
    log = tree.Log.create(GRID[:, None], GRID[:, None], GRID, GRID)
    return {name: {"runs": [WIDE, states], "it's [odd]": (history, log), "paper": TREES["tree-paper"]}}


def mixed_answers(saved):
    (config, states), (history, log) = saved["runs"], saved["it's [odd]"]
    xs = jnp.stack([GRID, GRID[::-1] ** 2], 1)
    answers = jax.vmap(lambda state: tree_answers(config, state, xs))(states)
    return answers | {"history": history.reward, "log": log.log_prob, "high": saved["paper"].high}


def trained_context(name):
    state = context.train(CONTEXTS[name], KEY, FAMILY)[0]
    belief = context.track(state.discerner, context.prior(state.discerner), XS, 2.5 * XS)[0]
    return {name: state, f"{name}-discerner": state.discerner, f"{name}-belief": belief}


def context_answers(name, state, belief, discerner):
    ys = jnp.where(jnp.arange(30) < 10, 2.5, 1.2) * XS
    return {
        "guesses": context.track(discerner, belief, XS, ys)[1],
        "onward": context.update(CONTEXTS[name], state, KEY, FAMILY)[1].error,
    }


def network_family(key):
    """Fixed weights of equal shapes: two bound by `from_flax`, and two closed over."""
    network = nn.Sequential([nn.Dense(2), jnp.tanh, nn.Dense(2)])
    inner, params = context.from_flax(network, network.init(key, jnp.zeros(2)), lambda path: "bias" in path)
    stretch, shift = np.array([2.0, 3.0]), jax.random.normal(key, (2,))
    return context.Family(
        jax.tree_util.Partial(lambda inner, p, x: inner(p, stretch * x) + shift, inner),
        lambda key: dict(zip(params, jax.random.normal(key, (2, 2)), strict=True)),
        lambda key: jax.random.normal(key, (2,)),
        noise=0.1,
    )


def baselines(name):
    family, saved = network_family(KEY), {}
    for kind in BASELINES:
        discerner = getattr(filters, kind)(KEY, family)
        xs = jnp.stack([XS, -XS], 1)
        saved[kind] = discerner, context.track(discerner, context.prior(discerner), xs, jnp.sin(xs))[0]
    return {name: saved}


def baseline_answers(saved):
    beliefs = {kind: context.observe(*saved[kind], jnp.ones(2), jnp.zeros(2))[0] for kind in BASELINES}
    return {kind: jnp.stack(list(belief.params.values())) for kind, belief in beliefs.items()}


def dhp_answers(config, state):
    s = jnp.array([0.7])
    onward = dhp.update(config, state, KEY, PROBLEM)[0]
    return {
        "policy": dhp.policy(config, state, PROBLEM, s),
        "costate": dhp.costate(config, state, PROBLEM, s),
        "onward": dhp.policy(config, onward, PROBLEM, s),
    }


def trained_controller(name):
    """The files have a trained discerner, and this is the `like` of the defaults, which has none."""
    controller = control.train(control.Config.create(), KEY, PLANT)[0]
    return {name: controller, f"{name}-estimate": control.start(controller, PLANT, jnp.ones(1))}


def controller_answers(controller, estimate):
    action = control.act(controller, PLANT, estimate)
    estimate = control.observe(controller, PLANT, estimate, action, 1 + 0.12 * action)
    return {"action": action, "guess": estimate.belief.params, "state": estimate.flat}


KINDS = {
    "tree": (trained_tree, lambda state: tree_answers(TREES["tree"], state, GRID[:, None])),
    "tree-paper": (trained_tree, paper_answers),
    "mixed": (mixed, mixed_answers),
    **{name: (trained_context, lambda *saved, name=name: context_answers(name, *saved)) for name in CONTEXTS},
    "baselines": (baselines, baseline_answers),
    "dhp": (lambda name: {name: dhp.train(DHP, KEY, PROBLEM)[0]}, lambda state: dhp_answers(DHP, state)),
    "dhp-halfway": (
        lambda name: {name: dhp.run(MOMENTUM, dhp.init(MOMENTUM, KEY, PROBLEM), KEY, PROBLEM, 10)[0]},
        lambda state: dhp_answers(MOMENTUM, state),
    ),
    "controller": (trained_controller, controller_answers),
}


FRUGAL = tree.Config.frugal(1, [-2.0], [2.0], depth=0, start=[0.5])


def frugal_answers(config, state):
    best = jax.lax.map(lambda x: tree.greedy(config, state, x), GRID[:, None])
    return {"greedy": best, "reward": tree.expected_reward(config, state, [0.4], [0.45]).mean}


@pytest.mark.parametrize("version", range(4, store.VERSION + 1))
def test_a_frugal_tree_opens_and_gives_the_answers_that_it_gave(version):
    expected = json.loads((SAVED / str(version) / "frugal.json").read_text())
    for name, found in frugal_answers(*jaxrl_tree.load(path(version, "frugal"))).items():
        np.testing.assert_allclose(found, expected[name], atol=0.02)


def learned_answers(discerner):
    return vars(context.forecasts(discerner, context.prior(discerner), {"time": GRID}, 2 * GRID))


@pytest.mark.parametrize("version", range(5, store.VERSION + 1))
def test_a_learned_discerner_opens_with_no_like_and_gives_the_answers_that_it_gave(version):
    expected = json.loads((SAVED / str(version) / "learned.json").read_text())
    for name, found in learned_answers(jaxrl_tree.load(path(version, "learned"))).items():
        np.testing.assert_allclose(found, expected[name], atol=1e-3)


@VERSIONS
def test_a_saved_beliefs_covariance_is_the_one_that_its_state_gives(version):
    _, belief, discerner = opened(version, "context").values()
    for rule, held, x, y in [
        (discerner, belief, 1.0, np.nan),
        (*opened(version, "baselines")["baselines"]["ekf"], np.ones(2), [np.nan] * 2),
    ]:
        np.testing.assert_allclose(
            held.covariance, context.observe(rule, held, x, y)[0].covariance, rtol=1e-3, atol=1e-12
        )


SENSED = PLANT.replace(measure=lambda s: 2 * s[0])
SMALL = episodes.Config.create(capacity=250, depth=1, rounds=1)
LINE = episodes.Environment(
    lambda key: 2 * (jax.random.normal(key, (1,)),),
    lambda key, x, u: (x + u, x + u, -x @ x, False),
    [-1.0],
    [1.0],
    5,
)


def later_answers(version):
    pilot, (config, state) = (
        Pilot.load(path(version, "pilot"), SENSED),
        jaxrl_tree.load(path(version, "episodes")),
    )
    agent = EpisodicAgent.load(path(version, "episodic"), gymnasium.make("Pendulum-v1"))
    return {
        "pilot": pilot.step(1.7).tolist(),
        "episodes": episodes.run(config, state, KEY, LINE, 3)[1].reward.tolist(),
        "episodic": agent.act([1.0, 0.0, 0.5]).tolist(),
    }


@pytest.mark.parametrize("version", range(5, store.VERSION + 1))
def test_a_pilot_and_episodic_learners_open_and_give_the_answers_that_they_gave(version):
    expected = json.loads((SAVED / str(version) / "later.json").read_text())
    for name, found in later_answers(version).items():
        np.testing.assert_allclose(found, expected[name], atol=2e-3)


def walk(key, rate, mode):
    return {"end": getattr(jnp, mode)(rate) + jax.random.normal(key), "path": rate * jnp.arange(3.0)}


def path(version, name):
    return SAVED / str(version) / f"{name}.safetensors"


@functools.cache
def opened(version, kind):
    likes = jax.eval_shape(lambda: KINDS[kind][0](kind))
    return {name: jaxrl_tree.load(path(version, name), like) for name, like in likes.items()}


def answers(version, kind):
    found = KINDS[kind][1](*opened(version, kind).values())
    return {name: np.asarray(value).tolist() for name, value in found.items()}


@VERSIONS
@pytest.mark.parametrize("kind", KINDS)
def test_files_open_whole_and_give_the_answers_that_they_gave(version, kind):
    for name, value in opened(version, kind).items():
        held = np.concatenate([x.ravel() for x in store.flatten(value).values()])
        lost = [
            field for field, x in store.read(path(version, name))[0].items() if not np.isin(x, held).all()
        ]
        assert not [field for field in lost if version > 2 or not re.search(RETIRED, field)]
    expected, found = (
        json.loads((SAVED / str(version) / "answers.json").read_text())[kind],
        answers(version, kind),
    )
    assert found.keys() == expected.keys()
    for name, values in expected.items():
        # A coarse node weighs its experts by how often they respond, which changed with the default rule.
        loose = name == "coarse" and version < 3 and kind != "tree-paper"
        if loose and kind == "mixed":  # trees so young that any expert may yet lead
            continue
        # An update past the end of training once had a rate of 0.
        margin = 0.15 if loose else 0.02 if (name, kind) == ("onward", "dhp") and version < 4 else 1e-4
        np.testing.assert_allclose(found[name], values, rtol=1e-3, atol=margin, err_msg=name)


@VERSIONS
@pytest.mark.parametrize(
    "name",
    "tree tree-paper dhp dhp-halfway context-belief context-paper-belief controller-estimate".split(),  # noqa: SIM905
)
def test_a_file_with_no_function_of_the_users_needs_no_like(version, name):
    kind = name if name in KINDS else name.rpartition("-")[0]
    chex.assert_trees_all_equal(
        jaxrl_tree.load(path(version, name)), opened(version, kind)[name], strict=True
    )


@VERSIONS
def test_the_packages_types_are_rebuilt_inside_a_users_containers(version):
    found = mixed_answers(jaxrl_tree.load(path(version, "mixed")))
    assert {name: np.asarray(x).tolist() for name, x in found.items()} == answers(version, "mixed")


@VERSIONS
@pytest.mark.parametrize("name", ["context-discerner", "controller", "baselines"])
def test_a_file_with_a_model_asks_for_like(version, name):
    with pytest.raises(ValueError, match="needs like="):
        jaxrl_tree.load(path(version, name))


@VERSIONS
def test_a_tree_goes_on_learning_without_starting_again(version):
    config, _ = jaxrl_tree.load(path(version, "mixed"))["runs"]
    chex.assert_trees_all_close(config.rule, WIDE.rule, rtol=1e-5)
    before = jaxrl_tree.load(path(version, "tree"))
    after, history = tree.run(TREES["tree"], before, KEY, TASK, 3000)
    assert history.reward[:300].mean() > 0.9 and history.reward[-300:].mean() > 0.97
    assert history.leaves.min() >= before.leaves - 1 and after.step == 6000


@VERSIONS
def test_an_agent_keeps_its_tickets_and_log_and_goes_on(version):
    agent = Agent.load(path(version, "agent"))
    first = agent.pending[0]
    assert (agent.pending, agent.expired, agent.state.step) == (
        [first, first + 1],
        1,
        3001,
    )
    assert agent.log.reward.tolist() == [0.25]
    assert version > 3 or first == 2
    agent.tell(first, 0.9)
    assert agent.ask([0.5])[0] != first + 1 and agent.state.step == 3002
    assert tree.greedy(agent.config, agent.state, [0.7])[0] == pytest.approx(0.7, abs=0.05)
    with pytest.raises(ValueError, match=r"open it with Agent\.load"):
        jaxrl_tree.load(path(version, "agent"))


@VERSIONS
def test_a_sweep_opens_without_its_function(version):
    folder, expected = SAVED / str(version) / "sweep", sweep.run(walk, 2, SETTINGS, progress=False)
    bare, shaped = sweep.load(folder), sweep.load(folder, like=walk(KEY, 0.1, "sin"))
    assert bare.axes == shaped.axes == expected.axes
    chex.assert_trees_all_close(shaped.values, expected.values, atol=1e-6)
    chex.assert_trees_all_equal(jax.tree.leaves(bare.values), jax.tree.leaves(shaped.values))


@VERSIONS
def test_a_controller_loads_in_a_fresh_process(version):
    script = f"""
import jaxrl_tree
from tests.test_saved import KEY, PLANT, control, jnp

like = control.init(control.Config.create(), KEY, PLANT).controller
controller = jaxrl_tree.load({str(path(version, "controller"))!r}, like)
print(control.act(controller, PLANT, control.start(controller, PLANT, jnp.ones(1)))[0])
"""
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=SAVED.parents[1])
    expected = json.loads((SAVED / str(version) / "answers.json").read_text())["controller"]["action"]
    assert [float(printed)] == pytest.approx(expected, rel=1e-3)


def write(version):
    for kind, (make, _) in KINDS.items():
        if not path(version, kind).exists():
            for name, value in make(kind).items():
                jaxrl_tree.save(path(version, name), value)
    if not path(version, "frugal").exists():
        jaxrl_tree.save(path(version, "frugal"), saved := (FRUGAL, tree.train(FRUGAL, KEY, TASK, 200)[0]))
        found = {name: x.tolist() for name, x in frugal_answers(*saved).items()}
        (SAVED / str(version) / "frugal.json").write_text(json.dumps(found) + "\n")
    if not path(version, "learned").exists():
        units = {i: ({"time": GRID}, slope * GRID) for i, slope in enumerate(np.linspace(1, 3, 100))}
        jaxrl_tree.save(path(version, "learned"), discerner := context.learn(KEY, units))
        found = {name: x.tolist() for name, x in learned_answers(discerner).items()}
        (SAVED / str(version) / "learned.json").write_text(json.dumps(found) + "\n")
    if not path(version, "pilot").exists():
        pilot = Pilot(control.train(control.Config.create(policy=DHP), KEY, SENSED)[0], SENSED)
        pilot.step(2.0)
        pilot.save(path(version, "pilot"))
        jaxrl_tree.save(path(version, "episodes"), (SMALL, episodes.train(SMALL, KEY, LINE, 1100)[0]))
        episodic = EpisodicAgent(gymnasium.make("Pendulum-v1"), config=SMALL)
        episodic.learn(1110)
        episodic.save(path(version, "episodic"))
        (SAVED / str(version) / "later.json").write_text(json.dumps(later_answers(version)) + "\n")
    if not path(version, "agent").exists():
        agent = Agent(TREES["tree"], seed=1, state=opened(version, "tree")["tree"], max_pending=3, log=True)
        tickets = [agent.ask([x])[0] for x in (0.1, 0.2, 0.3, 0.4)]
        agent.tell(tickets[1], 0.25)
        agent.save(path(version, "agent"))
    if not (folder := SAVED / str(version) / "sweep").exists():
        sweep.run(walk, 2, SETTINGS, folder=folder, chunk=4)
    if not (file := SAVED / str(version) / "answers.json").exists():
        file.write_text(json.dumps({kind: answers(version, kind) for kind in KINDS}) + "\n")


if __name__ == "__main__":
    write(store.VERSION)
