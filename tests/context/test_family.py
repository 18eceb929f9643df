import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl_tree
from jaxrl_tree import context
from jaxrl_tree.baselines import filters
from tests import seeds

KEY = seeds.key(0)
LINE = {"model": lambda p, x: p * x, "params": jax.random.normal, "inputs": jax.random.normal}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"params": jnp.zeros(3)}, "params must be a function"),
        ({"inputs": None}, "inputs must be a function"),
        ({"noise": -1}, "noise must be finite and not negative"),
        ({"noise": np.inf}, "noise must be finite"),
        ({"outliers": 0.1}, "outlier_noise must be above 0"),
        ({"dwell": 0}, "dwell"),
        ({"noise": [0.1, 0.2]}, r"noise has shape \(2,\), expected \(\)"),
        ({"params": lambda key: jnp.int32(1)}, "params is int32, expected floats"),
        ({"params": lambda key: jnp.zeros(513)}, "params has 513 numbers, expected from 1 to 512"),
        ({"model": lambda p, x: jnp.zeros(257) + p}, "257 outputs, expected at most 256"),
        ({"model": lambda p, x: (p, x)}, "model must return one array"),
        ({"sample": lambda key, p, age: (1.0, jnp.zeros(2))}, r"shape \(2,\), expected the output's \(\)"),
        ({"model": lambda p, x: jax.lax.stop_gradient(p) * x}, "Jacobian in its varying params is all zero"),
    ],
)
def test_mistakes_are_named(change, message):
    with pytest.raises(ValueError, match=message):
        context.init(context.Config.paper(), KEY, context.Family(**{**LINE, **change}))


def test_readings_have_the_declared_noise_and_outliers():
    family = context.Family(**LINE, noise=0.01, outliers=0.2, outlier_noise=50.0)
    stream = context.exam(KEY, family, 40)
    residuals = np.asarray(stream.ys - stream.params * stream.xs)
    wild = np.abs(residuals) > 0.05
    assert wild.mean() == pytest.approx(0.2, abs=0.02)
    assert residuals[~wild].std() == pytest.approx(0.01, rel=0.05)
    assert residuals[wild].std() == pytest.approx(50, rel=0.1)


def test_a_pool_gives_its_own_contexts_and_drift_leads_from_one_to_another():
    family = context.Family(**{**LINE, "params": context.pool([1.0, 2.0, 5.0])})
    contexts = np.array(context.exam(KEY, family, 40).params).reshape(41, 100)
    assert set(contexts.ravel()) == {1, 2, 5} and (np.diff(contexts[:, 0]) != 0).all()
    drifting = np.array(context.exam(KEY, family.replace(drift=0.5), 40).params).reshape(41, 100)
    assert set(np.round(drifting[:, 0] + 4 * (drifting[:, 50] - drifting[:, 0]), 3)) == {1, 2, 5}
    with pytest.raises(ValueError, match="same first axis"):
        context.pool({"a": np.zeros(3), "b": np.zeros(4)})


def test_from_flax_adapts_only_the_chosen_parameters():
    network, x = nn.Sequential([nn.Dense(3), jnp.tanh, nn.Dense(2)]), jnp.array([0.3, -0.8])
    variables = network.init(KEY, x)
    model, params = context.from_flax(network, variables, lambda path: path == "layers_2/bias")
    assert list(params) == ["layers_2/bias"]
    np.testing.assert_allclose(
        model({"layers_2/bias": jnp.ones(2)}, x), network.apply(variables, x) + 1, rtol=1e-6
    )
    with pytest.raises(ValueError, match="layers_0/kernel"):
        context.from_flax(network, variables, lambda path: False)


def test_fixed_weights_are_saved_by_name_whatever_the_order_of_tracing(tmp_path):
    def discerner(swapped, scale, shift, bound):
        def model(bound, p, x):
            return shift + bound["w"] * p * x * scale if swapped else scale * x * p * bound["w"] + shift

        return filters.ekf(KEY, context.Family(**{**LINE, "model": jax.tree_util.Partial(model, bound)}))

    saved = discerner(False, np.array([2.0, 3.0]), jnp.array([10.0, 20.0]), {"w": jnp.array([1.0, -1.0])})
    like = discerner(True, np.ones(2), jnp.zeros(2), {"w": jnp.ones(2)})
    assert list(saved.model.fixed) != list(like.model.fixed)
    assert set(saved.model.fixed) == {"scale", "shift", "args[0]['w']"}
    jaxrl_tree.save(tmp_path / "ekf", saved)
    model = jaxrl_tree.load(tmp_path / "ekf", like).model
    np.testing.assert_allclose(
        model.output(model.standardise(jnp.array(1.0)), jnp.array(1.0)), [12, 17], rtol=1e-5
    )


def test_scores_by_hand():
    score = context.Score(jnp.array([[4, 1, 0.04, 0.1, 0.0], [2, 1, 1, 1, 1]]))
    assert score.recoveries.tolist() == [2, 5]
    assert (score.summed, score.excess, score.steady) == pytest.approx((5.57, 2.57, 0.5))
