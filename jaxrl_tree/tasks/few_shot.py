"""Tasks for `context.learn`. A sampler takes a random generator and a number of rows, and draws one unit.

It returns the inputs, the readings, and the readings without noise.
"""

from collections.abc import Callable

import numpy as np
from scipy.integrate import solve_ivp

Unit = tuple[np.ndarray, np.ndarray, np.ndarray]


def sinusoid(random: np.random.Generator, rows: int) -> Unit:
    """That of Finn, Abbeel and Levine (2017): an amplitude from 0.1 to 5, and a phase from 0 to pi."""
    x = random.uniform(-5, 5, rows)
    y = random.uniform(0.1, 5) * np.sin(x + random.uniform(0, np.pi))
    return x, y, y


def frequency(random: np.random.Generator, rows: int) -> Unit:
    """That of Kim and others (2018): any phase, a frequency from 0.5 to 2, and 1% of noise."""
    x, amplitude = random.uniform(-5, 5, rows), random.uniform(0.1, 5)
    y = amplitude * np.sin(random.uniform(0.5, 2) * x + random.uniform(0, 2 * np.pi))
    return x, random.normal(y, 0.01 * amplitude), y


def quadratic(random: np.random.Generator, rows: int) -> Unit:
    """Prokhorov's quadratics in two inputs, whose six coefficients are uniform on [-1, 1]."""
    u, v = (x := random.uniform(-1, 1, (rows, 2))).T
    y = random.uniform(-1, 1, 6) @ np.stack([u * u, v * v, u * v, u, v, np.ones(rows)])
    return x, y, y


SAMPLERS: dict[str, Callable[[np.random.Generator, int], Unit]] = {
    "sinusoid": sinusoid,
    "frequency": frequency,
    "quadratic": quadratic,
}


def lotka_volterra(random: np.random.Generator, beta: float, delta: float, paths: int) -> np.ndarray:
    """Prey and predators at 20 times half a unit apart, as (paths, 20, 2), from starts between 1 and 2.

    Their other two rates are 0.5, as in Kirchmeyer and others (2022).
    """

    def slope(time: float, state: np.ndarray) -> np.ndarray:
        prey, predators = state.reshape(2, paths)
        return np.append(prey * (0.5 - beta * predators), predators * (delta * prey - 0.5))

    start = random.uniform(1, 2, 2 * paths)
    return (
        solve_ivp(slope, (0, 9.5), start, t_eval=np.arange(20) / 2, rtol=1e-9, atol=1e-9)
        .y.reshape(2, paths, 20)
        .transpose(1, 2, 0)
    )
