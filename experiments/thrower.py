"""A tree that throws in changing air: blind, told the air, and given a discerner's guess of it."""

import jax
import numpy as np
from jaxtyping import Array, PRNGKeyArray
from matplotlib.figure import Figure

from experiments import _report
from jaxrl_tree import context, stats, tree
from jaxrl_tree.baselines import filters
from jaxrl_tree.tasks import thrower


def main(flags: _report.Flags, report: _report.Report) -> None:
    throws, family, keys = 1000 if flags.tiny else 60_000, thrower.family(), flags.keys()
    if flags.tiny:  # a plain filter compiles much sooner
        discerners = jax.vmap(lambda key: filters.ekf(key, family, threshold=15))(keys)
    else:
        discerners = jax.vmap(lambda key: context.train(context.Config.create(), key, family))(keys)[
            0
        ].discerner

    def play(name: str, key: PRNGKeyArray, discerner: context.Discerner) -> Array:
        task, world = thrower.TOLD if name == "told" else thrower.BLIND, thrower.start(key)
        if name == "discerning":
            task, world = context.inform(task, world, discerner, thrower.reading)  # type: ignore[assignment]
        config = tree.Config.create(1 if name == "blind" else 3, thrower.LOW, thrower.HIGH)
        record = tree.Record(fields="reward")
        return tree.run_closed_loop(config, tree.init(config), key, task, world, throws, record=record)[
            2
        ].reward

    names = ["discerning"] if flags.tiny else ["told", "discerning", "blind"]
    rewards = {name: np.asarray(jax.vmap(play, (None, 0, 0))(name, keys, discerners)) for name in names}
    final = {name: reward[:, -throws // 10 :].mean(1) for name, reward in rewards.items()}
    report.table(
        "reward",
        [
            {
                "tree": name,
                "whole run": f"{stats.mean(rewards[name].mean(1)):.3f}",
                "last 10%": f"{stats.mean(final[name]):.3f}",
                f"last 10% / {names[0]}": f"{stats.paired(final[name], final[names[0]], ratio=True):.3f}",
            }
            for name in names
        ],
    )

    figure = Figure(figsize=(9, 3.2), layout="constrained")
    learning, recovering = figure.subplots(1, 2, sharey=True)
    for name, reward in rewards.items():
        learning.plot(
            np.arange(250, throws, 500) / 1000, reward.reshape(len(reward), -1, 500).mean((0, 2)), label=name
        )
        recovering.plot(reward[:, throws // 2 :].reshape(-1, 100).mean(0)[:30], marker=".")
    learning.set(xlabel="thousands of throws", ylabel="mean reward", ylim=(0, 1))
    recovering.set(xlabel="throws since the air changed (second half of the run)")
    learning.legend(loc="lower right")
    report.figure("reward", figure)


if __name__ == "__main__":
    _report.launch(main, _report.Flags, __file__)
