import re

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxrl_tree import Record, tree
from jaxrl_tree.core.xla import fusion
from jaxrl_tree.tasks import bandits
from jaxrl_tree.tree.distribution import gaussians
from tests import seeds

KEYS = jax.random.split(seeds.key(0), 8)


@pytest.mark.fusion
def test_a_task_may_sort_call_lapack_and_close_over_vmapped_values(capsys):
    def learn(key, goal, rate):
        def reward(key, hidden, y):
            return 1 - (y[0] - jnp.linalg.solve(2 * jnp.eye(2), jnp.sort(jnp.array([9.0, 2 * goal])))[0]) ** 2

        config = tree.Config.create(1, [0.0], [1.0], depth=0, learning_rate=rate)
        state, history = tree.train(
            config, key, tree.Task(lambda key, step: (jnp.zeros(1), None), reward), 2500, progress=True
        )
        return tree.greedy(config, state, [0.0])[0], history.full.all()

    goals = jnp.linspace(0.1, 0.9, 8)
    found, full = jax.jit(jax.vmap(learn))(KEYS, goals, jnp.full(8, 0.1).at[0].set(0))
    np.testing.assert_allclose(found[1:], goals[1:], atol=0.01)
    assert abs(found[0] - goals[0]) > 0.02  # that seed's rate of 0 arrived
    assert full.all()
    jax.effects_barrier()
    assert re.findall(r"(\d+)/2500 [^\r]*\n", capsys.readouterr().err) == ["2500"]


@pytest.mark.parametrize(("rule", "depth"), [("create", 1), ("create", 2), ("paper", 1)])
def test_small_trees_learn_and_report_being_full(sine, rule, depth):
    config = getattr(tree.Config, rule)(1, [-1.5], [1.5], depth=depth)
    state, history = tree.train(config, KEYS[0], sine.task, 5000)
    assert history.full.any()
    assert history.leaves.max() == 2**depth
    assert history.reward[-500:].mean() > 0.25  # uniform responses earn 0.08
    chex.assert_tree_all_finite(state)


@pytest.mark.parametrize("rule", ["create", "paper"])
def test_units_change_nothing_and_collinear_data_is_safe(rule):
    @jax.jit
    def learn(gain, offset):
        def draw(key, step):
            x = jax.random.uniform(key, (), minval=-1)
            return gain * (jnp.array([x, 2 * x]) + offset), x

        def reward(key, x, y):
            return gain * (jnp.exp(-((y[0] / gain - offset - 2 * x) ** 2) / 0.1) - offset)

        config = getattr(tree.Config, rule)(
            2, gain * (offset - jnp.array([3.0])), gain * (offset + jnp.array([3.0]))
        )
        state, history = tree.train(config, KEYS[0], tree.Task(draw, reward), 100_000)
        return (
            gaussians(config, state)[1].factor,
            history.response[:80, 0] / gain - offset,
            tree.greedy(config, state, gain * (jnp.array([0.5, 1]) + offset))[0] / gain - offset,
        )

    _, expected, _ = learn(1.0, 0.0)
    for gain, offset in (1.0, 0.0), (1e20, 30.0), (1e-20, -30.0):
        factors, early, greedy = learn(gain, offset)
        np.testing.assert_allclose(early, expected, atol=0.02)
        assert greedy == pytest.approx(1, abs=0.03 if rule == "create" else 0.06)
        assert (np.diagonal(factors, axis1=-2, axis2=-1) > 0).all()


def test_a_closed_loop_makes_a_sine_wave():
    (task, start), config = bandits.oscillator(period=20), tree.Config.create(2, [-1.5], [1.5])
    _, world, history = tree.run_closed_loop(config, tree.init(config), KEYS[0], task, start, 20_000)
    wave = np.asarray(history.response[:, 0])
    np.testing.assert_array_equal(history.stimulus[1:, 1], wave[:-1])
    np.testing.assert_array_equal(world, wave[-2:])
    assert 4000 / np.argmax(np.abs(np.fft.rfft(wave[-4000:]))) == pytest.approx(20, abs=1)
    assert wave[-2000:].std() == pytest.approx(0.5**0.5, abs=0.1)


def test_memory_does_not_grow_with_the_steps_and_large_trees_stay_fusible(sine):
    config = tree.Config.create(32, -np.ones(6), np.ones(6))
    task = bandits.make("big", KEYS[0]).task
    traced = jax.make_jaxpr(lambda key: tree.train(config, key, task, 10**9, record=Record(10**7)))(KEYS[0])
    assert not fusion.obstacles(traced.jaxpr)
    largest = max(int(size) for size in re.findall(r"[fi]32\[(\d+)", str(traced)))
    assert largest <= max(leaf.size for leaf in jax.tree.leaves(jax.eval_shape(tree.init, config)))
