import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats as scipy_stats

from jaxrl_tree import stats, tree
from jaxrl_tree.core.gaussian import Gaussian
from jaxrl_tree.core.xla.table import Table
from tests import seeds

CONFIG = tree.Config.paper(1, [0.0], [2.0], depth=0)


def gaussian_policy(mean, sd):
    state = tree.init(CONFIG)
    joint, rows = (
        Gaussian(jnp.array([[0.0, mean - 1]]), jnp.diag(jnp.array([1.0, sd]))[None]),
        state.nodes.rows.fields,
    )
    return state.replace(
        nodes=state.nodes.replace(rows=Table.of(rows.replace(node=rows.node.replace(joint=joint))))
    )


def logged(source, rng, rows=1000):
    raw = source.rvs(rows, rng)
    reward = np.clip(raw, 0, 2) + rng.normal(0, 0.3, rows)
    return tree.Log(*jax.device_put((np.zeros((rows, 1)), raw[:, None], reward, source.logpdf(raw))))


@pytest.mark.parametrize("mean", [1.0, 2.0], ids=["inside", "half on the bound"])
def test_intervals_cover_at_their_rate(mean):
    state, rng = gaussian_policy(mean, 0.3), seeds.rng(0)
    truth = scipy_stats.norm(mean, 0.3).expect(lambda y: np.clip(y, 0, 2))
    values = [
        stats.off_policy_value(CONFIG, state, logged(scipy_stats.norm(1.6, 0.6), rng), confidence=0.9)
        for _ in range(300)
    ]
    for name in "importance_weighted", "self_normalised":
        assert np.mean(
            [getattr(v, name).low < truth < getattr(v, name).high for v in values]
        ) == pytest.approx(0.9, abs=0.05)


def test_responses_that_the_log_could_not_draw_widen_the_interval():
    value = stats.off_policy_value(
        CONFIG, gaussian_policy(2.0, 0.3), logged(scipy_stats.uniform(0, 2), seeds.rng(0))
    )
    truth = scipy_stats.norm(2, 0.3).expect(lambda y: np.clip(y, 0, 2))
    assert value.support == pytest.approx(0.5, abs=0.08)
    assert value.importance_weighted.low < truth < value.importance_weighted.high
    assert value.self_normalised.low < truth < value.self_normalised.high


def test_a_policys_own_log_has_its_full_size_and_bad_rows_are_named():
    log = logged(scipy_stats.norm(1, 0.3), seeds.rng(0))
    value = stats.off_policy_value(CONFIG, gaussian_policy(1.0, 0.3), log)
    assert value.effective_size == pytest.approx(1000)
    assert value.self_normalised.value == pytest.approx(float(log.reward.mean()), abs=1e-5)
    with pytest.raises(ValueError, match=r"log.reward must be finite, but row 3"):
        stats.off_policy_value(
            CONFIG, gaussian_policy(1.0, 0.3), log.replace(reward=log.reward.at[3].set(np.nan))
        )
