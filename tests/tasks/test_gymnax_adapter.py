import jax
import pytest

from jaxrl_tree import dhp, tasks
from tests import seeds

gymnax = pytest.importorskip("gymnax")


def test_the_defaults_swing_the_pendulum_up_in_the_real_environment():
    env, params = gymnax.make("Pendulum-v1")
    config, problem = dhp.Config.create(), tasks.from_gymnax(env)
    state, _ = dhp.train(config, seeds.key(0), problem)

    def episode(key):
        def step(s, _):
            action = dhp.policy(config, state, problem, {"state": s, "reward": 0.0, "done": False})
            return env.step(key, s, action, params)[1:3]

        return jax.lax.scan(step, env.reset(key, params)[1], length=200)[1].sum()

    assert jax.jit(jax.vmap(episode))(jax.random.split(seeds.key(1), 256)).mean() > -200


def test_discrete_actions_are_refused():
    with pytest.raises(ValueError, match="continuous"):
        tasks.from_gymnax("CartPole-v1")
