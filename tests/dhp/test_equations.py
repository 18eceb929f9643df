import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from jaxrl_tree import dhp


def step(gain, state, alive):
    """x' = (0.5 + gain) x at a cost of x^2, beside a counter and a leaf with no critic."""
    following = {"x": (0.5 + gain) * state["x"], "t": state["t"] + 1, "rest": (state["rest"][0] * 2,)}
    return dhp.Transition(following, state["x"] ** 2, alive, info=state["t"])


def solve(alive, x=2.0, critic=lambda s: {"x": 3 * s["x"], "t": None, "rest": None}):
    x = jnp.asarray(x)
    state = {"x": x, "t": jnp.zeros(x.shape, int), "rest": (jnp.ones(x.shape),)}
    return dhp.targets(step, 0.25, state, jnp.asarray(alive), critic, 0.9)


def test_one_step_is_the_papers_equation():
    out = solve([1.0])
    assert out.costate["x"] == pytest.approx(2 * 2 + 0.9 * 4.5 * 0.75)
    assert out.gradient == pytest.approx(0.9 * 4.5 * 2)
    assert (out.state["t"], out.costate["t"], out.costate["rest"][0]) == (1, 0, 0)


def test_n_steps_differentiate_the_n_step_return():
    def value(gain, x):
        a = 0.5 + gain
        return sum(0.9**k * (a**k * x) ** 2 for k in range(3)) + 0.9**3 * 1.5 * (a**3 * x) ** 2

    out, h = solve([1.0] * 3), 1e-6
    assert out.gradient == pytest.approx((value(0.25 + h, 2) - value(0.25, 2)) / h, 1e-4)
    assert out.costate["x"] == pytest.approx((value(0.25, 2 + h) - value(0.25, 2)) / h, 1e-4)
    np.testing.assert_array_equal(out.info, [0, 1, 2])


def test_nothing_is_charged_after_a_terminal_step():
    out = solve([0.0, 1.0], critic=lambda s: {"x": jnp.nan * s["x"], "t": None, "rest": None})
    assert (out.costate["x"], out.gradient, out.cost) == (4, 0, 4)


def test_a_batch_gives_the_mean_gradient_and_each_costate():
    both, first, second = solve([[1.0, 0.0]], [2.0, 3.0]), solve([1.0], 2.0), solve([0.0], 3.0)
    assert both.gradient == pytest.approx((first.gradient + second.gradient) / 2)
    np.testing.assert_allclose(both.costate["x"], [first.costate["x"], second.costate["x"]])


def test_no_critic_is_truncated_backpropagation():
    assert solve([1.0, 1.0], critic=None).costate["x"] == pytest.approx(4 + 0.9 * 2 * 0.75**2 * 2)


def test_descent_is_optax_with_clipping_and_a_cosine_schedule():
    ours = dhp.Optimiser.create(0.1, 5, factory=optax.adam)
    rates = optax.join_schedules([optax.cosine_decay_schedule(0.1, 5), optax.constant_schedule(0.01)], [5])
    theirs = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(rates))
    weights = jnp.array([3.0, -0.2])
    trainee, moments = ours.init(weights), theirs.init(weights)
    for _ in range(7):
        trainee, _ = ours.descend(trainee, trainee.weights)
        change, moments = theirs.update(weights, moments)
        weights = weights + change
    np.testing.assert_allclose(trainee.weights, weights, rtol=1e-5)


@pytest.mark.parametrize("bad", [np.nan, np.inf, 1e30])
def test_an_update_that_is_not_finite_is_skipped_and_counted(bad):
    optimiser = dhp.Optimiser.create(0.1, 5)
    before = optimiser.init(jnp.ones(2))
    after, skipped = optimiser.descend(before, jnp.array([1.0, bad]))
    jax.tree.map(np.testing.assert_array_equal, after, before.replace(step=1, skipped=1))
    assert skipped


def test_a_state_from_another_optimiser_is_refused():
    trainee = dhp.Optimiser.create(0.1, 5).init(jnp.ones(2))
    with pytest.raises(ValueError, match="trained with another optimiser"):
        dhp.Optimiser.create(0.1, 5, factory=optax.sgd).descend(trainee, jnp.ones(2))


def test_a_built_optimiser_is_refused():
    with pytest.raises(ValueError, match="function of the learning rate"):
        dhp.Optimiser.create(0.1, 5, factory=optax.adam(1e-3))
