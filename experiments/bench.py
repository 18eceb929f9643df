"""The tree's speed beside its peers, and how its time and memory grow. Run it on a quiet machine."""

import dataclasses
import functools
import json
import math
import resource
import shlex
import subprocess
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.compilation_cache import compilation_cache

from experiments import _cats
from experiments._report import Flags, Report, launch
from jaxrl_tree import Agent, Record, sweep, tree
from jaxrl_tree.core import checks
from jaxrl_tree.tasks import bandits

Rows = list[dict[str, Any]]
STEPS = 20_000


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings(Flags):
    """Flags."""

    baseline: str | None = None
    """A command that prints other code's microseconds per decision as {"1x1": ..., "8x2": ...}."""
    long: bool = False
    """First measure the peak memory of 1,024 seeds of 100,000 steps."""


def seconds(call: Callable[[], Any], repeats: int = 1) -> float:
    """The least wall time, which a shared machine disturbs least."""
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        jax.block_until_ready(call())
        times.append(time.perf_counter() - start)
    return min(times)


def learner(dx: int, dy: int, steps: int, depth: int = 7) -> Callable[[jax.Array], Any]:
    """A run on sine, or with more stimuli on a linear map."""
    slopes = np.random.default_rng(0).normal(size=(dy, dx))
    slopes *= 0.7 / np.linalg.norm(slopes, axis=1, keepdims=True)

    def draw(key: jax.Array, step: jax.Array) -> tuple[jax.Array, Any]:
        x = jax.random.uniform(key, (dx,), minval=-1)
        return x, jnp.sin(jnp.pi * x) if dx == 1 else slopes @ x

    task = tree.Task(
        draw, lambda key, best, y: jnp.exp(-((y - best) ** 2).sum() / (0.02 if dx == 1 else 0.18))
    )
    config, record = (
        tree.Config.create(dx, [-1.5] * dy, [1.5] * dy, depth=depth),
        Record(100, True, ["reward"]),
    )
    return lambda key: tree.train(config, key, task, steps, record=record)


def measure(dx: int = 1, dy: int = 1, seeds: int = 1, steps: int = STEPS, depth: int = 7) -> dict[str, Any]:
    """One row: a user's `jit`, or `jit(vmap)`, of a whole run."""
    run, key = learner(dx, dy, steps, depth), jax.random.key(0)
    run, keys = (run, key) if seeds == 1 else (jax.vmap(run), jax.random.split(key, seeds))
    start = time.perf_counter()
    compiled = jax.jit(run).lower(keys).compile()
    compiling, memory = time.perf_counter() - start, compiled.memory_analysis()
    spent = seconds(
        lambda: compiled(keys), 30 if seeds * steps * dx < 2 * 10**5 else 2 if seeds < 1000 else 1
    )
    return {
        "size": f"{dx}x{dy}",
        "seeds": seeds,
        "steps": steps,
        "depth": depth,
        "us per decision": 1e6 * spent / (seeds * steps),
        "compilation, s": compiling,
        "working MB": getattr(memory, "temp_size_in_bytes", np.nan) / 1e6,
        "result MB": getattr(memory, "output_size_in_bytes", np.nan) / 1e6,
    }


def latencies(exchange: Callable[[float, Callable[[float], float]], Any], steps: int) -> np.ndarray:
    """The median and 99th percentile, in microseconds, of one decision and its reward on sine."""
    times = []
    for x in np.random.default_rng(0).uniform(-1, 1, steps).tolist():
        pay = functools.partial(lambda best, y: math.exp(-((y - best) ** 2) / 0.02), math.sin(math.pi * x))
        start = time.perf_counter()
        exchange(x, pay)
        times.append(time.perf_counter() - start)
    return 1e6 * np.percentile(times[1:], [50, 99])


def beside(work: str, ours: float, peer: str, theirs: float) -> dict[str, Any]:
    """One comparison, in microseconds."""
    return {"work": work, "ours, us": ours, "beside": peer, "its us": theirs, "our rate / its": theirs / ours}


def vowpal_wabbit(sine: float, report: Report) -> Rows:
    """CATS with the settings that suit sine."""
    cats, lines = _cats.workspace(0.05, 0.15), []
    agent = Agent(tree.Config.create(1, [-1.5], [1.5]))

    def theirs(x: float, pay: Callable[[float], float]) -> None:
        context = f"| b{int(8 * (x + 1))}"
        action, density = cats.predict(context)
        lines.append(f"ca {action}:{0.5 - pay(action - 1.5)}:{density} {context}")
        cats.learn(lines[-1])

    def ours(x: float, pay: Callable[[float], float]) -> None:
        ticket, response = agent.ask([x])
        agent.tell(ticket, pay(response.item()))

    (median, worst), (our_median, our_worst) = latencies(theirs, STEPS), latencies(ours, STEPS)
    cats.finish()
    (file := report.folder / "cats.txt").write_text("\n".join(10 * lines))
    from_file = (
        1e6 * seconds(lambda: _cats.workspace(0.05, 0.15, more=["-d", str(file)]).finish()) / (10 * STEPS)
    )
    file.unlink()
    return [
        beside("run, sine", sine, "CATS from Python", median),
        beside("run, sine", sine, "CATS from a file", from_file),
        beside("ask and tell, median", our_median, "CATS from Python", median),
        beside("ask and tell, 99th percentile", our_worst, "CATS from Python", worst),
    ]


def gmr() -> Rows:
    """Condition and sample the 32 leaves of one tree. Ours is a jitted batch, and gives the density too."""
    config, key = tree.Config.paper(1, [-1.5], [1.5], depth=5), jax.random.key(0)
    state, history = tree.train(config, key, bandits.make("sine", key).task, STEPS)
    weights, joint = tree.distribution.gaussians(config, state)
    masses = np.asarray(weights, float)
    used = masses > 0
    means, covariances = (np.asarray(x, float)[used] for x in (joint.mean, joint.covariance))
    model = checks.optional("gmr", "peers").GMM(used.sum(), masses[used] / masses.sum(), means, covariances)
    theirs = seconds(lambda: model.condition([0], np.array([0.3])).sample(1), 50)
    draw = functools.partial(
        jax.vmap(tree.act, (None, None, 0, 0)), config, state, jax.random.split(key, STEPS)
    )
    ours = seconds(lambda: draw(history.stimulus), 7) / STEPS
    return [beside(f"condition and sample, {used.sum()} components", 1e6 * ours, "gmr", 1e6 * theirs)]


def cores() -> Rows:
    """The extra time for 256 more runs, so that tracing cancels. Compilation comes from the cache."""
    jax.config.update("jax_enable_compilation_cache", True)
    compilation_cache.reset_cache()
    run = learner(1, 1, STEPS)

    def spend(seeds: int, workers: int) -> float:
        return seconds(
            lambda: sweep.run(lambda key: run(key)[1].reward, seeds, workers=workers, progress=False)
        )

    rounds = [[spend(2, 1), spend(258, 2), spend(258, 1)] for _ in range(2)]
    idle, two, one = 1e6 * np.min(rounds, 0) / (256 * STEPS)
    return [beside("sweep on 2 cores", two - idle, "1 core", one - idle)]


def main(flags: Settings, report: Report) -> None:
    """Compilation is measured apart, with the cache off."""
    jax.config.update("jax_enable_compilation_cache", False)
    if flags.tiny:
        report.table("growth", [measure(steps=200)])
        return
    if flags.long:
        row = measure(seeds=1024, steps=100_000)
        report.table("long", [row | {"peak MB": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024}])
    sizes = [{}, {"seeds": 256}, {"dx": 8, "dy": 2}, {"seeds": 25}, {"steps": 10 * STEPS}, {"depth": 11}]
    sizes += [
        {"seeds": 25, "depth": 11},
        {"dx": 32, "dy": 6},
        {"dx": 80, "dy": 20, "steps": 2000, "depth": 4},
    ]
    if jax.default_backend() != "cpu":
        sizes += [{"seeds": 1024}, {"seeds": 65_536, "steps": 2000}]
    rows = [measure(**size) for size in sizes]
    report.table("growth", rows)

    peers = []
    if flags.baseline:
        outside = json.loads(
            subprocess.run(shlex.split(flags.baseline), check=True, capture_output=True).stdout
        )
        for row in rows[:3]:
            peers.append(
                beside(
                    f"run, {row['size']}, {row['seeds']} seeds",
                    row["us per decision"],
                    "baseline",
                    outside[row["size"]],
                )
            )
    report.table("peers", peers + vowpal_wabbit(rows[0]["us per decision"], report) + gmr() + cores())


if __name__ == "__main__":
    launch(main, Settings, __file__)
