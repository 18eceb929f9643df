"""XLA's hints change no result, and one switch takes them from every learner. CI runs these optimised too."""

import contextlib
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl_tree
from jaxrl_tree import context, tree
from jaxrl_tree.agents import agent
from jaxrl_tree.context import control
from jaxrl_tree.core import device
from jaxrl_tree.core.xla import fusion
from jaxrl_tree.tasks import bandits, families, plants
from tests import seeds
from tests.conftest import RULES, make_config

pytestmark = pytest.mark.fusion
cpu_only = pytest.mark.skipif(not device.on_cpu(), reason="only a CPU gets the hints")
KEYS = jax.vmap(jax.random.key)(seeds.seed() + jnp.arange(2))
SINE = bandits.make("sine", KEYS[0]).task
STEPS = 400


@contextlib.contextmanager
def unfused():
    jaxrl_tree.set_fusion(False)
    try:
        yield
    finally:
        jaxrl_tree.set_fusion(True)


def young(rule, key, **settings):
    """Rounding differs between programs, and learning amplifies it, so runs are compared while young."""
    config = make_config(rule, 1, [-1.5], [1.5], depth=3, **settings)
    return tree.train(config, key, SINE, 2 * STEPS if rule == "create" else STEPS)[1]  # until it has split


def assert_same_run(a, b):
    np.testing.assert_array_equal(a.leaves, b.leaves)
    np.testing.assert_allclose(a.response, b.response, atol=2e-3)
    assert a.leaves[..., -1].min() > 1


@pytest.mark.parametrize("rule", RULES)
def test_a_tree_is_the_same_with_fusion_off_and_as_one_masked_program(rule, monkeypatch):
    fused = young(rule, KEYS[0])
    with unfused():
        assert_same_run(young(rule, KEYS[0]), fused)

    monkeypatch.setattr(device, "on_cpu", lambda: False)
    jax.clear_caches()
    batched = jax.jit(jax.vmap(lambda key: young(rule, key))).trace(KEYS)
    jax.clear_caches()
    assert not re.search(r"\b(while|cond|\w*callback)\[", str(batched.jaxpr)), "the host would have to look"
    assert_same_run(jax.tree.map(lambda x: x[0], batched.lower().compile()(KEYS)), fused)


def test_a_discerner_is_the_same_with_fusion_off():
    family = families.mlp(KEYS[0]).replace(noise=0.05)
    discerner = context.init(context.Config.create(leaves=4, capacity=16), KEYS[0], family).discerner
    stream = context.exam(KEYS[0], family, 1, 20)
    fused = context.track(discerner, context.prior(discerner), stream.xs, stream.ys)[1]
    with unfused():
        plain = context.track(discerner, context.prior(discerner), stream.xs, stream.ys)[1]
    np.testing.assert_allclose(plain, fused, atol=2e-3)
    np.testing.assert_allclose(fused[-1], stream.params[-1], atol=0.15)


@cpu_only
def test_one_switch_takes_the_hints_from_every_learner():
    config, plant, key = tree.Config.create(1, [-1.0], [1.0]), plants.cart_pole(), KEYS[0]
    controller = jax.eval_shape(lambda: control.init(control.Config.create(), key, plant).controller)
    log, rig = (
        tree.Log.create(np.ones((3, 1)), np.ones((3, 1)), np.ones(3), np.ones(3)),
        jaxrl_tree.Agent(config),
    )
    programs = [
        lambda _: tree.train(config, key, SINE, 5),
        lambda _: tree.fit(config, tree.init(config), key, log),
        lambda _: agent._learn_and_act(rig._packing, rig._latest[0][0], jnp.zeros(8)),
        lambda controller: context.evaluate(controller.discerner, key, _family(controller, plant), 1, 2),
        lambda controller: control.simulate(controller, key, plant, 5),
    ]
    for program in programs:
        assert "xla_cpu_small_call" in str(jax.make_jaxpr(program)(controller))
        with unfused():
            assert "xla_metadata" not in str(jax.make_jaxpr(program)(controller))
    assert "xla_cpu_small_call" not in str(jax.make_jaxpr(lambda: young("create", key, fuse=False))())


def _family(controller, plant):
    return control.observer.family(plant, controller.policy.units.action, controller.slack)


@cpu_only
@pytest.mark.parametrize("rule", ["create", "paper"])
def test_a_users_vmap_is_one_kernel_that_never_copies_the_tree(rule):
    config = make_config(rule, 1, [-1.5], [1.5], depth=7)
    compiled = jax.jit(jax.vmap(lambda key: tree.train(config, key, SINE, 20_000)[1])).lower(KEYS).compile()
    np.testing.assert_allclose(
        compiled(KEYS).response[0, :200], young(rule, KEYS[0]).response[:200], atol=2e-3
    )
    blocks = {block.split()[0]: block for block in compiled.as_text().split("\n\n") if block.strip()}

    def reach(lines):
        called = set(re.findall(r"(?:body|condition|to_apply)=(%[\w.\-]+)", "\n".join(lines)))
        return lines + [line for name in called for line in reach(blocks[name].splitlines())]

    # XLA makes small kernels of its own as well, but lets those be inlined.
    hinted = r'to_apply=(%[\w.\-]+).*inlineable="false",xla_cpu_small_call="true"'
    (kernel,) = re.findall(hinted, compiled.as_text())
    inside = reach(blocks[kernel].splitlines())
    loops = [line for line in inside if " while(" in line and "f32[20000]" in line]
    assert len(loops) == 1, "the loop over the steps of one seed"
    step = reach(loops)
    assert [line for line in step if "f32[255," in line]
    assert not [line for line in step if re.search(r"= [fs]32\[255,\S* copy\(", line)]


def test_a_kernel_survives_unused_and_constant_operands():
    def kernel(x, unused, constant):
        return fusion.one_kernel(
            lambda x, _, c: jax.lax.fori_loop(0, 5, lambda i, x: x * c, x), x, unused, constant
        )

    twice = jax.jit(lambda x: jax.lax.fori_loop(0, 2, lambda i, x: kernel(x, jnp.ones(3), jnp.array(2.0)), x))
    assert twice(1.0) == 1024


@pytest.mark.parametrize(
    "work", [jnp.sort, lambda x: jnp.tile(x, (2000, 1)).sum(0), lambda x: jnp.linalg.solve(jnp.diag(x), x)]
)
def test_what_the_kernel_emitter_lacks_still_runs(work):
    x = jnp.array([3.0, 1.0, 2.0])
    assert fusion.obstacles(jax.make_jaxpr(work)(x).jaxpr)
    np.testing.assert_allclose(jax.jit(lambda x: fusion.one_kernel(work, x))(x), work(x))
