"""What holds for every discerner, a user's own included."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl_tree
from jaxrl_tree import context
from jaxrl_tree.baselines import filters
from jaxrl_tree.context.discerner import Opinion, guarded
from jaxrl_tree.core.pytree import Struct
from tests import seeds

KEY = seeds.key()


class LearnedRate(Struct):
    """A user's discerner: gradient descent whose rate is trained."""

    weights: jax.Array = None
    told = True

    def init(self, key, family, model, survey):
        return self.replace(weights=jnp.log(jnp.full(1, 0.02)))

    def start(self, model):
        return Opinion(jnp.zeros_like(model.centre))

    fresh = start

    def step(self, model, state, x, e, seen):
        jacobian = model.linearise(state.mean, x, seen)[1]
        return Opinion(state.mean - jnp.exp(self.weights) * (e @ jacobian)), jnp.zeros(())

    def observe(self, model, state, x, y):
        return guarded(state, self.step(model, state, x, model.error(state.mean, x, y), jnp.isfinite(y))[0])

    def opinion(self, model, state):
        return state


def family(mixing=((1.0, 0.5), (-0.5, 1.0))):
    mixing = jnp.array(mixing)
    return context.Family(
        lambda p, x: (2 + x) * (mixing @ jnp.stack([p["a"], p["b"]])),
        lambda key: dict(zip("ab", jax.random.uniform(key, (2,), minval=1, maxval=3), strict=True)),
        jax.random.uniform,
        noise=0.01,
    )


def trained(config):
    return lambda key, family: context.train(config(), key, family)[0].discerner


MAKERS = {
    "default": trained(lambda: context.Config.create(num_steps=50, leaves=2, capacity=8)),
    "paper": trained(lambda: context.Config.paper(num_steps=3000, episode_length=10)),
    "own": trained(lambda: context.Config.create(rule=LearnedRate(), actor_rate=0.05)),
    "sgd": filters.sgd,
    "adam": functools.partial(filters.adam, rate=0.03, momentum=0.5),
    "gauss_newton": filters.gauss_newton,
    "ekf": functools.partial(filters.ekf, threshold=15),
    "iterated ekf": functools.partial(filters.ekf, threshold=15, iterations=2),
    "imm": filters.imm,
}
pytestmark = pytest.mark.parametrize("name", MAKERS)
FAMILY, XS = family(), np.sin(np.arange(300.0)) ** 2
TRUTH = {"a": np.repeat([1.5, 2.5], 150), "b": np.repeat([2.5, 1.2], 150)}
YS = np.asarray(jax.vmap(FAMILY.model)(TRUTH, XS))


@functools.cache
def made(name):
    return MAKERS[name](KEY, FAMILY)


def follow(discerner, ys=YS, belief=None):
    return context.trace(discerner, belief or context.prior(discerner), XS, ys)


def test_it_finds_a_context_and_follows_a_jump(name):
    guesses = follow(made(name))[1].params
    for field, truth in TRUTH.items():
        np.testing.assert_allclose(guesses[field][np.array([149, 299])], truth[[149, 299]], atol=0.1)


def test_observe_step_by_step_is_track_and_guesses_before_it_sees(name):
    discerner = made(name)
    belief, guesses = context.prior(discerner), follow(discerner)[1].params
    for t in range(4):
        chex.assert_trees_all_close(belief.params, {field: x[t] for field, x in guesses.items()}, atol=1e-3)
        belief, info = context.observe(discerner, belief, XS[t], YS[t].tolist())
        assert not info.skipped


def test_a_forecast_is_the_models_output_and_a_covariance_has_the_deviations(name):
    discerner, belief = made(name), follow(made(name))[0]
    forecast = context.forecast(discerner, belief, 0.5)
    np.testing.assert_allclose(forecast.mean, FAMILY.model(belief.params, 0.5), rtol=1e-3)
    assert (belief.covariance is None) == (belief.std is None) == (forecast.std is None)
    if belief.std is not None:
        np.testing.assert_allclose(np.diag(belief.covariance) ** 0.5, list(belief.std.values()), rtol=1e-3)


def test_readings_that_are_not_finite_change_nothing_and_are_counted(name):
    before = follow(made(name))[0]
    after, trace = follow(made(name), YS * np.nan, before)
    assert trace.info.skipped.all() and after.skipped == 300
    chex.assert_trees_all_equal(after.state, before.state)
    belief, trace = follow(made(name), np.where(np.arange(600).reshape(300, 2) % 7 == 0, np.inf, YS))
    assert trace.info.missing.sum() == 86 and belief.params["a"] == pytest.approx(2.5, abs=0.1)


def test_vmap_gives_each_stream_its_own_answer(name):
    beliefs, _ = jax.vmap(follow, (None, 0))(made(name), np.stack([YS, 0.8 * YS]))
    np.testing.assert_allclose(beliefs.params["a"], [2.5, 2.0], atol=0.1)


def test_it_is_saved_with_its_models_weights_and_goes_on_exactly(name, tmp_path):
    discerner, belief = made(name), follow(made(name))[0]
    jaxrl_tree.save(tmp_path / "discerner", discerner)
    jaxrl_tree.save(tmp_path / "belief", belief)
    loaded = jaxrl_tree.load(tmp_path / "discerner", like=jax.tree.map(jnp.zeros_like, discerner))
    chex.assert_trees_all_equal(
        follow(loaded, belief=jaxrl_tree.load(tmp_path / "belief")), follow(discerner, belief=belief)
    )


def test_it_works_in_float64(name):
    with jax.enable_x64():
        belief = follow(MAKERS[name](KEY, family()))[0]
        assert belief.params["b"].dtype == jnp.float64
        assert belief.params["b"] == pytest.approx(1.2, abs=0.1)
