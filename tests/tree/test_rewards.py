"""The default rule finds the best mean on payoffs that mislead a median, and recovers from a bad start."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from experiments._bandits import play_tree, player
from jaxrl_tree import Record, tree
from tests import seeds

KEYS = jax.random.split(seeds.key(), 8)
UNIT = tree.Config.create(1, [0.0], [1.0])
XS = np.linspace(-0.95, 0.95, 39)
SPARSE = Record(10**7, fields=["leaves"])


def uniform(key, step):
    x = jax.random.uniform(key, (1,), minval=-1)
    return x, x[0]


def greedy(config, state, xs=XS):
    return jax.vmap(lambda x: tree.greedy(config, state, x)[0])(xs.reshape(len(xs), -1))


def rms(errors):
    return np.sqrt(np.mean(np.square(errors), -1))


@functools.partial(jax.jit, static_argnums=0)
def learned(pay, *settings):
    """Each seed's greedy responses and leaves after 100,000 rewards of `pay(key, x, a, *settings)`."""

    def one(key):
        task = tree.Task(uniform, lambda key, x, y: pay(key, x, y[0], *settings))
        state, _ = tree.train(UNIT, key, task, 100_000, record=SPARSE)
        return greedy(UNIT, state), state.leaves

    return jax.lax.map(one, KEYS)


def test_a_dose_that_sometimes_does_harm_is_halved():
    doses, _ = learned(lambda key, x, a: a - 20 * (jax.random.uniform(key) < 0.1 * a**4))
    assert np.median(doses) == pytest.approx(0.5, abs=0.05) and rms(doses - 0.5).max() < 0.15


def test_a_certain_reward_beats_a_gamble_with_a_worse_mean():
    choices, _ = learned(
        lambda key, x, a: jnp.where(a < 0.5, 0.5, jnp.where(jax.random.uniform(key) < 0.05, -20, 1))
    )
    assert np.mean(choices < 0.5, 1).min() > 0.85


def test_a_constant_reward_does_not_grow_the_tree():
    assert learned(lambda key, x, a: jnp.where(a < 0.5, 0.7, 0.1 * jax.random.normal(key)))[1].mean() <= 3


def cliff(key, x, a, penalty):
    return jnp.where(a > 0.6, -penalty, -((a - 0.3 - 0.2 * x) ** 2))


@pytest.mark.parametrize("penalty", [1e2, 1e4, 1e6, 1e10, 1e20, 1e30])
def test_a_penalty_of_any_size_leaves_the_best_response_sharp(penalty):
    assert rms(learned(cliff, penalty)[0] - 0.3 - 0.2 * XS).max() < 0.03


def test_glitches_that_come_whatever_the_response_are_ignored():
    def pay(key, x, a):
        return jnp.where(
            jax.random.uniform(key) < 0.01, -100, jnp.exp(-((a - 0.5 - 0.3 * jnp.sin(3 * x)) ** 2) / 0.005)
        )

    assert np.median(rms(learned(pay)[0] - 0.5 - 0.3 * np.sin(3 * XS))) < 0.01


def test_noise_does_not_grow_the_tree():
    _, leaves = learned(lambda key, x, a: jax.random.normal(key) - (a - 0.5 - 0.2 * x) ** 2)
    assert np.mean(leaves) <= 2


def test_a_full_tree_frees_leaves_for_a_new_range():
    def draw(key, step):
        x = jax.random.uniform(key, (1,), minval=-1) + 2 * (step >= 2_000_000)
        return x, x[0]

    config = tree.Config.create(1, [-1.5], [1.5], depth=4)
    task = tree.Task(
        draw, lambda key, x, y: 0.05 * jax.random.normal(key) - (y[0] - jnp.sin(jnp.pi * x)) ** 2
    )
    state = tree.init(config)
    for million in range(3):
        state, _ = tree.run(config, state, KEYS[0], task, 1_000_000, record=SPARSE)
        assert million != 1 or state.leaves == 16
    assert rms(greedy(config, state, XS + 2) - np.sin(np.pi * XS)) < 0.05


@pytest.mark.parametrize(
    "wild", [[500], list(range(20)), list(range(5, 300, 7))], ids=["once", "warm-up", "often"]
)
def test_the_units_of_stimuli_recover_from_a_bad_start(wild):
    config = tree.Config.create(2, [-1.5], [1.5])

    @jax.jit
    def learn(key, glitches):
        def draw(key, step):
            x = jax.random.uniform(key, (2,), minval=-1) * (step >= 1000)
            return jnp.where(glitches[jnp.minimum(step, 1000)], 9999, x), jnp.sin(2 * x[0]) * 0.7 + 0.4 * x[1]

        task = tree.Task(draw, lambda key, best, y: -((y[0] - best) ** 2))
        return greedy(config, tree.train(config, key, task, 40_000, record=SPARSE)[0], xs)

    xs = seeds.rng().uniform(-1, 1, (200, 2))
    responses = [learn(key, np.isin(np.arange(1001), wild)) for key in KEYS[:4]]
    assert np.median(rms(responses - (np.sin(2 * xs[:, 0]) * 0.7 + 0.4 * xs[:, 1]))) < 0.04


def test_rewards_a_thousand_steps_late_are_learned_from():
    play = player(functools.partial(play_tree, delay=1000), ["sine"])
    assert play("sine", KEYS[:4])["final"].mean() > 0.96
