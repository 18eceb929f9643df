"""Ask and tell in a plain Python loop, on a simulator with Gymnasium's interface and no JAX in it."""

import collections
from pathlib import Path
from typing import Any

import numpy as np

import jaxrl_tree
from experiments._report import Flags, Report, interval, launch
from jaxrl_tree import stats, tree


class Kiln:
    """Set the temperature for each load of clay. The best one follows the moisture, which drifts."""

    def reset(self, *, seed: int) -> tuple[np.ndarray, dict[str, Any]]:
        """The first observation: moisture in percent."""
        self.random, self.moisture = np.random.default_rng(seed), 15.0
        return np.array([self.moisture]), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        """The reward is the share of sound bricks."""
        best = 1000 + 80 * np.sin(self.moisture / 3)
        reward = np.exp(-(((action[0] - best) / 30) ** 2)) + self.random.normal(0, 0.02)
        self.moisture += 0.01 * (15 - self.moisture) + self.random.normal(0, 0.5)
        return np.array([self.moisture]), float(reward), False, False, {}


def operate(seed: int, steps: int, file: Path) -> tuple[float, float]:
    """The mean reward over the last tenth, and an off-policy estimate of it from that tenth's log."""
    kiln, agent = Kiln(), jaxrl_tree.Agent(tree.Config.create(1, [850.0], [1150.0]), seed, log=True)
    observation, _ = kiln.reset(seed=seed)
    cooling: collections.deque[tuple[int, float]] = collections.deque()
    for step in range(steps):
        ticket, action = agent.ask(observation)
        observation, reward, *_ = kiln.step(action)
        cooling.append((ticket, reward))
        if len(cooling) > 20:  # a load is graded 20 loads later
            agent.tell(*cooling.popleft())
        if step == steps * 9 // 10:  # a restart, with tickets outstanding
            agent.save(file)
            agent = jaxrl_tree.Agent.load(file)
            snapshot = agent.state
    later = tree.Log(*(column[int(snapshot.step) :] for column in vars(agent.log).values()))
    return float(later.reward.mean()), stats.off_policy_value(
        agent.config, snapshot, later
    ).self_normalised.value


def main(flags: Flags, report: Report) -> None:
    """The best possible reward is 1."""
    seeds, steps = range(flags.first_seed, flags.first_seed + flags.seeds), 400 if flags.tiny else 5000
    earned, estimated = np.transpose([operate(seed, steps, report.folder / "kiln.agent") for seed in seeds])
    report.table(
        "kiln", [{"last tenth": interval(earned), "off-policy, had learning stopped": interval(estimated)}]
    )


if __name__ == "__main__":
    launch(main, Flags, __file__)
