"""The discerners' time per observation on the paper's network, beside dynamax's jitted EKF."""

import functools
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from experiments import _report
from jaxrl_tree import context
from jaxrl_tree.baselines import filters
from jaxrl_tree.core import checks
from jaxrl_tree.tasks import families


def dynamax_ekf(family: context.Family, stream: context.Exam) -> Callable[[], Any]:
    """A random walk of the parameters, seen through the same model."""
    ssm, eye = checks.optional("dynamax.nonlinear_gaussian_ssm", "peers"), jnp.eye(4)
    params = ssm.ParamsNLGSSM(jnp.zeros(4), eye / 3, lambda p, x: p, 1e-3 * eye, family.model, 1e-3 * eye)
    means = jax.jit(lambda xs, ys: ssm.extended_kalman_filter(params, ys, inputs=xs).filtered_means)
    return functools.partial(means, stream.xs, stream.ys)


def seconds(call: Callable[[], Any]) -> float:
    """CPU time, summed over threads."""
    start = time.process_time()
    jax.block_until_ready(call())
    return time.process_time() - start


def main(flags: _report.Flags, report: _report.Report) -> None:
    jax.config.update("jax_enable_compilation_cache", False)  # compilation is part of what is measured
    key = flags.keys()[0]
    family = families.mlp(key)
    stream = context.exam(key, family, 40 if flags.tiny else 400)
    discerners = {
        "baselines.filters.ekf": filters.ekf(key, family, process=1e-3, relative=0.03, threshold=15)
    }
    calls, training = {}, {}
    if not flags.tiny:
        calls["dynamax EKF"] = dynamax_ekf(family, stream)
        for name, config in (
            ("default, memory on", context.Config.create()),
            ("paper", context.Config.paper()),
        ):
            start = time.perf_counter()
            discerners[name] = jax.block_until_ready(context.train(config, key, family))[0].discerner
            training[name] = time.perf_counter() - start
    for name, discerner in discerners.items():
        calls[name] = functools.partial(
            context.track, discerner, context.prior(discerner), stream.xs, stream.ys
        )

    first = {name: seconds(call) for name, call in calls.items()}
    # In turns, so that a change in the machine's load falls on all alike.
    times = np.median([[seconds(call) for call in calls.values()] for _ in range(7)], 0)
    rows = [
        {
            "filter": name,
            "us per observation": 1e6 * spent / len(stream.ys),
            "rate / first row": times[0] / spent,
            "compilation, CPU s": first[name] - spent,
            "training with compilation, wall s": training.get(name),
        }
        for name, spent in zip(calls, times, strict=True)
    ]
    report.table("speed", rows)


if __name__ == "__main__":
    _report.launch(main, _report.Flags, __file__)
