"""A state is used under its own terms, a setting is used or refused, and an error names its cause."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxrl_tree
from jaxrl_tree import context, dhp, stats, tree
from jaxrl_tree.baselines import filters
from jaxrl_tree.context import control
from jaxrl_tree.context.gain import Gain
from jaxrl_tree.core import loop
from jaxrl_tree.filtering import bank
from tests import seeds
from tests.test_saved import CONTEXTS, DHP, FAMILY, PLANT, PROBLEM, XS, opened

KEY = seeds.key()


def test_a_tree_keeps_the_meaning_of_its_responses(sine, tmp_path):
    config, state, _ = sine()
    wider, narrower = (tree.Config.create(1, [-1.5], [high]) for high in (4.5, 0.5))
    jaxrl_tree.save(tmp_path / "tree", state)
    loaded = jaxrl_tree.load(tmp_path / "tree", like=tree.init(wider))
    for call in lambda: tree.greedy(wider, loaded, [0.1]), lambda: jaxrl_tree.Agent(wider, state=loaded):
        with pytest.raises(ValueError, match=r"learned for responses from \[-1.5\] to \[1.5\]"):
            call()
    answer = tree.greedy(config, state, [0.1])
    assert jax.jit(tree.greedy)(wider, state, jnp.array([0.1])) == pytest.approx(answer)
    assert (tree.greedy(narrower, state, [0.1]), tree.greedy(narrower, state, [0.5])) == (answer, 0.5)


def test_a_tree_takes_no_step_that_it_cannot_count(sine):
    config, state, _ = sine()
    state = state.replace(step=jnp.int32(loop.MAX_STEPS - 1))
    with pytest.raises(ValueError, match="at most 2,147,483,647 steps"):
        tree.run(config, state, KEY, sine.task, 2)
    for last in False, True:
        state, info = tree.update(config, state, KEY, tree.act(config, state, KEY, [0.1]), 1.0)
        assert (state.step, info.skipped) == (loop.MAX_STEPS, last)


def test_a_history_too_large_to_hold_is_refused(sine):
    with pytest.raises(ValueError, match=r"GiB.*Record\(every"):
        tree.train(sine()[0], KEY, sine.task, 10**9)


def test_greedy_has_its_slope_at_the_centre(sine):
    config, state, _ = sine()
    slope = jax.grad(lambda x: tree.greedy(config, state, x)[0])
    at, beside = (float(slope(state.stimuli.centre + offset)[0]) for offset in (0, 1e-5))
    assert at == pytest.approx(beside, rel=0.01) and at > 1


def test_a_rare_yes_does_not_narrow_an_off_policy_interval(sine):
    config, state, _ = sine()
    made = jax.vmap(lambda key: tree.act(config, state, key, jnp.zeros(1)))(jax.random.split(KEY, 100))
    log = tree.Log.create(made.stimulus, made.raw, np.zeros(100), log_prob=made.log_prob)
    assert stats.off_policy_value(config, state, log).self_normalised.high == pytest.approx(0.036, abs=0.002)


@pytest.fixture(scope="module")
def discerner():
    return opened(1, "context")["context-discerner"]


def test_a_belief_belongs_to_its_discerner(discerner):
    other = discerner.replace(model=discerner.model.replace(centre=discerner.model.centre + 1))
    belief = context.prior(discerner)
    with pytest.raises(ValueError, match="another discerner"):
        context.track(other, belief, XS, XS)
    with pytest.raises(ValueError, match="another discerner"):
        context.consolidate(other, belief)
    for each in other, discerner:
        assert jnp.isnan(jax.jit(context.track)(each, belief, XS, XS)[0].params) == (each is other)


@pytest.mark.parametrize("time", [bank.ERA - 5, loop.MAX_STEPS - 5])
def test_a_discerner_goes_on_past_what_its_counters_hold(discerner, time):
    young = context.track(discerner, context.prior(discerner), XS, 2.5 * XS)[0]
    slots = young.state.bank.slots
    slots = slots.replace(hypothesis=slots.hypothesis.replace(age=jnp.full_like(slots.born, time)))
    old = young.replace(
        state=young.state.replace(bank=bank.Bank(slots, jnp.int32(time), jnp.int32(time - 30)))
    )
    ys = jnp.where(jnp.arange(30) < 10, 2.5, 1.2) * XS
    found, expected = (context.trace(discerner, belief, XS, ys)[1] for belief in (old, young))
    np.testing.assert_allclose([found.params, found.changed], [expected.params, expected.changed], atol=1e-3)
    assert found.params[-1] == pytest.approx(1.2, abs=0.01)


def test_training_past_its_end_still_learns():
    config = dhp.Config.create(discount=1.0, hidden=(), num_steps=1)
    state, _ = dhp.run(config, dhp.init(config, KEY, PROBLEM), KEY, PROBLEM, 10_000)
    assert dhp.policy(config, state, PROBLEM, [1.0])[0] == pytest.approx((1 - 5**0.5) / 2, abs=0.1)
    assert not state.idle


def test_the_memory_gets_the_training_contexts_and_no_others():
    state = context.init(context.Config.create(contexts=5, leaves=2, capacity=8), KEY, FAMILY)
    held, model = state.discerner.rule.memory.tree, state.discerner.model
    allowed = np.sort([FAMILY.context(jax.random.key(state.seed + i)) for i in range(5)])
    assert held.inserted == 5
    np.testing.assert_allclose(np.sort(model.params(held.points[:5])), allowed, rtol=1e-5)
    assert np.abs(state.streams.context[0][:, None] - allowed[None]).min(1).max() < 1e-5


def test_an_exam_has_the_familys_dwell(discerner):
    family = FAMILY.replace(dwell=20)
    assert jax.eval_shape(context.exam, KEY, family).dwell == 20
    assert jax.eval_shape(context.evaluate, discerner, KEY, family).errors.shape == (40, 20)
    assert "f32[60]" in str(
        jax.make_jaxpr(lambda f: filters.tune(filters.sgd(KEY, f), KEY, f, jumps=2))(family)
    )
    assert context.exam(KEY, family, 1, dwell=7).dwell == 7
    with pytest.raises(ValueError, match="pass dwell="):
        jax.eval_shape(lambda dwell: context.exam(KEY, FAMILY.replace(dwell=dwell)), 20.0)


def test_recordings_are_replayed_a_unit_at_a_time():
    times = np.arange(10.0)
    units = {i: (100 * i + times, (1 + i) * (100 * i + times) + np.sin(times)) for i in range(4)}
    family = context.from_recordings(lambda slope, x: slope * x, 1.0, units).family
    xs = np.reshape(context.exam(KEY, family, 30, 10).xs, (31, 10))
    assert (np.diff(xs) == 1).all() and len(np.unique(xs[:, 0])) > 2


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: context.Config.paper(leaves=4), "leaves cannot be used"),
        (lambda: context.Config.create(rule=Gain(()), beam=4), "beam cannot be used"),
        (lambda: control.Config.create(0.9, policy=DHP), "discount cannot be used"),
        (lambda: dhp.Config.create(hidden=(4,), actor=dhp.MLP(1), critic=dhp.MLP(1)), "hidden is for"),
        (
            lambda: dhp.train(dhp.Config.create(hidden=(), optimiser=optax.lbfgs), KEY, PROBLEM),
            "gradients alone",
        ),
    ],
)
def test_a_setting_that_cannot_be_used_is_refused(call, message):
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(call)


def test_the_papers_config_takes_a_rule():
    assert context.Config.paper(rule=CONTEXTS["context"].rule).rule is CONTEXTS["context"].rule


def test_a_controller_shows_its_flags_and_outlives_a_missing_action():
    controller = opened(1, "controller")["controller"]
    estimate = control.start(controller, PLANT, [1.0])
    lost = control.observe(controller, PLANT, estimate, [0.0], np.ma.array([7.0], mask=True))
    assert (lost.info.skipped, lost.info.missing, estimate.info.skipped) == (True, 1, False)
    blind = control.observe(controller, PLANT, lost, [np.nan], [0.9])
    assert blind.info.skipped and blind.filtered.state == pytest.approx(0.9)
    assert np.isfinite(control.act(controller, PLANT, blind))


def at_rest(dynamics, cost, **bounds):
    return dhp.Problem(
        lambda key, v, u: dynamics(v, u), lambda v, u, _: cost(v, u), lambda key: jnp.zeros(2), 2, **bounds
    )


def test_drag_from_rest_is_learned():
    problem = at_rest(
        lambda v, u: v + 0.1 * (u - jnp.linalg.norm(v) * v), lambda v, u: ((v - 1) ** 2).sum() + 0.01 * u @ u
    )
    config = dhp.Config.create(0.95, num_steps=1500, hidden=(8,))
    state, v = dhp.train(config, KEY, problem)[0], jnp.zeros(2)
    for _ in range(40):
        v = problem.dynamics(KEY, v, dhp.policy(config, state, problem, v))
    np.testing.assert_allclose(v, 0.96, atol=0.08)


@pytest.mark.parametrize(
    ("problem", "message"),
    [
        (
            at_rest(lambda v, u: v + u + jnp.linalg.norm(0 * v), lambda v, u: v @ v),
            "the derivative of dynamics",
        ),
        (at_rest(lambda v, u: v + u, lambda v, u: v @ v + jnp.log(u[0] - 2), low=0, high=1), "the cost"),
    ],
    ids=["kink", "domain"],
)
def test_what_is_not_finite_is_named_and_the_rate_is_not_blamed(problem, message):
    with pytest.raises(dhp.Diverged, match=f"{message} is not finite in 32 of 32") as caught:
        dhp.train(dhp.Config.create(num_steps=4, hidden=(), batch=4, lookahead=2), KEY, problem)
    assert "rates" not in str(caught.value)


def test_a_models_kink_is_named():
    family = FAMILY.replace(model=lambda p, x: p * x + jnp.sqrt(jnp.maximum(x, 0) * p))
    with pytest.raises(dhp.Diverged, match="the model's derivative is not finite for"):
        context.train(context.Config.create(num_steps=4, leaves=0, lookahead=4), KEY, family)


def test_a_policy_that_never_reaches_a_bonus_is_said_to_be_idle():
    """The continuous mountain car (Moore, 1990)."""

    def dynamics(key, s, u):
        speed = jnp.clip(s[1] + 0.0015 * u[0] - 0.0025 * jnp.cos(3 * s[0]), -0.07, 0.07)
        return jnp.stack([jnp.clip(s[0] + speed, -1.2, 0.6), speed])

    problem = dhp.Problem(
        dynamics,
        lambda s, u, following: 0.1 * u[0] ** 2 - 100 * (following[0] >= 0.45),
        lambda key: jnp.array([jax.random.uniform(key, minval=-0.6, maxval=-0.4), 0]),
        1,
        done=lambda s: s[0] >= 0.45,
        low=-1,
        high=1,
    )
    with pytest.warns(dhp.Idle, match="no better than no action"):
        assert dhp.train(dhp.Config.create(num_steps=300, hidden=()), KEY, problem)[0].idle
