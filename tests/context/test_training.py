import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxrl_tree import context, dhp, store
from jaxrl_tree.tasks import families
from tests import seeds

KEY = seeds.key(0)
STEPS = 10_000  # every run has this length, so it is compiled once


def run(config, state, family):
    return context.run(config, state, KEY, family, STEPS)


@pytest.fixture(scope="module")
def halfway(mlp):
    return run(context.Config.paper(), context.init(context.Config.paper(), KEY, mlp), mlp)[0]


@pytest.mark.parametrize("seed", range(3))
def test_the_papers_experiment_recovers_within_ten_observations(seed):
    config, family = context.Config.paper(), families.mlp(seeds.key(seed))
    state = context.init(config, KEY, family)
    assert context.evaluate(state.discerner, KEY, family, 20).recovery > 50
    state, history = run(config, run(config, state, family)[0], family)
    score = context.evaluate(state.discerner, KEY, family, 20)
    assert state.step == 20_000 and history.error.shape == (STEPS,)
    assert score.recovery <= 10 and score.steady < 1e-8


def test_a_run_cut_in_two_and_saved_is_the_same_run(mlp, halfway, tmp_path):
    config = context.Config.paper()
    store.save(tmp_path / "state", halfway)
    loaded = store.load(tmp_path / "state", like=context.init(config, seeds.key(5), mlp))
    whole, _ = context.train(config, KEY, mlp)
    chex.assert_trees_all_equal(run(config, loaded, mlp)[0], whole)


def test_a_diverged_run_is_an_error_and_guesses_nothing(mlp, halfway):
    with pytest.raises(dhp.Diverged, match="diverged") as caught:
        run(context.Config.paper(actor_rate=100.0), halfway, mlp)
    assert caught.value.state.diverged
    assert jnp.isnan(context.prior(caught.value.state.discerner).params).all()


def test_updates_that_are_not_finite_leave_the_weights_alone(mlp, halfway):
    broken = halfway.discerner.model.replace(
        fixed=jax.tree.map(lambda x: x * jnp.nan, halfway.discerner.model.fixed)
    )
    state = halfway.replace(discerner=halfway.discerner.replace(model=broken))
    with pytest.raises(dhp.Diverged, match="skipped as not finite") as caught:
        run(context.Config.paper(), state, mlp)
    np.testing.assert_allclose(caught.value.state.actor.weights, halfway.actor.weights, atol=0.02)
    assert caught.value.history.skipped.mean() > 0.98  # at a jump nothing is charged


def test_a_model_may_close_over_a_vmapped_value():
    def train(gain):
        family = context.Family(lambda p, x: gain * p * (2 + x), jax.random.normal, jax.random.uniform)
        return context.train(context.Config.paper(num_steps=3000, episode_length=10), KEY, family)[0]

    states = jax.vmap(train)(jnp.array([3.0, -200.0, 0.0]))
    assert states.diverged.tolist() == [False, False, True]  # nothing can be discerned at a gain of 0
    xs = jnp.linspace(0, 1, 30)
    ys = jnp.outer(jnp.array([3.0, -200.0, 0.0]), 0.5 * (2 + xs)).at[0, 4].set(jnp.nan)
    beliefs, _ = jax.vmap(lambda d, ys: context.track(d, context.prior(d), xs, ys))(states.discerner, ys)
    np.testing.assert_allclose(beliefs.params, [0.5, 0.5, np.nan], atol=1e-3)
    assert beliefs.skipped.tolist() == [1, 0, 0]


@pytest.mark.parametrize(
    ("x", "y", "message"),
    [
        (np.zeros(4), np.zeros((4, 1)), r"y has shape \(4, 1\), expected \(4,\)"),
        (np.zeros(4), 0.0, r"y has shape \(\), expected \(4,\)"),
        (np.zeros(3), np.zeros(4), r"x has shape \(3,\), expected \(4,\)"),
        ("fast", np.zeros(4), "x must be numbers"),
    ],
)
def test_a_wrong_shape_is_named_not_broadcast(halfway, x, y, message):
    with pytest.raises(ValueError, match=message):
        context.observe(halfway.discerner, context.prior(halfway.discerner), x, y)


def test_streams_of_unequal_length_are_refused(halfway):
    with pytest.raises(ValueError, match=r"xs has shape \(5, 4\), expected \(6, 4\)"):
        context.track(halfway.discerner, context.prior(halfway.discerner), np.zeros((5, 4)), np.zeros((6, 4)))


def test_the_papers_discerner_has_no_memory(halfway):
    with pytest.raises(ValueError, match="no memory"):
        context.forget(halfway.discerner)


@pytest.mark.parametrize(
    "setting",
    [
        {"discount": 1.5},
        {"num_steps": 0},
        {"leaves": -1},
        {"actor_rate": np.nan},
        {"hidden": 16},
        {"power": 2},
    ],
)
def test_bad_settings_are_named(setting):
    with pytest.raises(ValueError, match=next(iter(setting))):
        context.Config.create(**setting)
