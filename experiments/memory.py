"""What a memory of contexts is worth with 40 parameters, beside one fitted Gaussian and flat k-means."""

import dataclasses
import time
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray
from matplotlib.figure import Figure
from sklearn.cluster import KMeans
from sklearn.covariance import OAS

from experiments import _report
from jaxrl_tree import context, stats
from jaxrl_tree.baselines import filters
from jaxrl_tree.core.gaussian import Gaussian
from jaxrl_tree.plot import context as plot
from jaxrl_tree.tasks import families

KINDS = "recurring", "clusters", "manifold", "uniform"
FIRST_TRY: dict[str, Any] = {"process": 1e-3, "relative": 0.03, "threshold": 15.0}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Flags(_report.Flags):
    tasks: tuple[str, ...] = ("40 biases", "all weights")
    """The families to compare on."""
    hundreds: bool = True
    """Also compare 16 leaves with 256, on 256 contexts and 4 seeds."""


def ekf(key: PRNGKeyArray, family: context.Family, fitted: bool) -> context.Discerner:
    """A tuned EKF. Its prior has the family's variances, or is one Gaussian fitted to 256 contexts."""
    prior = None
    if fitted:
        gaussian = OAS().fit(np.asarray(jax.vmap(family.context)(jax.random.split(key, 256))))
        prior = gaussian.location_, gaussian.covariance_
    return filters.tune(
        filters.ekf(key, family, prior=prior, offset=float(not fitted), **FIRST_TRY), key, family
    )


def with_k_means(discerner: context.Discerner) -> context.Discerner:
    """The discerner with the leaves of its tree replaced by as many flat clusters of the same points."""
    memory = discerner.rule.memory
    tree, points = memory.tree, np.asarray(memory.tree.points, float)
    leaves, eye = np.flatnonzero(tree.is_leaf), np.eye(points.shape[1])
    labels = KMeans(len(leaves), n_init=1, random_state=0).fit_predict(points)
    mean, factor, count = (np.array(x) for x in (tree.nodes.mean, tree.nodes.factor, tree.count))
    for label, leaf in enumerate(leaves):
        own = points[labels == label]
        covariance = OAS().fit(own).covariance_ if len(own) > 1 else 0
        mean[leaf], factor[leaf], count[leaf] = (
            own.mean(0),
            np.linalg.cholesky(covariance + 1e-4 * eye),
            len(own),
        )
    tree = tree.replace(nodes=Gaussian(jnp.asarray(mean), jnp.asarray(factor)), count=jnp.asarray(count))
    return discerner.replace(rule=discerner.rule.replace(memory=memory.replace(tree=tree)))


def self_taught(discerner: context.Discerner, key: PRNGKeyArray, family: context.Family) -> context.Discerner:
    """The discerner with only its own estimates of 128 contexts in its memory."""
    empty, stream = context.forget(discerner), context.exam(key, family, 127)
    return context.consolidate(empty, context.track(empty, context.prior(empty), stream.xs, stream.ys)[0])


def examine(discerner: context.Discerner, key: PRNGKeyArray, family: context.Family) -> tuple[Array, float]:
    """The errors after 40 jumps, and CPU microseconds per observation."""
    stream, belief, times = context.exam(key, family, 40), context.prior(discerner), []
    for _ in range(2):
        start = time.process_time()
        _, guesses = jax.block_until_ready(context.track(discerner, belief, stream.xs, stream.ys))
        times.append(time.process_time() - start)
    return context.score(family, stream, guesses).errors, 1e6 * min(times) / len(stream.ys)


def one_seed(task: str, key: PRNGKeyArray) -> dict[str, dict[str, tuple[Array, float]]]:
    """Results by kind of context and method. The first method of each kind is the one to beat."""
    family_key, train_key, past_key, exam_key = jax.random.split(key, 4)
    base, results, ours = families.FAMILIES[task](family_key), {}, {}
    for kind in KINDS:
        family = families.structured(family_key, base, kind)
        ours[kind] = context.train(context.Config.create(), train_key, family)[0].discerner
        baseline = "EKF" if kind == "uniform" else "EKF, one Gaussian"
        methods = {baseline: ekf(train_key, family, fitted=kind != "uniform"), "tree": ours[kind]}
        if kind != "uniform":
            methods["k-means"] = with_k_means(ours[kind])
            methods["tree, own estimates"] = self_taught(ours[kind], past_key, family)
        results[kind] = {name: examine(method, exam_key, family) for name, method in methods.items()}
    recurring = jax.vmap(families.structured(family_key, base, "recurring").context)(
        jax.random.split(past_key, 256)
    )
    results["novel"] = {
        "EKF": results["uniform"]["EKF"],
        "tree, recurring memory": examine(
            context.remember(context.forget(ours["uniform"]), recurring), exam_key, base
        ),
        "tree, trained on the recurring": examine(ours["recurring"], exam_key, base),
    }
    return results


def hundreds(key: PRNGKeyArray) -> dict[str, dict[str, tuple[Array, float]]]:
    """256 recurring contexts, each with its own leaf."""
    family_key, train_key, exam_key = jax.random.split(key, 3)
    base, results = families.mlp(family_key, 40), {}
    trained = context.train(context.Config.create(), train_key, base)[0].discerner
    for kind in "uniform", "manifold":
        contexts = jax.vmap(families.structured(family_key, base, kind).context)(
            jax.random.split(train_key, 256)
        )
        family, many = (
            base.replace(params=context.pool(contexts)),
            trained.rule.replace(leaves=256, capacity=512),
        )
        # Shown twice, so that the memory knows that they recur.
        big = context.remember(context.forget(trained.replace(rule=many)), jnp.tile(contexts, (2, 1)))
        methods = {
            "16 leaves": context.remember(context.forget(trained), contexts),
            "256 leaves": big,
        }
        results[f"256 {kind}"] = {name: examine(method, exam_key, family) for name, method in methods.items()}
    return results


def summarise(task: str, seeds: list[dict[str, dict[str, tuple[Array, float]]]]) -> list[dict]:
    rows = []
    for kind, methods in seeds[0].items():
        scores = {name: context.Score(jnp.stack([seed[kind][name][0] for seed in seeds])) for name in methods}
        first = next(iter(scores.values()))
        for name, score in scores.items():
            rows.append(
                {
                    "task": task,
                    "contexts": kind,
                    "method": name,
                    "recovery": np.median(score.recovery),
                    "worst seed": np.max(score.recovery),
                    "excess": np.mean(score.excess),
                    "/ first row": f"{stats.paired(score.excess, first.excess, ratio=True):.3f}",
                    "us": np.median([seed[kind][name][1] for seed in seeds]),
                }
            )
    return rows


def smallest(key: PRNGKeyArray) -> dict[str, dict[str, tuple[Array, float]]]:
    """An untrained filter on a small model, which compiles much sooner."""
    family = families.structured(key, families.mlp(key), "clusters")
    discerner = context.init(context.Config.create(), key, family).discerner
    methods = {"tree": discerner, "k-means": with_k_means(discerner)}
    return {"clusters": {name: examine(method, key, family) for name, method in methods.items()}}


def main(flags: Flags, report: _report.Report) -> None:
    tasks, keys, rows = ("paper",) if flags.tiny else flags.tasks, flags.keys(), []
    figure = Figure(figsize=(10, 2.8 * max(len(tasks), 1)), layout="constrained")
    for task, axes in zip(
        tasks, figure.subplots(max(len(tasks), 1), 3, squeeze=False, sharey=True), strict=False
    ):
        seeds = [smallest(key) if flags.tiny else one_seed(task, key) for key in keys]
        rows += summarise(task, seeds)
        report.table("memory", rows)
        for kind, ax in zip(seeds[0], axes, strict=False):
            for name in seeds[0][kind]:
                errors = np.stack([seed[kind][name][0][:, :16] for seed in seeds])
                plot.recovery(ax, errors, name if kind == "manifold" else None)
            ax.set(title=f"{task}, {kind}", ylim=(1e-5, 2))
    report.figure("recovery", figure)
    if flags.hundreds and not flags.tiny:
        report.table("hundreds", summarise("40 biases", [hundreds(key) for key in keys[:4]]))


if __name__ == "__main__":
    _report.launch(main, Flags, __file__)
