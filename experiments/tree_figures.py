"""Figures 1 to 3 of Landelius and Knutsson, a sine wave made in closed loop, and the default tree's plots."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PRNGKeyArray
from matplotlib.figure import Figure
from scipy import stats

from experiments._report import Flags, Report, interval, launch
from jaxrl_tree import tree
from jaxrl_tree.plot import tree as plot
from jaxrl_tree.tasks import bandits
from jaxrl_tree.tree import paper


def paper_figures(key: PRNGKeyArray, steps: int, report: Report) -> None:
    """Figure 1 (behaviour and its distribution), 2 (the distribution by level) and 3 (grow or prune)."""
    config = tree.Config.paper(1, [-1.5], [1.5])
    state, history = tree.train(config, key, bandits.make("sine", key).task, steps)
    figure = Figure(figsize=(12, 6), layout="constrained")
    top, bottom = figure.subplots(2, 4)
    for ax, depth in zip(bottom, range(4), strict=True):
        plot.behaviour(ax, config, state, depth=depth)
        ax.set_title(f"Figure 2: level {depth}")
    plot.behaviour(top[0], config, state)
    top[0].set_title("Figure 1: the distribution")
    top[1].plot(history.stimulus[-2000:], history.response[-2000:], "k.", ms=1.5)
    top[1].set(title="Figure 1: the behaviour", xlabel="stimulus", ylabel="response")

    gaps, margin, error = jnp.linspace(-4, 4, 200), 1.0, 0.5
    father, child = (
        paper.Performance(jnp.array(10.0), mean, jnp.array(5 * error**2)) for mean in (gaps, 0 * gaps)
    )
    prune, grow = paper.superior(father, child, margin), paper.superior(child, father, margin)
    top[2].stackplot(gaps, grow, 1 - grow - prune, prune, labels=["grow", "leave", "prune"], alpha=0.6)
    top[2].set(
        title="Figure 3: the three chances", xlabel="father's mean less child's", xlim=(-4, 4), ylim=(0, 1)
    )
    top[2].legend(loc="center left")
    top[3].plot(gaps, paper.student_cdf(gaps, jnp.array(20.0)), label="as used")
    top[3].plot(gaps, stats.t.cdf(gaps, 20), "k:", label="exact")
    top[3].set(title="Figure 3: Student's distribution", xlabel="t")
    top[3].legend()
    report.figure("paper", figure)


def default_figures(key: PRNGKeyArray, steps: int, report: Report) -> None:
    """A task with two equal solutions."""
    config, task = tree.Config.create(1, [-1.5], [1.5]), bandits.make("two", key).task
    states = [tree.init(config)]
    for _ in range(20):
        states.append(tree.run(config, states[-1], key, task, steps // 100 + 2)[0])
    figure = Figure(figsize=(12, 3.4), layout="constrained")
    axes = figure.subplots(1, 3)
    plot.policy(axes[0], config, states[-1])
    for depth, color in enumerate(("0.7", "C0")):
        plot.ellipses(axes[1], config, states[-1], depth=depth, color=color)
    plot.ellipses(axes[1], config, states[-1])
    plot.structure(axes[2], config, states[-1])
    for ax, title in zip(axes, ("policy", "ellipses: root, level 1, leaves", "structure"), strict=True):
        ax.set_title(title)
    report.figure("default", figure)
    film = plot.growth(
        Figure(figsize=(5, 3.6), layout="constrained").subplots(),
        config,
        states[1 :: 1 if steps > 1000 else 10],
    )
    film.save(report.folder / "growth.gif", writer="pillow", dpi=80)


def closed_loop(keys: PRNGKeyArray, steps: int, report: Report) -> None:
    """The stimulus is the tree's own last two responses."""
    (task, start), config = bandits.oscillator(period=20), tree.Config.create(2, [-1.5], [1.5])

    @jax.jit
    def learn_and_play(key: PRNGKeyArray) -> tuple[jax.Array, jax.Array]:
        state, world, history = tree.run_closed_loop(config, tree.init(config), key, task, start, steps)

        def step(past: jax.Array, _: None) -> tuple[jax.Array, jax.Array]:
            response = tree.greedy(config, state, past)
            return task.advance(key, past, response)[0], response[0]

        return history.response[:200, 0], jax.lax.scan(step, world, length=200)[1]

    early, waves = np.transpose([learn_and_play(key) for key in keys], (1, 0, 2))
    figure = Figure(figsize=(10, 2.6), layout="constrained")
    titles = "while learning, from the start", "after learning, without exploration"
    for ax, wave, title in zip(figure.subplots(1, 2, sharey=True), (early[0], waves[0]), titles, strict=True):
        ax.plot(wave, ".-", ms=3, lw=0.8)
        ax.set(xlabel="step", ylabel="response", title=title)
    report.figure("loop", figure)

    phase = 2 * np.pi * np.arange(100) / 20
    weights, residuals, *_ = np.linalg.lstsq(
        np.column_stack([np.sin(phase), np.cos(phase)]), waves[:, -100:].T
    )
    explained = 1 - residuals / (waves[:, -100:] ** 2).sum(1)
    report.table(
        "loop", [{"amplitude": interval(np.hypot(*weights)), "power in the sine": interval(explained)}]
    )


def main(flags: Flags, report: Report) -> None:
    """Pictures come from the first seed."""
    keys, steps = flags.keys(), 200 if flags.tiny else 20_000
    paper_figures(keys[0], steps, report)
    default_figures(keys[0], steps, report)
    closed_loop(keys, steps, report)


if __name__ == "__main__":
    launch(main, Flags, __file__)
