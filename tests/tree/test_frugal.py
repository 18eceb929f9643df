"""The frugal rule: its equations against independent ones, and what it learns in few trials."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree
from matplotlib.figure import Figure
from sklearn.gaussian_process import GaussianProcessRegressor, kernels

import jaxrl_tree
from jaxrl_tree import plot, sweep, tree
from jaxrl_tree.baselines.gp import GaussianProcess
from jaxrl_tree.tree.frugal import memories, process
from jaxrl_tree.tree.frugal.extremes import Extremes
from jaxrl_tree.tree.frugal.memories import Memories
from jaxrl_tree.tree.frugal.process import SIZE, Data, Hyperparameters
from tests import seeds

KEY, USED = seeds.key(), 40
CONFIG = tree.Config.frugal(1, [-1.5], [1.5], depth=4)


@pytest.fixture
def leaf():
    """Some data and hyperparameters, in float64."""
    rng = seeds.rng()
    with jax.enable_x64():
        points = rng.uniform(-1, 1, (SIZE, 3))
        rewards = 5 + np.sin(3 * points[:, 0] - points[:, 2]) + rng.normal(0, 0.1, SIZE)
        weights = rng.integers(1, 4, SIZE) * (np.arange(SIZE) < USED)
        theta = Hyperparameters(jnp.log(jnp.array([0.5, 3, 0.8])), jnp.array([[0.4, -0.1]]), jnp.array(-1.5))
        yield theta, Data(jnp.asarray(points), jnp.asarray(rewards), jnp.asarray(weights, float))


def posterior(theta, data):
    return process.condition(theta, data, process.factorise(theta, data))


def test_the_posterior_is_scikit_learns(leaf):
    theta, data = leaf
    ours, u, noise = posterior(theta, data), np.asarray(theta.embed(data.points)), np.exp(2 * theta.noise)

    def theirs(rows, weights):
        model = GaussianProcessRegressor(
            kernels.RationalQuadratic(1, 8), alpha=noise / weights + 1e-4, optimizer=None
        )
        return model.fit(u[:rows], (data.rewards[:rows] - ours.mean) / ours.amplitude).predict(u[-9:], True)

    weights = np.asarray(data.weights[:USED])
    np.testing.assert_allclose(ours.predict(data.points[-9:]), theirs(USED, weights), atol=1e-5)
    pending = data.points[USED : USED + 5].at[3:].set(jnp.nan)
    narrowed = theirs(USED + 3, np.append(weights, np.ones(3)))[1]
    np.testing.assert_allclose(ours.predict(data.points[-9:], pending)[1], narrowed, atol=2e-3)


def test_a_new_row_gives_the_factor_of_all(leaf):
    theta, data = leaf
    fewer = process.factorise(theta, data.replace(weights=data.weights.at[USED - 1].set(0)))
    np.testing.assert_allclose(
        process.extend(fewer, theta, data, USED - 1), process.factorise(theta, data), atol=1e-8
    )


def test_the_gradient_is_that_of_the_loss(leaf):
    theta, data = leaf
    flat, nest = ravel_pytree(theta)
    loss = jax.jit(lambda flat: process.loss(data, posterior(nest(flat), data)))
    expected = [(loss(flat + step) - loss(flat - step)) / 2e-5 for step in 1e-5 * np.eye(len(flat))]
    np.testing.assert_allclose(
        ravel_pytree(process.gradient(data, posterior(theta, data)))[0], expected, rtol=1e-4
    )


def test_merging_keeps_the_sums_and_stale_memories_go_first():
    rng = seeds.rng()
    counts = jnp.asarray(rng.integers(1, 9, SIZE), float)
    full = Memories(
        jnp.asarray(rng.normal(size=(SIZE, 3))), jnp.asarray(rng.normal(size=SIZE)), counts, 0 * counts + 1
    )
    thin = jax.jit(lambda staleness: memories.thin(full, full.points, staleness, Extremes.blank().limits)[0])
    merged, dropped = thin(jnp.zeros(SIZE)), thin(jnp.arange(SIZE, dtype=float))
    assert merged.held == dropped.held == SIZE - memories.SPARE
    for name in "points", "rewards":
        np.testing.assert_allclose(
            merged.counts @ getattr(merged, name), counts @ getattr(full, name), atol=1e-3
        )
    np.testing.assert_array_equal(dropped.rewards[: dropped.held], full.rewards[: dropped.held])


@pytest.mark.parametrize(("signs", "believed"), [((1, -1), False), ((-1, -1), True)])
def test_wild_rewards_are_doubted_unless_they_keep_to_one_side(signs, believed):
    rewards = seeds.rng().uniform(size=2000)
    rewards[100::100] = 100 * np.resize(signs, 19)
    seen = jax.lax.scan(
        lambda e, row: (e.observe(*row), None), Extremes.blank(), (rewards, jnp.arange(2000))
    )[0]
    assert (seen.limits[0] < -100) == believed and 1 < seen.limits[1] < 5


@jax.jit
def learn(key, flip=9999, glitches=0.0, noise=0.0, speed=0.0, stimuli=(0.0, 1.0), rewards=(0.0, 1.0)):
    """A sine in 600 trials. `stimuli` and `rewards` are each an offset and a unit."""

    def draw(key, step):
        x = jax.random.uniform(key, (1,), minval=-1)
        return stimuli[0] + stimuli[1] * x, jnp.where(step < flip, 1, -1) * jnp.sin(2 * x[0] + speed * step)

    def score(best, y):
        return jnp.exp(-((y[0] - best) ** 2) / 0.08)

    def reward(key, best, y):
        die, z = jax.random.uniform(key), jax.random.normal(jax.random.fold_in(key, 1))
        return rewards[0] + rewards[1] * jnp.where(
            die < glitches, 100 * jnp.sign(z), score(best, y) + noise * z
        )

    return tree.train(CONFIG, key, tree.Task(draw, reward, score), 600)


def run(key=KEY, **changes):
    plain = {
        "flip": 9999,
        "glitches": 0.0,
        "noise": 0.0,
        "speed": 0.0,
        "stimuli": (0.0, 1.0),
        "rewards": (0.0, 1.0),
    }
    return learn(key, **plain | changes)


@pytest.mark.parametrize(
    ("changes", "start", "least"),
    [
        ({}, 50, 0.95),
        ({"stimuli": (-3e4, 1e3), "rewards": (1e-9, 1e-12)}, 50, 0.95),
        ({"stimuli": (0.0, 1e-15), "rewards": (-1e22, 1e20)}, 50, 0.95),
        ({"noise": 0.2}, 200, 0.9),
        ({"glitches": 0.01}, 200, 0.9),
        ({"flip": 300}, 450, 0.8),
        ({"speed": 0.001}, 200, 0.9),
    ],
    ids=["plain", "tiny", "huge", "noise", "glitches", "flip", "drift"],
)
def test_it_learns_in_few_trials_in_any_units(changes, start, least):
    runs = [run(key, **changes) for key in jax.random.split(KEY, 4)]
    chex.assert_tree_all_finite([state for state, _ in runs])
    assert np.median([history.score[start:].mean() for _, history in runs]) > least


def test_its_intervals_hold_the_expected_reward():
    rng, inside = seeds.rng(), []
    ask = jax.jit(jax.vmap(tree.expected_reward, (None, None, 0, 0)))
    for key in jax.random.split(KEY, 4):
        x, miss = rng.uniform(-1, 1, (100, 1)), rng.normal(0, 0.15, (100, 1))
        found, truth = (
            ask(CONFIG, run(key, noise=0.1)[0], x, np.sin(2 * x) + miss),
            np.exp(-(miss[:, 0] ** 2) / 0.08),
        )
        inside.append((found.low < truth) & (truth < found.high))
        assert np.median(found.std) < 0.1
    assert np.mean(inside) > 0.85
    assert tree.expected_reward(CONFIG, tree.init(CONFIG), [0.0], [0.0]).high == np.inf


def test_it_is_saved_drawn_and_distilled_but_has_no_density(tmp_path):
    jaxrl_tree.save(tmp_path / "tree", (CONFIG, run()[0]))
    config, state = jaxrl_tree.load(tmp_path / "tree")
    axes = Figure().subplots(1, 3)
    plot.tree.policy(axes[0], config, state)
    plot.tree.expected_reward(axes[1], config, state, [0.25])
    plot.tree.ellipses(axes[2], config, state)
    x, y = axes[0].lines[0].get_data()
    assert np.median(np.abs(y - np.sin(2 * x))) < 0.03 and len(axes[2].lines) == state.leaves
    y, reward = axes[1].lines[0].get_data()
    assert y[np.argmax(reward)] == pytest.approx(np.sin(0.5), abs=0.05)
    assert tree.novelty(config, state, [0.3]) < 3 < tree.novelty(config, state, [9.0])
    for call in tree.log_prob, tree.joint_log_prob, lambda *given: tree.solutions(*given[:3]):
        with pytest.raises(ValueError, match="no density"):
            call(config, state, [0.0], [0.0])

    fast = tree.Config.create(1, [-1.5], [1.5])
    distilled = tree.distil(config, state, KEY, fast)
    for x in -0.6, 0.1, 0.8:
        assert tree.greedy(fast, distilled, [x])[0] == pytest.approx(np.sin(2 * x), abs=0.06)
    with pytest.raises(ValueError, match=r"only a tree from Config\.frugal"):
        tree.expected_reward(fast, distilled, [0.0], [0.0])


def test_seeds_run_under_vmap_and_in_a_sweep():
    """With no stimulus, one integer response, and one that is fixed."""
    config = tree.Config.frugal(0, [0, -1, 7], [9, 1, 7], depth=0, integer=[0])
    task = tree.Task(
        lambda key, step: (jnp.zeros(0), None),
        lambda key, _, y: -((y[0] - 6.2) ** 2) / 25 - (y[1] - 0.3) ** 2,
    )

    def responses(key):
        return tree.train(config, key, task, 40)[1].response

    batched = jax.jit(jax.vmap(responses))(jax.vmap(jax.random.key)(seeds.seed() + jnp.arange(2)))
    swept = sweep.run(responses, [seeds.seed(), seeds.seed() + 1], progress=False).values
    np.testing.assert_allclose(batched[:, :3], swept[:, :3], atol=1e-4)
    assert (batched[..., 0] % 1 == 0).all() and (batched[..., 2] == 7).all()
    np.testing.assert_allclose(np.median(batched[:, -10:], (0, 1)), [6, 0.3, 7], atol=0.1)


@pytest.mark.parametrize("thompson", [False, True])
def test_the_baseline_finds_a_ridge(thompson):
    rng, learner = seeds.rng(), GaussianProcess(1, 1, seeds.seed(), thompson=thompson, width=1)
    errors = []
    for x in rng.uniform(-1, 1, (50, 1)):
        errors.append((response := learner.ask(x))[0] - x[0] / 2)
        learner.tell(x, response, -(errors[-1] ** 2))
    assert np.abs(errors[-20:]).mean() < 0.1
