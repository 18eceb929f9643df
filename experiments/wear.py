"""Slow wear that nobody declared, beside a Kalman filter whose process noise is tuned for it."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from experiments._report import Flags, Report, covered, interval, launch
from experiments._search import Ladder, climb
from jaxrl_tree import context, stats
from jaxrl_tree.baselines import filters

NOISE, SETTLED = 0.1, 100
FAMILY = context.Family(
    lambda p, x: p[0] + p[1] * x,
    lambda key: jax.random.normal(key, (2,)),
    jax.random.normal,
    NOISE,
    dwell=1000,
)
# Each parameter's steady move and random step in one reading, in prior deviations.
CASES = {
    "one deviation in 1,000 readings": ([1e-3, 1e-3], 0.0),
    "the same, in one parameter": ([0, 1e-3], 0.0),
    "one deviation in 5,000": ([2e-4, 2e-4], 0.0),
    "a random walk of 0.003": ([0, 0], 0.003),
    "a random walk of 0.03": ([0, 0], 0.03),
    "no wear": ([0, 0], 0.0),
}


def follow(discerner: context.Discerner, key: PRNGKeyArray, case: str, length: int) -> tuple[Array, ...]:
    """The parameters' errors and deviations, and the forecasts'."""
    (speed, step), keys, time = (
        CASES[case],
        jax.random.split(key, 4),
        jnp.arange(length)[:, None] - length / 2,
    )
    walk = step * jax.random.normal(keys[0], (length, 2)).cumsum(0)
    truth = FAMILY.context(keys[1]) / 2 + time * jnp.array(speed) + walk
    xs = jax.random.normal(keys[2], (length,))
    ys = jax.vmap(FAMILY.model)(truth, xs) + NOISE * jax.random.normal(keys[3], (length,))
    arguments = discerner, context.prior(discerner), xs, ys
    trace, forecast = context.trace(*arguments)[1], context.forecasts(*arguments)
    return jax.tree.map(
        lambda x: x[SETTLED:], (trace.params - truth, trace.std, forecast.mean - ys, forecast.std)
    )


def compare(flags: Flags, ours: context.Discerner, case: str) -> dict[str, object]:
    """One row."""

    def play(discerner: context.Discerner, keys: PRNGKeyArray) -> tuple[np.ndarray, tuple[Array, ...]]:
        found = jax.vmap(lambda key: follow(discerner, key, case, 200 if flags.tiny else 3000))(keys)
        return np.sqrt(np.mean(np.square(found[0]), (1, 2))), found

    def kalman(process: float) -> context.Discerner:
        return filters.ekf(jax.random.key(0), FAMILY, process=process)

    tuning = jax.random.split(jax.random.key(0), flags.seeds)
    best = climb(
        lambda process: -play(kalman(process), tuning)[0].mean(), {"process": Ladder.around(1e-5, 2)}
    )
    (rmse, found), (theirs, peer) = play(ours, flags.keys()), play(kalman(**best), flags.keys())
    return {
        "wear": case,
        "RMSE": interval(rmse, 4),
        "/ Kalman": f"{stats.paired(rmse, theirs, ratio=True):.2f}",
        "coverage": covered(*found[:2]),
        "of forecasts": covered(*found[2:]),
        "Kalman's coverage": covered(*peer[:2]),
    }


def main(flags: Flags, report: Report) -> None:
    """One table."""
    config = context.Config.create(num_steps=5, leaves=0) if flags.tiny else context.Config.create()
    ours = context.train(config, flags.keys()[0], FAMILY)[0].discerner
    report.table("wear", [compare(flags, ours, case) for case in list(CASES)[: 1 if flags.tiny else None]])


if __name__ == "__main__":
    launch(main, Flags, __file__)
