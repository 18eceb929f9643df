import os
import pickle
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import safetensors.numpy

from jaxrl_tree import dhp, store, tasks, tree
from jaxrl_tree.context import control
from jaxrl_tree.core.pytree import Struct, static
from jaxrl_tree.store import kinds, migrations


class Toy(Struct):
    rows: jax.Array
    depth: int = static()


def toy(depth=4, fill=0.0):
    return Toy(jnp.full((2**depth, 2), fill), depth)


@pytest.fixture
def path(tmp_path):
    store.save(tmp_path / "toy", toy(fill=1.5))
    return tmp_path / "toy"


@pytest.mark.parametrize("with_like", [True, False])
def test_every_kind_of_leaf_comes_back_bit_for_bit(tmp_path, with_like):
    def mixed(seed):
        x = np.random.default_rng(seed).normal(size=(3, 4))
        return {
            "transposed": x.T,
            "nested": (jnp.asarray(x)[0, 0], None, [jnp.asarray(x > 0), jnp.zeros((0, 2))]),
            "half": jnp.asarray(x, jnp.bfloat16),
            "odd": jnp.array([np.nan, -0.0, np.inf]) * seed,
            "key": jax.random.split(jax.random.key(seed)),
            "empty": ({}, [], {3: x[0], 4: None}),
            "python": (seed, seed / 3, seed == 1),
        }

    store.save(tmp_path / "new" / "folder" / "file", mixed(1))
    loaded = store.load(tmp_path / "new" / "folder" / "file", like=mixed(2) if with_like else None)
    assert jax.tree.map(type, loaded) == jax.tree.map(type, mixed(1))
    assert (loaded["key"] == mixed(1)["key"]).all()
    for got, expected in zip(store.flatten(loaded).values(), store.flatten(mixed(1)).values(), strict=True):
        assert (got.dtype, got.shape, got.tobytes()) == (expected.dtype, expected.shape, expected.tobytes())


def test_like_may_be_shapes_alone(path):
    assert (store.load(path, jax.eval_shape(toy)).rows == 1.5).all()


@pytest.mark.parametrize(
    ("like", "message"),
    [
        (toy(5), "depth is 4 in the file, but 5 in like"),
        (Toy(jnp.zeros((32, 2)), 4), r"rows is float32 of shape \(16, 2\).*\(32, 2\)"),
        (Toy(jnp.zeros((16, 2), int), 4), "float32.*int32"),
        (Toy({"a": jnp.zeros(1)}, 4), r"only like has .*'a'.*only the file has \['state.rows'\]"),
        ({"rows": jnp.zeros((16, 2))}, "holds a Toy, but like is a dict"),
    ],
)
def test_a_mismatch_names_both_sides(path, like, message):
    with pytest.raises(ValueError, match=message):
        store.load(path, like)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda data: b"", "truncated"),
        (lambda data: data[:40], "truncated"),
        (lambda data: data[:-1], "truncated"),
        (lambda data: data[:-1] + b"\x00", "damaged"),
        (lambda data: data.replace(b'"version":"%d"' % store.VERSION, b'"version":"9"'), "version 9, newer"),
        (lambda data: pickle.dumps(list(range(9))), "not a jaxrl_tree file"),
        (lambda data: safetensors.numpy.save({"a": np.zeros(1)}), "not a jaxrl_tree file"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(path, spoil, message):
    path.write_bytes(spoil(path.read_bytes()))
    with pytest.raises(ValueError, match=message):
        store.load(path, toy())


def test_a_failed_save_leaves_the_old_file_and_nothing_else(path, monkeypatch):
    def full(_):
        raise OSError("No space left on device")

    with pytest.raises(ValueError, match=r"state\['f'\] is a function"):
        store.save(path, {"f": full})
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        store.save(path, toy(fill=2.0))
    assert (store.load(path, toy()).rows == 1.5).all()
    assert list(path.parent.iterdir()) == [path]


def test_saving_again_keeps_links_and_permissions(path):
    path.chmod(0o600)
    (link := path.with_name("latest")).symlink_to(path)
    store.save(link, toy(fill=2.0))
    assert link.is_symlink() and path.stat().st_mode & 0o777 == 0o600
    assert (store.load(path, toy()).rows == 2).all()


def test_named_arrays_and_metadata_share_a_file(tmp_path):
    store.write(tmp_path / "f", {"a": np.ones(2)}, {"n": [1, "x"]})
    arrays, about = store.read(tmp_path / "f")
    assert (about, arrays["a"].tolist()) == ({"n": [1, "x"]}, [1, 1])
    with pytest.raises(ValueError, match=r"does not hold a saved pytree.*store\.read"):
        store.load(tmp_path / "f")


def test_configs_need_no_like_even_with_the_packages_networks(tmp_path):
    scheduled = control.with_networks(dhp.Config.paper(hidden=(3,)), tasks.cart_pole())
    configs = [tree.Config.paper(2, [0.0], [1.0], depth=3), scheduled, control.Config.create()]
    store.save(tmp_path / "configs", configs)
    chex.assert_trees_all_equal(store.load(tmp_path / "configs"), configs, strict=True)


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        (toy(), "state is a Toy, which is not one of the package's types"),
        (
            {"c": dhp.Config.create(optimiser=optax.sgd)},
            r"state\['c'\].actor_optimiser.factory is a function",
        ),
    ],
)
def test_what_is_the_users_needs_like(tmp_path, value, cause):
    store.save(tmp_path / "f", value)
    with pytest.raises(ValueError, match=f"needs like=.*{cause}"):
        store.load(tmp_path / "f")
    chex.assert_trees_all_equal(store.load(tmp_path / "f", value), value)


@pytest.mark.parametrize("kind", ["pathlib.Path", "agents.Agent", "dict"])
def test_a_file_cannot_name_a_class_that_is_not_a_record_of_the_package(tmp_path, kind):
    config = {"kind": "dhp.Optimiser", "static": {"factory": {"kind": kind, "fields": {}}}}
    for outline in [config] + [{"kind": kind}] * (kind not in kinds.CONTAINERS):
        store.write(tmp_path / "f", {}, {"outline": outline})
        with pytest.raises(ValueError, match="needs like="):
            store.load(tmp_path / "f")


def test_float64_is_not_silently_rounded(tmp_path):
    with jax.enable_x64():
        store.save(tmp_path / "f", tree.Config.create(1, [0.0], [0.1]))
    with pytest.raises(ValueError, match="float64, which JAX holds only with jax_enable_x64"):
        store.load(tmp_path / "f")


def test_every_earlier_version_has_its_step():
    assert list(migrations.STEPS) == list(range(1, store.VERSION))


@pytest.mark.parametrize(
    "dtype",
    [
        *(">f8", ">i2", "bool", "float16", "uint64", "complex64", "complex128", "longdouble", "M8[s]", "V4"),
        *(jnp.bfloat16, jnp.float8_e4m3fn, jnp.float8_e5m2, jnp.int4),
    ],
)
def test_an_array_comes_back_or_is_refused_before_the_old_file_is_touched(path, dtype):
    array, before = np.arange(4, dtype=np.int32).astype(dtype), path.read_bytes()
    try:
        store.save(path, {"x": array})
    except ValueError as error:
        assert "state['x']" in str(error) and path.read_bytes() == before and dtype not in (">f8", ">i2")
    else:
        for like in None, {"x": array}:
            assert store.load(path, like)["x"].tolist() == array.tolist()


def test_a_mask_is_not_dropped(path):
    with pytest.raises(ValueError, match="mask"):
        store.save(path, np.ma.array([1.0, 2.0], mask=[0, 1]))


def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    store.save("~/x", np.ones(2))
    assert [p.name for p in tmp_path.iterdir()] == ["home"] and store.load("~/x").tolist() == [1, 1]


def test_the_next_save_clears_what_a_killed_one_left_and_syncs_the_folder(tmp_path, monkeypatch):
    with monkeypatch.context() as kill:
        kill.setattr(os, "replace", lambda *paths: None)
        kill.setattr(Path, "unlink", lambda *args, **kwargs: None)
        for name in "x", "x", "y":
            store.save(tmp_path / name, np.ones(2))
    assert len(list(tmp_path.iterdir())) == 3
    synced = []
    monkeypatch.setattr(os, "fsync", lambda descriptor: synced.append(os.fstat(descriptor).st_ino))
    store.save(tmp_path / "x", np.ones(2))
    assert len(list(tmp_path.iterdir())) == 2, "x, and the draft that may be a save of y in progress"
    assert synced == [(tmp_path / "x").stat().st_ino, tmp_path.stat().st_ino]


def test_saves_of_one_file_at_once_all_succeed(tmp_path):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda i: store.save(tmp_path / "x", np.full(9, i)), range(100)))
    assert len(set(store.load(tmp_path / "x"))) == 1
