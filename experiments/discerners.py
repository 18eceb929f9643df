"""The discerners against tuned filters on the paper's models, the critic's part, and figures 1, 2 and 4."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, PRNGKeyArray
from matplotlib.figure import Figure

from experiments import _report
from experiments._report import covered
from jaxrl_tree import context, dhp, stats
from jaxrl_tree.baselines import filters
from jaxrl_tree.plot import context as plot
from jaxrl_tree.tasks import families

Method = Callable[[PRNGKeyArray, context.Family], context.Discerner]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Flags(_report.Flags):
    tasks: tuple[str, ...] = tuple(families.FAMILIES)
    """The families to compare on."""
    figures: bool = True
    """Redraw the paper's figures."""


def trained(config: context.Config) -> Method:
    def method(key: PRNGKeyArray, family: context.Family) -> context.Discerner:
        try:
            return context.train(config, key, family)[0].discerner
        except dhp.Diverged as error:
            return error.state.discerner  # it guesses NaN, which scores as never recovering

    return method


def untold(key: PRNGKeyArray, family: context.Family) -> context.Discerner:
    """Told of no drift and no outliers, and that jumps are a hundred times rarer than they are."""
    return OURS["default"](
        key, family.replace(dwell=100 * family.dwell, drift=0.0, outliers=0.0, outlier_noise=0.0)
    )


def tuned(make: Method, passes: int, jumps: int) -> Method:
    return lambda key, family: filters.tune(make(key, family), key, family, jumps=jumps, passes=passes)


BASELINES = {
    "SGD": tuned(filters.sgd, 1, 10),
    "Adam": tuned(filters.adam, 1, 10),
    "Gauss-Newton": tuned(filters.gauss_newton, 1, 10),
    "EKF": tuned(functools.partial(filters.ekf, process=1e-3, relative=0.03, threshold=15), 2, 30),
    "iterated EKF": tuned(
        functools.partial(filters.ekf, process=1e-3, relative=0.003, threshold=15, iterations=3), 2, 30
    ),
    "IMM": tuned(filters.imm, 2, 30),
}
OURS = {
    "paper": trained(context.Config.paper()),
    "paper, no critic": trained(context.Config.paper(bootstrap=False)),
    "default": trained(context.Config.create()),
    "default, no critic": trained(context.Config.create(bootstrap=False)),
    "default, untold": untold,
    "default, untrained": lambda key, family: context.init(context.Config.create(), key, family).discerner,
}
ONLY_ON = {
    "paper": ("paper", "noisy", "rbf", "fuzzy"),
    "paper, no critic": ("paper",),
    "default, no critic": ("paper", "quadratic"),
}


def examine(method: Method, task: str, key: PRNGKeyArray) -> tuple[Array, list[float]]:
    """One seed's errors after 40 jumps, and how often 90% intervals held the parameters and the readings."""
    family_key, train_key, exam_key = jax.random.split(key, 3)
    family = families.FAMILIES[task](family_key)
    discerner, stream = method(train_key, family), context.exam(exam_key, family, 40)
    arguments = discerner, context.prior(discerner), stream.xs, stream.ys
    trace = context.trace(*arguments)[1]
    errors = context.score(family, stream, trace.params).errors
    if trace.std is None:
        return errors, [np.nan, np.nan]
    forecast = context.forecasts(*arguments)
    return errors, [
        covered(trace.params - stream.params, trace.std),
        covered(forecast.mean - stream.ys, forecast.std),
    ]


def compare(flags: Flags, report: _report.Report) -> None:
    methods = {**BASELINES, **OURS}
    if flags.tiny:
        methods = {"SGD": filters.sgd, "paper": trained(context.Config.paper(num_steps=200))}
    tasks, keys = flags.tasks[:1] if flags.tiny else flags.tasks, flags.keys()
    figure = Figure(figsize=(10, 2.7 * -(-len(tasks) // 3)), layout="constrained")
    axes, rows = figure.subplots(-(-len(tasks) // 3), 3, squeeze=False).ravel(), []
    for task, ax in zip(tasks, axes, strict=False):
        scores, coverage = {}, {}
        for name, method in methods.items():
            if task in ONLY_ON.get(name, tasks):
                errors, coverage[name] = zip(*(examine(method, task, key) for key in keys), strict=True)
                scores[name] = context.Score(jnp.stack(errors))
        best = min(
            (name for name in scores if name in BASELINES), key=lambda name: float(scores[name].summed.mean())
        )
        for name, score in scores.items():
            sound = bool(np.isfinite(score.summed).all())
            ratio = (
                f"{stats.paired(score.summed, scores[best].summed, ratio=True):.3f}" if sound else "diverged"
            )
            rows.append(
                {
                    "task": task,
                    "method": name,
                    "recovery": np.median(score.recovery),
                    "worst seed": np.max(score.recovery),
                    "summed": np.mean(score.summed),
                    "/ best baseline": ratio,
                    "excess": np.mean(score.excess),
                    "steady": np.mean(score.steady),
                    "coverage": np.mean(coverage[name], 0)[0],
                    "of forecasts": np.mean(coverage[name], 0)[1],
                }
            )
            if "," not in name:
                plot.recovery(
                    ax,
                    score.errors[..., :41],
                    name if ax is axes[0] else None,
                    color=f"C{list(methods).index(name)}",
                )
        ax.set(title=task, ylim=(1e-4, 2))
        report.table("comparison", rows)
    report.figure("recovery", figure)


def figure_4(config: context.Config, key: PRNGKeyArray) -> Figure:
    """The paper's discerner on 10 unseen contexts."""
    family_key, train_key, exam_key = jax.random.split(key, 3)
    family = families.mlp(family_key)
    discerner, stream = trained(config)(train_key, family), context.exam(exam_key, family, 40)
    _, guesses = context.track(discerner, context.prior(discerner), stream.xs, stream.ys)
    figure = Figure(figsize=(9, 4.5), layout="constrained")
    top, bottom = figure.subplots(2, sharex=True)
    plot.guesses(top, stream.params[100:1100], guesses[100:1100])
    plot.errors(bottom, context.score(family, stream, guesses).errors[:10])
    return figure


def figures_1_and_2(key: PRNGKeyArray) -> Figure:
    """Two quadratics, learned in the order M1, M2, M1 by the paper's 1-4-4-1 network."""
    mappings = {"M1": lambda x: 0.5 * x**2 - 1, "M2": lambda x: 1 + 0.3 * x - 0.4 * x**2}
    network: Any = nn.Sequential([nn.Dense(4), jnp.tanh, nn.Dense(4), jnp.tanh, nn.Dense(1)])
    xs = jax.random.uniform(key, (3, 1000, 1), minval=-2, maxval=2)
    ys = jnp.stack([mappings[name](x) for name, x in zip(("M1", "M2", "M1"), xs, strict=True)]).reshape(-1, 1)
    xs = xs.reshape(-1, 1)

    def backpropagate(weights: Any, pair: tuple[Array, Array]) -> tuple[Any, Array]:
        error, gradient = jax.value_and_grad(lambda w: ((network.apply(w, pair[0]) - pair[1]) ** 2).sum())(
            weights
        )
        return jax.tree.map(lambda w, g: w - 0.03 * g, weights, gradient), error

    curves = {"backpropagation": jax.lax.scan(backpropagate, network.init(key, xs[0]), (xs, ys))[1]}
    model, like = context.from_flax(network, network.init(key, xs[0]), lambda path: True)
    flat, unravel = ravel_pytree(like)
    family = context.Family(
        model,
        lambda key: unravel(jax.random.normal(key, flat.shape)),
        lambda key: jax.random.uniform(key, (1,), minval=-2, maxval=2),
        noise=0.02,
        dwell=1000,
    )
    discerner = context.forget(OURS["default"](key, family))
    _, guesses = context.track(discerner, context.prior(discerner), xs, ys)
    curves["default discerner, memory empty at first"] = ((jax.vmap(model)(guesses, xs) - ys) ** 2)[:, 0]

    figure = Figure(figsize=(10, 3.2), layout="constrained")
    left, right = figure.subplots(1, 2, width_ratios=(1, 2.4))
    for name, mapping in mappings.items():
        left.plot(np.linspace(-2, 2), mapping(np.linspace(-2, 2)), label=name)
    for name, curve in curves.items():
        right.semilogy(np.arange(0, 3000, 10), np.reshape(curve, (-1, 10)).mean(1), lw=1, label=name)
    left.set(xlabel="input", ylabel="output")
    right.set(xlabel="observation: M1, then M2, then M1 again", ylabel="squared error (means of 10)")
    left.legend()
    right.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=2, frameon=False)
    return figure


def main(flags: Flags, report: _report.Report) -> None:
    if unknown := set(flags.tasks) - set(families.FAMILIES):
        raise SystemExit(f"--tasks has {sorted(unknown)}, expected some of {list(families.FAMILIES)}")
    if flags.figures:
        config = context.Config.paper(num_steps=200) if flags.tiny else context.Config.paper()
        if not flags.tiny:
            report.figure("forgetting", figures_1_and_2(flags.keys()[0]))
        report.figure("switching", figure_4(config, flags.keys()[0]))
    if flags.tasks:
        compare(flags, report)


if __name__ == "__main__":
    _report.launch(main, Flags, __file__)
