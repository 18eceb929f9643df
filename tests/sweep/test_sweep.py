import functools
import os
import socket
import subprocess
import sys
import threading
import time
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxrl_tree import store, sweep, tree
from jaxrl_tree.core import checks
from jaxrl_tree.sweep import runner
from tests.sweep import job

run = functools.partial(sweep.run, progress=False)


def assert_same(a, b):
    jax.tree.map(np.testing.assert_array_equal, a, b)


def toy(key, rate=1.0, size=3):
    draws = jax.random.normal(key, (size,))
    return {"total": checks.setting("rate", rate) * draws.sum(), "first": draws[:2]}


def launch(*arguments):
    environment = os.environ | {"JAX_PLATFORMS": "cpu"}
    return subprocess.Popen([sys.executable, job.__file__, *map(str, arguments)], env=environment)


def chunks(folder):
    return {path.name: path.stat().st_ino for path in folder.glob("runs-*")}


@pytest.fixture(scope="module")
def result():
    return run(toy, [5, 7], {"rate": np.logspace(-1, 1, 3), "size": [2, 4]}, static="size")


@pytest.fixture(scope="module")
def walked():
    with jax.default_device(jax.devices("cpu")[0]):
        return run(job.walk, **job.GRID).values


def test_each_cell_is_the_plain_call(result):
    assert result.values["first"].shape == (3, 2, 2, 2)
    for rate, size, seed in (0.1, 4, 5), (10, 2, 7):
        expected = toy(jax.random.key(seed), rate, size)
        assert result.sel(rate=rate, size=size, seed=seed).values["total"] == pytest.approx(expected["total"])
    with pytest.raises(ValueError, match="rate has no value 3"):
        result.sel(rate=3)


def test_a_frame_has_a_row_per_run_or_per_history_row(result):
    frame = result.map(lambda values: values["total"]).to_frame()
    assert list(frame) == ["rate", "size", "seed", "value"] and len(frame) == 12
    row = result.to_frame().query("rate == 10 and size == 2 and seed == 7 and row == 1").squeeze()
    assert (row["total"], row["first"]) == (
        result.values["total"][2, 0, 1],
        result.values["first"][2, 0, 1, 1],
    )


def test_numbers_share_one_compilation_and_names_do_not(monkeypatch):
    compiled, compile_ = [], runner._compile
    monkeypatch.setattr(runner, "_compile", lambda *args: compiled.append(1) or compile_(*args))
    out = run(
        lambda key, a, f: (getattr(jnp, f)(a), key), 3, {"a": [1.0, 2.0], "f": ["sin", "cos"]}, workers=1
    )
    assert len(compiled) == 2
    assert out.sel(a=2, f="cos", seed=1).values == (pytest.approx(np.cos(2)), jax.random.key(1))


def test_chunks_and_workers_leave_a_chaotic_run_unchanged(walked):
    assert_same(run(job.walk, **job.GRID, chunk=7, workers=3).values, walked)


def test_the_accelerator_form_gives_the_same_values(result, monkeypatch):
    monkeypatch.setattr(runner, "_batched", lambda: True)
    batched = run(toy, [5, 7], {"rate": np.logspace(-1, 1, 3), "size": [2, 4]}, static="size", chunk=4)
    jax.tree.map(functools.partial(np.testing.assert_allclose, rtol=1e-5), batched.values, result.values)


def test_a_short_run_overtakes_a_long_one(monkeypatch):
    """So two programs really are in progress at once, which XLA does not allow the ones it thinks cheap."""
    order, begun, compile_ = [], threading.Event(), runner._compile

    def watched(*args):
        inner = compile_(*args)

        def compute(runs):
            if runs[0]:
                begun.wait()
                time.sleep(0.05)
            begun.set()
            rows = inner(runs)
            order.append(int(runs[0]))
            return rows

        return compute

    monkeypatch.setattr(runner, "_compile", watched)
    monkeypatch.setattr(runner, "_batched", lambda: False)
    spin = lambda key, trips: jax.lax.fori_loop(0, trips, lambda i, x: jnp.cos(x), 0.0)  # noqa: E731
    run(spin, 1, {"trips": [50_000_000, 1]}, workers=2)
    assert order == [1, 0]


def test_a_killed_sweep_resumes_without_redoing_work(walked, tmp_path):
    process = launch(tmp_path, tmp_path / "out")
    while len(chunks(tmp_path)) < 2 and process.poll() is None:
        time.sleep(0.002)
    process.kill()
    process.wait()
    before = chunks(tmp_path)
    assert 2 <= len(before) < 24
    assert_same(run(job.walk, **job.GRID, folder=tmp_path, chunk=1).values, walked)
    assert before.items() <= chunks(tmp_path).items()
    assert len(chunks(tmp_path)) == len(before) + 48 - 2 * len(before)


def test_two_processes_share_the_work_and_both_get_all_of_it(walked, tmp_path):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{free.getsockname()[1]}"
    processes = [launch(tmp_path / str(i), tmp_path / f"out{i}", address, i) for i in range(2)]
    try:
        assert [process.wait(240) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    for i in range(2):
        assert len(chunks(tmp_path / str(i))) == 12
        assert_same(store.load(tmp_path / f"out{i}", walked), walked)


class Pair(NamedTuple):
    z: jax.Array
    a: jax.Array


def learn(key, rate, mode):
    config = tree.Config.create(1, [0.0], [1.0], depth=1)
    return {"pair": Pair(rate * jax.random.normal(key, (2,)), rate), "key": key, "tree": tree.init(config)}


def test_a_folder_opens_without_the_function_and_resumes_with_it(tmp_path):
    settings = {"rate": [np.float64(0.5), np.inf], "mode": [("a", 1), len]}
    result = run(learn, 3, settings, folder=tmp_path, chunk=2)
    assert_same(store.flatten(run(learn, 3, settings, folder=tmp_path).values), store.flatten(result.values))
    bare, shaped = sweep.load(tmp_path), sweep.load(tmp_path, like=learn(jax.random.key(0), 1.0, None))
    assert bare.axes == {
        "rate": [0.5, np.inf],
        "mode": [("a", 1), "<built-in function len>"],
        "seed": [0, 1, 2],
    }
    assert_same(store.flatten(shaped.values), store.flatten(result.values))
    assert_same(bare.values["pair"], result.values["pair"]._asdict())
    assert_same(bare.sel(rate=0.5, seed=1).values["tree"], result.sel(rate=0.5, seed=1).values["tree"])


def test_an_unfinished_folder_opens_only_when_asked(tmp_path):
    with pytest.raises(ValueError, match="not a sweep's folder"):
        sweep.load(tmp_path)
    result = run(toy, 4, folder=tmp_path, chunk=2)
    (tmp_path / "runs-0-1.safetensors").unlink()
    with pytest.raises(ValueError, match="has 2 of its 4 runs"):
        sweep.load(tmp_path)
    assert sweep.load(tmp_path, partial=True).values["total"].tolist() == [
        None,
        None,
        *result.values["total"][2:],
    ]


def shifted(data):
    return lambda key, rate: jax.jit(lambda x: x + data)(rate).sum()


@pytest.mark.parametrize(
    ("function", "seeds", "rates", "message"),
    [
        (shifted(np.zeros(5000)), 3, [1.0], r"its seed is \[0, 1\], not \[0, 1, 2\]"),
        (shifted(np.zeros(5000)), 2, [2.0], r"its rate is \[1.0\], not \[2.0\]"),
        (shifted(np.eye(1, 5000, 2500)[0]), 2, [1.0], "the function differs"),
        (lambda key, rate: rate + 0.5, 2, [1.0], "the function differs"),
    ],
)
def test_a_folder_with_other_settings_is_refused_and_left_alone(tmp_path, function, seeds, rates, message):
    run(shifted(np.zeros(5000)), 2, {"rate": [1.0]}, folder=tmp_path)
    before = chunks(tmp_path)
    with pytest.raises(ValueError, match=message):
        run(function, seeds, {"rate": rates}, folder=tmp_path)
    assert (run(shifted(np.zeros(5000)), 2, {"rate": [1.0]}, folder=tmp_path).values == 5000).all()
    assert chunks(tmp_path) == before


@pytest.mark.parametrize(
    ("seeds", "settings", "message"),
    [
        (0, {}, "seeds must be"),
        ([1, 1], {}, "seed repeats"),
        (2, {"rate": 0.1}, "rate must be a list"),
        (2, {"rate": [1.0, np.nan]}, "rate must not be NaN"),
        (2, {"rate": [1.0, -1.0]}, "rate must be a finite number"),
        (10**9, {}, "expected at most"),
        (2, {"size": [2, 3]}, "static="),
    ],
)
def test_bad_arguments_are_named(seeds, settings, message):
    with pytest.raises((ValueError, TypeError), match=message):
        run(toy, seeds, settings)


def test_a_folder_is_not_resumed_with_other_random_numbers(tmp_path):
    sweep.run(jax.random.normal, 2, folder=tmp_path, progress=False)
    with jax.threefry_partitionable(False), pytest.raises(ValueError, match="jax_threefry_partitionable"):
        sweep.run(jax.random.normal, 2, folder=tmp_path, progress=False)


@pytest.mark.parametrize("start", [3_000_000_000, 1.8e9])
def test_settings_that_jax_cannot_hold_reach_the_function_whole(start):
    result = sweep.run(
        lambda key, t: jnp.float32(t - start), 1, {"t": [start + 1, start + 2]}, progress=False
    )
    assert result.values.ravel().tolist() == [1, 2]
