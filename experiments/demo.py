"""Train a behaviour tree and the paper's context discerner over many seeds, and draw what they learned."""

import functools

import jax
import numpy as np
from jaxtyping import PRNGKeyArray
from matplotlib.figure import Figure

from experiments._report import Flags, Report, interval, launch
from jaxrl_tree import context, tree
from jaxrl_tree.plot import context as plot_context
from jaxrl_tree.plot import curves
from jaxrl_tree.plot import tree as plot_tree
from jaxrl_tree.tasks import bandits, families, tables

Rows = list[dict[str, str]]


def row(what: str, per_seed: np.ndarray | jax.Array, digits: int = 3) -> dict[str, str]:
    """One line of the table."""
    return {"measure": what, "mean [95% interval]": interval(per_seed, digits)}


def sine(keys: PRNGKeyArray, steps: int, report: Report) -> Rows:
    """The best response to x is sin(pi x), and it is never shown."""
    task, config = bandits.make("sine", keys[0]).task, tree.Config.create(1, [-1.5], [1.5])
    states, history = jax.vmap(lambda key: tree.train(config, key, task, steps, progress=True))(keys)

    figure = Figure(figsize=(10, 3.6), layout="constrained")
    left, right = figure.subplots(1, 2)
    left.plot(history.stimulus[0, :4000], history.response[0, :4000], ".", ms=2, color="0.65")
    for depth, color in (2, "C0"), (None, "C3"):
        plot_tree.ellipses(left, config, jax.tree.map(lambda x: x[0], states), depth=depth, color=color)
    left.set_title("Level 2 (blue), leaves (red) and early responses")
    curves.learning_curve(right, history.reward)
    right.set_title(f"Reward over {len(keys)} seeds (the best is 1)")
    report.figure("tree", figure)
    return [row("sine: reward, last tenth (best 1)", history.reward[:, -steps // 10 :].mean(1))]


def diabetes(keys: PRNGKeyArray, steps: int) -> Rows:
    """A real table as a bandit: the tree hears only how far off it was."""
    table = tables.diabetes()

    def held_out_loss(key: PRNGKeyArray) -> jax.Array:
        bandit = table.bandit(key)
        config = tree.Config.create(bandit.stimulus_dim, bandit.low, bandit.high)
        state, _ = tree.train(config, jax.random.fold_in(key, 1), bandit.task, steps, progress=True)
        return bandit.examine(functools.partial(tree.greedy, config, state))

    constant, least_squares = np.transpose([table.references(key) for key in keys])
    return [
        row("diabetes: held-out loss, tree", jax.jit(jax.vmap(held_out_loss))(keys)),
        row("diabetes: best constant", constant),
        row("diabetes: least squares, told the targets", least_squares),
    ]


def discerner(keys: PRNGKeyArray, config: context.Config, report: Report) -> Rows:
    """The paper's experiment: guess four hidden biases of a 4-4-4 network, on ten unseen contexts."""
    family_keys, train_keys, exam_keys = jax.vmap(lambda key: jax.random.split(key, 3), out_axes=1)(keys)
    family = jax.vmap(families.mlp)(family_keys)
    state, _ = jax.vmap(lambda key, f: context.train(config, key, f, progress=True))(train_keys, family)
    stream = jax.vmap(functools.partial(context.exam, jumps=10))(exam_keys, family)
    _, guesses = jax.vmap(lambda d, s: context.track(d, context.prior(d), s.xs, s.ys))(
        state.discerner, stream
    )
    score = jax.vmap(context.score)(family, stream, guesses)

    figure = Figure(figsize=(10, 5), layout="constrained")
    top, bottom = figure.subplots(2, 1, sharex=True)
    plot_context.guesses(top, *jax.tree.map(lambda x: x[0], (stream.params, guesses)))
    plot_context.errors(bottom, score.errors[0])
    top.set(xlabel=None, title="The discerner's guesses as the context switches")
    report.figure("discerner", figure)
    return [
        row(f"discerner: observations to recover (worst seed {score.recovery.max():g})", score.recovery, 1)
    ]


def main(flags: Flags, report: Report) -> None:
    """Print one table, and write two figures."""
    keys, steps = flags.keys(), 200 if flags.tiny else 20_000
    rows = sine(keys, steps, report) + diabetes(keys, steps)
    rows += discerner(keys, context.Config.paper(num_steps=steps), report)
    report.table("demo", rows)
    print(f"\nFigures are in {report.folder}")


if __name__ == "__main__":
    launch(main, Flags, __file__)
