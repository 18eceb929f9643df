"""The default discerner, on the paper's network. Every stream has one length, so it is compiled once."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.tree_util import Partial

from jaxrl_tree import context, store
from jaxrl_tree.baselines import filters
from jaxrl_tree.tasks import families
from tests import seeds

KEY = seeds.key(2)


def follow(discerner, family, key=KEY, belief=None, spoil=lambda ys: ys):
    stream = context.exam(key, family, 20)
    belief = context.prior(discerner) if belief is None else belief
    belief, trace = context.trace(discerner, belief, stream.xs, spoil(stream.ys))
    return stream, belief, trace, context.score(family, stream, trace.params)


@pytest.fixture(scope="module")
def noisy(mlp):
    return mlp.replace(noise=0.05)


def test_it_recovers_at_once_and_then_averages_the_noise_away(trained, noisy):
    score = follow(trained.discerner, noisy)[3]
    assert score.recovery <= 3
    # Least squares on k readings leaves an error of 4 parameters * 0.05^2 / k.
    assert np.median(score.errors[:, 80:].mean(1)) < 1.3 * 4 * 0.05**2 / 90


def test_the_intervals_cover_at_their_stated_rate(trained, noisy):
    runs = [follow(trained.discerner, noisy, seeds.key(seed)) for seed in range(4)]
    covered = [np.abs(trace.params - stream.params) < 1.645 * trace.std for stream, _, trace, _ in runs]
    assert 0.86 < np.mean(covered) < 0.95


def test_changed_is_high_at_a_jump_and_low_between(trained, noisy):
    changed = np.reshape(follow(trained.discerner, noisy)[2].changed, (21, 100))
    assert changed[0].max() < 0.5
    assert np.mean(changed[1:, :2].max(1) > 0.9) >= 0.75
    assert changed[:, 5:].mean() < 0.01


@pytest.mark.parametrize("spike", [30.0, -1e6, 1e30])
def test_a_spike_is_set_aside(trained, noisy, spike):
    _, _, trace, score = follow(trained.discerner, noisy, spoil=lambda ys: ys.at[150::100, 1].add(spike))
    assert trace.info.outlier[150::100].all()
    assert score.errors[:, 50:55].mean() < 1e-3


@pytest.mark.parametrize(
    ("surprise", "steady"),
    [({"noise": 0.2}, 2e-2), ({"drift": 0.5}, 1e-2), ({"outliers": 0.05, "outlier_noise": 1.0}, 2e-2)],
)
def test_what_the_family_did_not_declare_is_learned(trained, noisy, surprise, steady):
    assert follow(trained.discerner, noisy.replace(**surprise))[3].steady < steady


def test_a_context_far_outside_the_family_is_found(trained, noisy):
    discerner, truth = trained.discerner, jnp.array([2.2, -0.5, 0.3, -2.0])
    xs = context.exam(KEY, noisy, 20).xs
    belief, _ = context.track(
        discerner, context.prior(discerner), xs, jax.vmap(noisy.model, (None, 0))(truth, xs)
    )
    np.testing.assert_allclose(belief.params, truth, atol=0.1)


def test_missing_outputs_are_masked_one_by_one(trained, noisy):
    gaps = jnp.arange(2100)[:, None] % 4 == jnp.arange(4)  # no reading is whole
    _, belief, trace, score = follow(trained.discerner, noisy, spoil=lambda ys: jnp.where(gaps, jnp.nan, ys))
    assert (trace.info.missing == 1).all() and belief.skipped == 0
    assert score.recovery <= 5 and score.steady < 5e-4


@pytest.mark.parametrize("bad", [jnp.nan, jnp.inf])
@pytest.mark.parametrize("where", ["xs", "ys"])
def test_observations_that_are_not_finite_change_nothing(trained, noisy, where, bad):
    stream, before, _, _ = follow(trained.discerner, noisy)
    stream = (
        stream.replace(xs=stream.xs.at[:, 2].set(bad))
        if where == "xs"
        else stream.replace(ys=stream.ys + bad)
    )
    after, trace = context.trace(trained.discerner, before, stream.xs, stream.ys)
    assert trace.info.skipped.all() and after.skipped == 2100
    chex.assert_trees_all_equal(after.state, before.state)


def test_a_guess_is_made_before_its_reading_is_seen(trained, noisy):
    clean, spoiled = (
        follow(trained.discerner, noisy, spoil=lambda ys, d=d: ys.at[7].add(d))[2] for d in (0, 0.05)
    )
    np.testing.assert_array_equal(clean.params[:8], spoiled.params[:8])
    assert (clean.params[8] != spoiled.params[8]).all()
    np.testing.assert_array_equal(clean.params[0], context.prior(trained.discerner).params)


def test_with_outliers_it_beats_a_tuned_ekf(mlp):
    family = mlp.replace(noise=0.05, outliers=0.05, outlier_noise=1.0)
    ours = context.train(context.Config.create(), KEY, family)[0].discerner
    ekf = filters.tune(filters.ekf(KEY, family, threshold=15), seeds.key(3), family, jumps=20)
    assert follow(ours, family)[3].summed < 0.9 * follow(ekf, family)[3].summed


def test_it_remembers_what_it_settled_on_and_saves_it(trained, noisy, tmp_path):
    recurring = families.structured(KEY, noisy, "recurring")
    empty = context.forget(trained.discerner)
    stream, belief, _, _ = follow(empty, recurring)
    tree = belief.state.memory.tree
    settled_on = jax.vmap(empty.model.params)(tree.points[: tree.inserted])
    misses = np.abs(settled_on[:, None] - stream.params[None, :2000:100]).max(-1)
    assert 18 <= tree.inserted <= 22 and misses.min(0).max() < 0.15 and misses.min(1).max() < 0.15

    path = tmp_path / "discerner.safetensors"
    store.save(path, context.consolidate(empty, belief))
    loaded = store.load(path, like=empty)
    again = seeds.key(9)
    assert follow(loaded, recurring, again)[3].excess < 0.7 * follow(empty, recurring, again)[3].excess


def test_a_remembered_context_is_known_from_one_output_of_one_reading(trained, noisy):
    contexts = jnp.array([[0.9, 0.9, -0.9, 0.0], [-0.9, 0.5, 0.9, -0.8]])
    knowing = context.remember(context.forget(trained.discerner), jnp.tile(contexts, (16, 1)))
    xs = context.exam(KEY, noisy, 20).xs
    ys = jax.vmap(noisy.model, (None, 0))(contexts[0], xs).at[:, 1:].set(jnp.nan)

    def miss(discerner):
        return jnp.abs(context.track(discerner, context.prior(discerner), xs, ys)[1][2] - contexts[0]).max()

    assert miss(knowing) < 0.1 < 0.3 < miss(context.forget(knowing))


def test_a_memory_of_other_contexts_does_little_harm(trained, noisy):
    empty = context.forget(trained.discerner)
    misled = context.remember(empty, jnp.tile(jnp.array([[0.9] * 4, [-0.9] * 4]), (16, 1)))
    assert follow(misled, noisy)[3].excess < 1.5 * follow(empty, noisy)[3].excess


def _curve(units, params, x):
    (a0, a1), (b0, b1), (y0, y1) = units
    a, b = (params["big"] - a0) / a1, (params["small"][0] - b0) / b1
    return y0 + y1 * (a * x["t"] + b * x["on"])


def _draw(units, key):
    a, b = jax.random.normal(key, (2,))
    return {"big": units[0, 0] + units[0, 1] * a, "small": [units[1, 0] + units[1, 1] * b]}


def _input(key):
    t = jax.random.normal(key)
    return {"t": t, "on": (t > -1).astype(int)}


def test_on_a_linear_model_in_any_units_it_is_the_kalman_filter():
    """With pytrees, an integer input and a scalar output, and before any training."""
    t = seeds.rng(0).normal(size=30)
    design = np.stack([t, t > -1], 1)
    y = design @ [0.7, -1.1] + 0.3 * seeds.rng(1).normal(size=30)
    covariance = np.linalg.inv(np.eye(2) + design.T @ design / 0.3**2)
    mean = covariance @ design.T @ y / 0.3**2
    for units in jnp.array([[[0, 1], [0, 1], [0, 1]], [[4000, 500], [0.02, 0.004], [-70, 0.01]]]):
        family = context.Family(Partial(_curve, units), Partial(_draw, units), _input, 0.3 * units[2, 1])
        discerner = context.init(context.Config.create(leaves=0), KEY, family).discerner
        xs, ys = {"t": t, "on": (t > -1).astype(int)}, units[2, 0] + units[2, 1] * y
        belief, guesses = context.track(discerner, context.prior(discerner), xs, ys)
        assert guesses["small"][0].shape == (30,)
        guess, std = (np.array(jax.tree.leaves(part)) for part in (belief.params, belief.std))
        np.testing.assert_allclose((guess - units[:2, 0]) / units[:2, 1], mean, atol=0.02)
        np.testing.assert_allclose(std / units[:2, 1], np.sqrt(np.diag(covariance)), rtol=0.15)
