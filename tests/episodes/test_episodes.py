import chex
import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl_tree
from jaxrl_tree import EpisodicAgent, context, dhp, episodes, tree
from jaxrl_tree.episodes import exploration, learner
from jaxrl_tree.episodes.critic import Critic, Units
from jaxrl_tree.episodes.replay import Replay, Transition
from jaxrl_tree.tree.regression import regress
from tests import seeds

KEY = seeds.key()
CONFIG = episodes.Config.create(0.9, capacity=1500, depth=2, rounds=2)


def reset(key):
    x = 100 + 10 * jax.random.uniform(key, (1,), minval=-1)
    return x, x


def step(key, x, u):
    """In units of 10 about 100: x' = x + u / 2, at a cost of x^2 + u^2. Now and then a sensor fails."""
    reward = -(((x[0] - 100) / 10) ** 2 + u[0] ** 2)
    return x + 5 * u, x + 5 * u, jnp.where(jax.random.uniform(key) < 0.003, jnp.nan, 1e3 * reward), False


LINE = episodes.Environment(reset, step, [-1.0], [1.0], 8)


def filled(rewards, observations=None, actions=None, terminated=False, time=1, capacity=4096):
    n = len(rewards)
    xs = np.arange(n + 1.0)[:, None] if observations is None else observations
    columns = xs[:-1], np.zeros((n, 1)) if actions is None else actions, rewards, xs[1:]
    rows = Transition(
        *map(jnp.float32, columns),
        jnp.broadcast_to(jnp.array(terminated), n),
        jnp.broadcast_to(jnp.array(time), n),
    )
    return jax.lax.scan(
        lambda replay, row: (replay.add(row), None), Replay.empty(capacity, xs.shape[1], 1), rows
    )[0]


def test_returns_stop_at_a_termination_and_look_past_a_time_limit_in_a_ring():
    replay = filled(
        [9.0, 1, 2, 4, 8, np.nan, 16, 32],
        terminated=[False, False, True] + [False] * 5,
        time=[0, 1, 2, 0, 1, 2, 0, 1],
        capacity=6,
    )
    total, weight, following = replay.returns(jnp.array([5, 3, 1, 0]), jnp.asarray(0.5), 3)
    assert replay.count == 7 and total.tolist() == [2, 8, 32, 32]
    assert weight.tolist() == [0, 0.25, 0.25, 0.5] and following[:, 0].tolist() == [3, 5, 8, 8]


@pytest.mark.parametrize(
    ("slope", "ends", "blind"), [(0, False, True), (0.05, False, False), (0, True, False)]
)
def test_it_searches_only_while_nothing_but_effort_matters(slope, ends, blind):
    rng = np.random.default_rng(seeds.seed())
    xs, actions = rng.normal(size=(1001, 3)), rng.uniform(-1, 1, (1000, 1))
    rewards = slope * xs[1:, 0] - 1 - np.abs(actions[:, 0]) + 0.1 * rng.normal(size=1000)
    replay = filled(rewards, xs, actions, ends & (np.arange(1000) == 500))
    assert exploration.is_blind(replay, Units.of(replay.at(jnp.arange(1000)), jnp.asarray(0.9))) == blind


def test_new_units_leave_the_values_as_they_were():
    critic, z = (
        Critic.create(KEY, 3).replace(last=jax.random.normal(KEY, (65,))),
        jax.random.normal(KEY, (5, 3)),
    )
    old, new = Units(None, 3.0, 2.0), Units(None, -1.0, 5.0)
    np.testing.assert_allclose(
        3 + 2 * critic(z[:, :2], z[:, 2:]), 5 * critic.converted(old, new)(z[:, :2], z[:, 2:]) - 1, atol=1e-4
    )


def test_the_step_on_a_parabola_is_newtons_damped():
    better, stake = learner.improve(
        (lambda z, a: -((a - z) ** 2).sum(1),), jnp.array([[0.5]]), jnp.zeros((1, 1))
    )
    assert (better[0, 0], stake[0]) == pytest.approx((1 / 3.3, 2 + 1 + 0.3), rel=1e-4)


def test_a_fitted_tree_finds_a_slanted_kink_and_is_a_tree_like_any_other():
    config, xs = tree.Config.create(4, [0.0], [10.0], depth=4), 50 + jax.random.normal(KEY, (4096, 4))
    ys = 2 + jnp.abs(xs[:, :1] - xs[:, 1:2])
    state = jax.jit(regress)(config, xs[:2048], ys[:2048], jnp.ones(2048))
    assert jnp.abs(jax.vmap(lambda x: tree.greedy(config, state, x))(xs[2048:]) - ys[2048:]).mean() < 0.15
    assert state.leaves == 16 and "16" in tree.summary(config, state)
    assert tree.novelty(config, state, xs[0] + 20) > 5 * tree.novelty(config, state, xs[0] * 0 + 50)


def test_it_nears_riccatis_cost_and_a_run_cut_and_saved_is_the_same_run(tmp_path):
    first, history = episodes.train(CONFIG, KEY, LINE, 2100)
    jaxrl_tree.save(tmp_path / "half", (CONFIG, first))
    state, _ = episodes.run(*jaxrl_tree.load(tmp_path / "half"), KEY, LINE, 2100)
    chex.assert_trees_all_equal(state, episodes.run(CONFIG, first, KEY, LINE, 2100)[0])
    np.testing.assert_allclose(
        episodes.train(CONFIG, KEY, LINE, 1100)[1].reward[:1000], history.reward[:1000], rtol=1e-4
    )
    value = np.roots([0.225, -0.125, -1]).max()  # of Riccati's equation at a discount of 0.9
    gain = 0.45 * value / (1 + 0.225 * value)
    least = (
        1e3 / 3 * (1 + gain**2) * ((1 - gain / 2) ** (2 * np.arange(8))).sum()
    )  # no action costs 3 times this
    assert 0.85 < -np.nanmean(episodes.evaluate(state, KEY, LINE, 512)) / least < 1.7
    assert 0 < history.skipped.sum() == first.learner.skipped and history.ended[history.skipped].all()
    assert history.episode_return.sum() + first.episode.earned == pytest.approx(
        float(history.reward.sum()), rel=1e-3
    )
    xs, ys = max(episodes.recordings(state).values(), key=lambda pair: len(pair[0]))
    np.testing.assert_allclose(ys[:, 0], 5 * xs[:, 1], atol=1e-3)
    assert len(xs) == 8


def test_seeds_and_settings_vmap():
    def earned(key, noise):
        return episodes.train(CONFIG.replace(noise=noise), key, LINE, 1250)[1].reward

    rewards = jax.jit(jax.vmap(earned, (None, 0)))(KEY, jnp.array([0.0, 5.0]))
    np.testing.assert_array_equal(rewards[0, :1000], rewards[1, :1000])
    assert rewards[0, 1000:].mean() > rewards[1, 1000:].mean()


def test_mistakes_are_named():
    state = episodes.init(CONFIG, KEY, LINE)
    for call, message in [
        (lambda: episodes.init(CONFIG, KEY, gymnasium.make("Pendulum-v1")), "EpisodicAgent"),
        (lambda: episodes.init(CONFIG, KEY, dhp.Problem(step, step, reset, 1)), "must be bounded"),
        (
            lambda: episodes.update(CONFIG, state, KEY, episodes.Environment(reset, step, [0.0], [1.0])),
            "has learned actions",
        ),
        (
            lambda: episodes.update(
                CONFIG, state, KEY, episodes.Environment(reset, lambda *_: 0, [-1.0], [1.0])
            ),
            "step must return",
        ),
        (lambda: episodes.Environment(reset, step, [-np.inf], [1.0]), "low must be finite"),
        (
            lambda: EpisodicAgent(gymnasium.make("CartPole-v1")),
            r"action_space is Discrete\(2\), expected a Box",
        ),
        (
            lambda: EpisodicAgent(gymnasium.make("Pendulum-v1"), config=CONFIG).tell(0.0, np.zeros(3)),
            "must follow act",
        ),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    unbounded = gymnasium.make("Pendulum-v1")
    unbounded.action_space = gymnasium.spaces.Box(-np.inf, np.inf, (1,))
    with pytest.raises(ValueError, match="must be bounded"):
        EpisodicAgent(unbounded)


def test_an_agent_saved_within_an_episode_goes_on_exactly(tmp_path):
    whole, cut = (EpisodicAgent(gymnasium.make("Pendulum-v1"), seeds.seed(), CONFIG) for _ in range(2))
    returns, early = whole.learn(1600, progress=False), cut.learn(1130, progress=False)
    cut.save(tmp_path / "agent")
    cut = EpisodicAgent.load(tmp_path / "agent", gymnasium.make("Pendulum-v1"))
    np.testing.assert_array_equal(np.append(early, cut.learn(470, progress=False)), returns)
    chex.assert_trees_all_equal(cut.learner, whole.learner)
    assert len(returns) == 8 and not whole.learner.replay.rows.terminated.any()

    action = cut.act([1.0, 0.0, 0.0])
    assert action in cut.environment.action_space and not cut.tell(np.nan, [1.0, 0.0, 0.0])
    assert cut.learner.skipped == 1 and cut.greedy([1.0, 0.0, 0.0]) == pytest.approx(
        np.asarray(tree.greedy(*cut.policy, [1.0, 0.0, 0.0])), abs=1e-5
    )


def test_an_informed_environment_observes_the_one_learned_number_that_matters():
    def begin(key):
        return {"x": jnp.zeros(1), "gain": jax.random.uniform(key, minval=-1)}, jnp.zeros(1)

    def move(key, world, u):
        x = world["x"] + world["gain"] * u
        return world | {"x": x}, x, 0.0, False

    rng, units = np.random.default_rng(seeds.seed()), {}
    for unit, gain in enumerate(np.linspace(-1, 1, 100)):
        xs = rng.uniform(-1, 1, (8, 2))
        units[unit] = xs, gain * xs[:, 1:] + rng.normal(0, 0.01, (8, 1))
    informed = episodes.inform(episodes.Environment(begin, move, [-1.0], [1.0]), context.learn(KEY, units))

    def after_a_step(key):
        world = informed.begin(key)[0]
        return world[0]["gain"], informed.advance(key, world, jnp.array([0.8]))[1]

    gains, seen = jax.jit(jax.vmap(after_a_step))(jax.random.split(KEY, 32))
    assert seen.shape == (32, 2) and abs(np.corrcoef(gains, seen[:, 1])[0, 1]) > 0.98
