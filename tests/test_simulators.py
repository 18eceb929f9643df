"""Models that offer one mode of differentiation. The manual's page runs a controller on each."""

import diffrax
import jax
import jax.numpy as jnp
import mujoco
import numpy as np
import pytest
from mujoco import mjx

from jaxrl_tree import context, dhp
from jaxrl_tree.context import control
from jaxrl_tree.core import derivatives
from tests import seeds

KEY = seeds.key()
ARM = mujoco.MjModel.from_xml_string("""<mujoco><option timestep="0.02"/><worldbody><body>
<joint name="j" axis="0 1 0" range="-30 30"/><inertial pos="0.4 0 0" mass="1" diaginertia="0.01 0.01 0.01"/>
</body></worldbody><actuator><motor joint="j"/></actuator></mujoco>""")


def decay(rate, state, action):
    term = diffrax.ODETerm(lambda t, y, _: action - rate * y)
    return diffrax.diffeqsolve(term, diffrax.Heun(), 0.0, 0.2, 0.05, state, max_steps=8).ys[-1]


def swing(payload, state, torque):
    model = mjx.put_model(ARM)
    model = model.replace(body_mass=model.body_mass.at[1].add(payload))
    data = mjx.step(model, mjx.make_data(ARM).replace(qpos=state[:1], qvel=state[1:], ctrl=torque))
    return jnp.concatenate([data.qpos, data.qvel])


SIMULATORS = pytest.mark.parametrize(("step", "mode"), [(decay, "reverse"), (swing, "forward")])


@SIMULATORS
def test_both_modes_match_finite_differences(step, mode):
    def flat(z):
        return step(z[0], z[1:3], z[3:])

    def wrapped(z):
        return derivatives.call(mode, flat, z)

    point = jnp.array([0.5, 0.56, 1.0, 0.3])  # the arm is past its limit, so the solver is at work
    assert derivatives.offered("step", flat, point) == mode
    above, below = jax.jit(jax.vmap(jax.vmap(flat)))(point + 0.005 * jnp.stack([jnp.eye(4), -jnp.eye(4)]))
    for jacobian in jax.jit(lambda z: (jax.jacfwd(wrapped)(z), jax.jacrev(wrapped)(z)))(point):
        np.testing.assert_allclose(jacobian, (above - below).T / 0.01, rtol=0.03, atol=2e-3)


@SIMULATORS
def test_a_discerner_finds_a_simulators_constant(step, mode):
    family = context.Family(
        lambda p, x: step(p, x[:2], x[2:]),
        lambda key: jax.random.uniform(key, minval=0.5, maxval=2),
        lambda key: jax.random.uniform(key, (3,), minval=-0.4, maxval=0.4),
        noise=1e-4,
    )
    config = context.Config.create(num_steps=3, leaves=0, batch=2, lookahead=2, episode_length=4)
    # Training compiles for a minute, so it is tried on one of the two.
    state = context.train(config, KEY, family)[0] if step is decay else context.init(config, KEY, family)
    stream = context.exam(KEY, family, 1, 20)
    belief = context.track(state.discerner, context.prior(state.discerner), stream.xs, stream.ys)[0]
    assert belief.params == pytest.approx(float(stream.params[-1]), abs=0.05) and not state.actor.skipped


def test_recordings_are_fitted_through_diffrax():
    xs, rates = np.linspace(0.5, 2, 6), np.linspace(1, 3, 8)
    units = {i: (xs, xs * np.exp(-0.2 * rate) + 1e-3 * (-1) ** np.arange(6)) for i, rate in enumerate(rates)}
    population = context.from_recordings(lambda rate, x: decay(rate, x, 0.0), 1.0, units)
    assert population.mean == pytest.approx(2, abs=0.05)


def test_a_model_with_no_derivative_is_refused_before_training():
    def step(gain, s, u):
        return jax.pure_callback(np.sin, s, s + gain * u, vmap_method="expand_dims")

    def start(key):
        return jax.random.normal(key, (1,))

    calls = [
        lambda: dhp.train(
            dhp.Config.create(),
            KEY,
            dhp.Problem(lambda k, s, u: step(1.0, s, u), lambda s, u, _: s @ s, start, 1),
        ),
        lambda: control.train(
            control.Config.create(), KEY, control.Plant(step, start, lambda s, u, _: s @ s, start, 1)
        ),
        lambda: context.train(
            context.Config.create(), KEY, context.Family(lambda p, x: step(p, x, x), start, start)
        ),
    ]
    for call in calls:
        with pytest.raises(
            ValueError, match=r"no derivative in forward mode .* or in reverse mode .*custom_jvp"
        ):
            call()
