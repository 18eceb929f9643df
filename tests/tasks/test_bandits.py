import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxrl_tree.baselines import policies
from jaxrl_tree.tasks import bandits
from tests import seeds

PAYOFFS = bandits.payoffs.TUNED | bandits.payoffs.UNSEEN
KEY = seeds.key(0)


@pytest.mark.parametrize("name", bandits.NAMES)
def test_every_task_has_the_shapes_that_it_declares(name):
    def step(key):
        bandit = bandits.make(name, key)
        stimulus, hidden = bandit.task.draw(key, jnp.int32(0))
        assert stimulus.shape == bandit.exam(0)[0].shape == (bandit.stimulus_dim,)
        return bandit.task.reward(key, hidden, jnp.array(bandit.low)), bandit.score(
            hidden, jnp.array(bandit.low)
        )

    assert [x.shape for x in jax.eval_shape(step, KEY)] == [(), ()]


@pytest.mark.parametrize("name", [name for name, payoff in PAYOFFS.items() if not payoff.scored])
def test_a_payoffs_score_is_its_mean_reward(name):
    """Up to one factor and offset, on five settings."""
    bandit, keys = bandits.make(name, KEY), jax.random.split(KEY, 1_000_000)
    responses = np.outer([-1.2, -0.6, 0, 0.6, 1.2], np.ones(len(bandit.low)))
    paid = np.array(
        jax.jit(jax.vmap(jax.vmap(bandit.task.reward, (0, None, None)), (None, None, 0)))(
            keys, 0.4, responses
        )
    )
    scores, differences = np.array([bandit.score(0.4, y) for y in responses]), (paid - paid[:1]).astype(float)
    fit = np.polyfit(scores, differences.mean(1), 1)
    assert (
        fit[0] > 0
        and np.abs(np.polyval(fit, scores) - differences.mean(1)).max() < 0.005 * differences.std(1).max()
    )


def test_baselines_score_what_they_should():
    step = bandits.make("step", KEY)
    play = jax.jit(lambda policy: policy(step, KEY, 8000), static_argnums=0)
    assert play(policies.uniform).mean() == pytest.approx(0.1 * np.sqrt(2 * np.pi) / 3, abs=0.01)
    assert play(policies.best_constant).mean() == pytest.approx(0.5, abs=0.02)
    assert policies.NeuralPolicy().play(bandits.make("lin8", KEY), KEY, 8000)[-800:].mean() > 0.8


def test_an_unknown_task_lists_the_known_ones():
    with pytest.raises(ValueError, match=r"one of sine, two, .* got 'sin'"):
        bandits.make("sin", KEY)
