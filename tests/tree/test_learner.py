import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxrl_tree import tree
from tests import seeds

KEY = seeds.key(0)
RULES = pytest.mark.parametrize("rule", ["create", "paper"])


@RULES
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"low": [2.0]}, "low must be below high"),
        ({"low": [np.nan]}, "low must be finite"),
        ({"high": [np.inf]}, "high must be finite"),
        ({"high": [1.0, 2.0]}, r"high has shape \(2,\), expected \(1,\)"),
        ({"low": 0.0}, "low has shape"),
        ({"low": [], "high": []}, "the length of low and high"),
        ({"stimulus_dim": -1}, "stimulus_dim"),
        ({"stimulus_dim": 10**6}, "stimulus_dim must be a Python integer from 0 to 128"),
        ({"depth": -1}, "depth"),
        ({"depth": 40}, "depth must be a Python integer from 0 to 16"),
        ({"depth": 16, "stimulus_dim": 128}, "GiB"),
        ({"min_noise": 0.0}, "min_noise"),
    ],
)
def test_bad_configs_are_refused_by_name(rule, arguments, message):
    with pytest.raises(ValueError, match=message):
        getattr(tree.Config, rule)(**{"stimulus_dim": 1, "low": [0.0], "high": [1.0], **arguments})


def test_wrong_shapes_are_refused_by_name(sine):
    config, state, _ = sine()
    decision = tree.act(config, state, KEY, [0.2])
    with pytest.raises(ValueError, match=r"stimulus has shape \(2,\), expected \(1,\)"):
        tree.act(config, state, KEY, [0.2, 0.3])
    with pytest.raises(ValueError, match=r"reward has shape \(1,\), expected \(\)"):
        tree.update(config, state, KEY, decision, [1.0])
    with pytest.raises(ValueError, match=r"state is .* depth 7.* needs .* depth 3"):
        tree.greedy(tree.Config.create(1, [0.0], [1.0], depth=3), state, [0.2])
    with pytest.raises(ValueError, match="reward has shape"):
        tree.run(config, state, KEY, sine.task.replace(reward=lambda key, hidden, y: y), 5)


def test_shuffled_batches_of_rewards_are_learned(sine):
    config, _, _ = sine()
    state = tree.init(config)

    @jax.jit
    def batch(state, key):
        x = jax.random.uniform(key, (64, 1), minval=-1)
        decisions = jax.vmap(tree.act, (None, None, 0, 0))(config, state, jax.random.split(key, 64), x)
        rewards = jnp.exp(-((decisions.response - jnp.sin(jnp.pi * x))[:, 0] ** 2) / 0.02)
        return jax.tree.map(lambda a: a[::-1], (decisions, rewards))

    for key in jax.random.split(KEY, 200):
        decisions, rewards = batch(state, key)
        state, info = tree.update_batch(config, state, key, decisions, rewards)
    assert state.step == 12_800
    assert info.grew.shape == (64,)
    assert rewards.mean() > 0.93


def test_a_log_is_learned_alike_in_any_order(sine):
    config, rng = sine()[0], seeds.rng(0)
    x, y = rng.uniform(-1, 1, (20_000, 1)), rng.uniform(-1.5, 1.5, (20_000, 1))
    reward = np.exp(-((y - np.sin(np.pi * x))[:, 0] ** 2) / 0.02)
    reward[7] = np.nan
    log, order = tree.Log.create(x, y, reward, np.full(20_000, 1 / 3)), np.argsort(x[:, 0])
    state, info = tree.fit(config, tree.init(config), KEY, log)
    chex.assert_trees_all_equal(
        state, tree.fit(config, tree.init(config), KEY, jax.tree.map(lambda a: a[order], log))[0]
    )
    assert (state.step, state.skipped, np.flatnonzero(info.skipped).tolist()) == (20_000, 1, [7])
    greedy = jax.vmap(tree.greedy, (None, None, 0))(config, state, x)
    assert np.exp(-((greedy - np.sin(np.pi * x)) ** 2) / 0.02).mean() > 0.93
    with pytest.raises(ValueError, match="density must be positive, but row 0"):
        tree.Log.create(x, y, reward, np.zeros(20_000))
