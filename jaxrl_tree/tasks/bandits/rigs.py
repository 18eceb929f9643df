"""Bandits like a costly rig: a smooth response surface, read with a little noise.

The score is 1 less the regret, in units of the regret of uniform play. The noise is 0.05 of that unit.
"""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from jaxrl_tree.tasks.bandits.bandit import BOUND, Bandit
from jaxrl_tree.tree import Task

_CASES = 200  # stimuli whose best reward is found on a grid. A trial's lies within _JITTER of one
_JITTER = 1e-3
_NOISE = 0.05
_GRID = {1: 401, 2: 61, 3: 21}


@dataclasses.dataclass(frozen=True)
class Rig:
    """`surface(x, a)` is the expected reward, for a stimulus and a setting in [-1, 1]."""

    surface: Callable[[Array, Array], Array]
    dx: int
    dy: int

    @functools.cached_property
    def survey(self) -> tuple[np.ndarray, np.ndarray, float]:
        """The cases, their best rewards, and the regret of uniform play."""
        cases = np.random.default_rng(0).uniform(-1, 1, (_CASES, self.dx))
        grid = np.stack(np.meshgrid(*[np.linspace(-1, 1, _GRID[self.dy])] * self.dy), -1).reshape(-1, self.dy)
        rewards = jax.jit(jax.vmap(jax.vmap(self.surface, (None, 0)), (0, None)))
        found = np.asarray(rewards.lower(cases, grid).compile()(cases, grid))  # at once, even inside a `jit`
        return cases.astype(np.float32), found.max(1), float(found.max(1).mean() - found.mean())

    def bandit(self, key: PRNGKeyArray) -> Bandit:
        """The task, which is the same for any key."""
        cases, best, unit = self.survey

        def exam(case: Array) -> tuple[Array, tuple[Array, Array]]:
            x = jnp.asarray(cases, float)[case]
            return x, (x, jnp.asarray(best, float)[case])

        def draw(key: PRNGKeyArray, step: Array) -> tuple[Array, tuple[Array, Array]]:
            dice = jax.random.uniform(key, (self.dx + 1,))
            x, (_, top) = exam((_CASES * dice[0]).astype(int))
            x += _JITTER * (2 * dice[1:] - 1)
            return x, (x, top)

        task = Task(
            draw,
            lambda key, hidden, y: (
                self.surface(hidden[0], y / BOUND) + _NOISE * unit * jax.random.normal(key)
            ),
            lambda hidden, y: 1 - (hidden[1] - self.surface(hidden[0], y / BOUND)) / unit,
        )
        return Bandit(task, self.dx, (-BOUND,) * self.dy, (BOUND,) * self.dy, exam, _CASES, steps=1000)


def _branin(x: Array, a: Array) -> Array:
    """Branin's function, negated. Its first coordinate is the stimulus."""
    u, v = 2.5 + 7.5 * x[0], 7.5 + 7.5 * a[0]
    valley = v - 5.1 * (u / (2 * jnp.pi)) ** 2 + 5 * u / jnp.pi - 6
    return -(valley**2) - 10 * (1 - 1 / (8 * jnp.pi)) * jnp.cos(u) - 10


def _reactor(x: Array, a: Array) -> Array:
    """The yield of B from A -> B -> C, less the cost of time.

    The stimulus is the catalyst's activity, and the settings are the temperature and the log of the time.
    """
    kelvin, hours = 350 + 40 * a[0], 10 * 4 ** a[1]
    warmth = 1 / 350 - 1 / kelvin
    forming, decaying = 0.15 * 2 ** x[0] * jnp.exp(4000 * warmth), 0.02 * jnp.exp(7000 * warmth)
    gap = (forming - decaying) * hours
    gap = jnp.where(jnp.abs(gap) < 1e-4, 1e-4, gap)
    return -100 * forming * hours * jnp.exp(-decaying * hours) * jnp.expm1(-gap) / gap - 0.4 * hours


def _hartmann(sharpness: list[list[float]], centres: list[list[int]]) -> Callable[[Array, Array], Array]:
    """Hartmann's function, negated, with the constants of Dixon and Szegö (1978)."""

    def surface(x: Array, a: Array) -> Array:
        gaps = (jnp.concatenate([x, a])[None] + 1) / 2 - jnp.array(centres) / 1e4
        return (jnp.array([1, 1.2, 3, 3.2]) * jnp.exp(-(jnp.array(sharpness) * gaps**2).sum(1))).sum()

    return surface


RIGS = {
    "branin": Rig(_branin, 1, 1),
    "yield": Rig(_reactor, 1, 2),
    "hartmann3": Rig(
        _hartmann(
            [[3, 10, 30], [0.1, 10, 35], [3, 10, 30], [0.1, 10, 35]],
            [[3689, 1170, 2673], [4699, 4387, 7470], [1091, 8732, 5547], [381, 5743, 8828]],
        ),
        1,
        2,
    ),
    "hartmann6": Rig(
        _hartmann(
            [
                [10, 3, 17, 3.5, 1.7, 8],
                [0.05, 10, 17, 0.1, 8, 14],
                [3, 3.5, 1.7, 10, 17, 8],
                [17, 8, 0.05, 10, 0.1, 14],
            ],
            [
                [1312, 1696, 5569, 124, 8283, 5886],
                [2329, 4135, 8307, 3736, 1004, 9991],
                [2348, 1451, 3522, 2883, 3047, 6650],
                [4047, 8828, 8732, 5743, 1091, 381],
            ],
        ),
        3,
        3,
    ),
}
