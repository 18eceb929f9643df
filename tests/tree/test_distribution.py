import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import integrate, stats

from jaxrl_tree import tree
from jaxrl_tree.core.gaussian import Gaussian
from jaxrl_tree.core.xla.table import Table
from jaxrl_tree.tasks import bandits
from jaxrl_tree.tree import learner, units
from jaxrl_tree.tree.driver import driver
from tests import conftest, seeds

KEY = seeds.key(0)
RULES = pytest.mark.parametrize("rule", conftest.RULES)
log_probs = jax.vmap(tree.log_prob, (None, None, None, 0))


@RULES
@pytest.mark.parametrize("x", [-0.7, 0.1, 1.4])
def test_the_density_integrates_to_one_and_matches_scipy_and_the_draws(sine, rule, x):
    config, state, _ = sine(rule)
    x, grid = jnp.array([x]), np.linspace(-12, 12, 40_001)
    density = np.exp(log_probs(config, state, x, grid[:, None]))
    assert integrate.trapezoid(density, grid) == pytest.approx(1, abs=1e-3)

    weights, means, covariances = jax.device_get(jax.tree.leaves(tree.mixture(config, state, x)))
    parts = stats.norm(means[:, 0], np.sqrt(covariances[:, 0, 0]))
    np.testing.assert_allclose(density[::20], parts.pdf(grid[::20, None]) @ weights, rtol=1e-3, atol=1e-5)
    decisions = jax.vmap(tree.act, (None, None, 0, None))(config, state, jax.random.split(KEY, 4000), x)
    assert (
        stats.kstest(np.asarray(decisions.raw[:, 0]), lambda y: parts.cdf(y[:, None]) @ weights).pvalue > 1e-3
    )
    np.testing.assert_allclose(np.exp(decisions.log_prob), parts.pdf(decisions.raw) @ weights, rtol=1e-3)
    np.testing.assert_array_equal(decisions.response, np.clip(decisions.raw, -1.5, 1.5))


def test_halting_fathers_respond_as_often_as_the_mixture_says(sine):
    config, state, _ = sine("paper")
    drive, x = driver(config.rule.replace(halt_margin=jnp.array(-0.5))), jnp.array([0.3])  # so that many halt
    nodes = jax.vmap(lambda key: drive.visit(state.nodes, x, key).index)(jax.random.split(KEY, 20_000))
    weights = np.exp(jax.jit(drive.candidates)(state.nodes, x, None).log_weight)
    assert weights[np.asarray(state.nodes.branches.links.fields.child) > 0].sum() > 0.2
    np.testing.assert_allclose(np.bincount(nodes, minlength=len(weights)) / 20_000, weights, atol=0.012)


@RULES
def test_the_density_is_in_the_users_units(sine, rule):
    config, state, _ = sine(rule)
    wide = config.replace(low=100 * config.low + 7, high=100 * config.high + 7)
    lower = tree.log_prob(config, state, [0.5], [1.0]) - tree.log_prob(
        wide, state.replace(responses=wide.units), [0.5], [107.0]
    )
    assert lower == pytest.approx(4.6052, abs=1e-3)


def test_far_from_two_equal_leaves_the_nearer_takes_all():
    config = tree.Config.paper(1, [-1.0], [1.0], depth=1, halt_margin=100.0)
    nodes = tree.init(config).nodes
    means, factors = jnp.array([[0.0, 0.0], [-1.0, -2.0], [1.0, 2.0]]), jnp.tile(0.1 * jnp.eye(2), (3, 1, 1))
    branches = jax.jit(lambda b: b.split(jnp.int32(0), jnp.asarray(True))[0])(nodes.branches)
    rows = nodes.rows.fields
    rows = Table.of(rows.replace(node=rows.node.replace(joint=Gaussian(means, factors))))
    drive, nodes = driver(config.rule), nodes.replace(branches=branches, rows=rows)
    candidates, far = (
        jax.jit(lambda x: jnp.exp(drive.candidates(nodes, x, None).log_weight)),
        jnp.array([50.0]),
    )
    np.testing.assert_allclose(candidates(far), [0, 0, 1], atol=2e-2)
    assert drive.visit(nodes, far).policy.responses.mean.item() == pytest.approx(2)
    np.testing.assert_allclose(candidates(jnp.zeros(1)), [0, 0.5, 0.5], atol=2e-2)


@pytest.mark.parametrize("rule", ["create", "paper"])
def test_deeper_responses_are_finer(sine, rule):
    config, state, _ = sine(rule)
    xs = np.linspace(-1, 1, 200)[:, None]
    root, middle, whole = (
        np.asarray(jax.vmap(lambda x, d=d: tree.greedy(config, state, x, depth=d))(xs)) for d in (0, 3, None)
    )
    errors = [np.abs(y - np.sin(np.pi * xs)).mean() for y in (root, middle, whole)]
    assert errors[0] > 2 * errors[1] > 2 * errors[2]
    assert np.polyfit(xs[:, 0], root[:, 0], 1)[0] == pytest.approx(
        3 / np.pi, abs=0.3
    )  # the regression of a sine


@RULES
def test_the_joint_density_integrates_to_one(sine, rule):
    config, state, _ = sine(rule)
    x, y = np.linspace(-3, 3, 61), np.linspace(-3, 3, 61)
    at = jax.vmap(
        jax.vmap(lambda x, y: tree.joint_log_prob(config, state, x[None], y[None], depth=1), (None, 0)),
        (0, None),
    )
    assert integrate.trapezoid(integrate.trapezoid(np.exp(at(x, y)), y), x) == pytest.approx(1, abs=0.01)


@RULES
def test_novelty_grows_away_from_what_was_seen(sine, rule):
    config, state, history = sine(rule)
    novelty = jax.vmap(tree.novelty, (None, None, 0))
    assert np.quantile(novelty(config, state, history.stimulus[:500]), 0.95) < 2
    assert (
        4
        < tree.novelty(config, state, [3.0])
        < tree.novelty(config, state, [1e3])
        < tree.novelty(config, state, [np.nan])
    )


@RULES
def test_the_summary_lists_every_node(sine, rule):
    config, state, _ = sine(rule)
    head, *lines = tree.summary(config, state, max_lines=1000).splitlines()
    assert f"{state.leaves} of {2**config.depth} leaves" in head
    assert len(lines) == 2 * state.leaves - 1
    assert sum(float(line.split()[1][:-1]) for line in lines if "near" in line) == pytest.approx(100, abs=2)
    assert tree.solutions(config, state, [0.25]).responses[0, 0] == pytest.approx(0.5**0.5, abs=0.06)


def test_the_arm_has_both_elbows():
    arm, config = bandits.make("arm", KEY), tree.Config.create(2, [-1.5, -1.5], [1.5, 1.5])
    elbow, both = np.arccos(2 * 0.6**2 - 1) * 1.5 / np.pi, 0  # by the law of cosines, for the target (0.6, 0)
    for seed in range(8):
        state, _ = tree.train(config, seeds.key(seed), arm.task, 20_000)
        solutions = jax.device_get(tree.solutions(config, state, [0.0, 0.0]))
        found = sorted(solutions.responses[solutions.found].tolist())
        both += len(found) == 2 and np.allclose(found, [[-elbow / 2, elbow], [elbow / 2, -elbow]], atol=0.05)
    assert both >= 6

    mixture, raw = (
        jax.device_get(tree.mixture(config, state, [0.3, 0.1])),
        tree.act(config, state, KEY, [0.3, 0.1]).raw,
    )
    parts = zip(mixture.weights, mixture.means, mixture.covariances, strict=True)
    rebuilt = sum(w * stats.multivariate_normal(m, c).pdf(raw) for w, m, c in parts)
    assert tree.log_prob(config, state, [0.3, 0.1], raw) == pytest.approx(np.log(rebuilt), abs=1e-4)


def test_standard_units_can_be_undone(sine):
    config, state, _ = sine()
    for value in -40.0, 0.3:
        x = learner.prepare(config, state, [value])[1]
        assert units.user_stimulus(state.stimuli, x)[0] == pytest.approx(value, rel=1e-4)
