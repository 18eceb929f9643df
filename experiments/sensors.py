"""Plants with one sensor: a servo, a reactor, and the real cascaded tanks; and setpoints that move."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.optimize
from jaxtyping import Array, PRNGKeyArray

from experiments import _rivals
from experiments._report import Flags, Report, covered, interval, launch
from experiments._rivals import OURS, Trial
from experiments.recordings import FULL, RecordingFlags, read_tanks
from jaxrl_tree import dhp, tasks
from jaxrl_tree.context import control

STEPS, JUMP, PERIOD = 800, 300, 200  # the setpoint steps once a period
TIME = np.arange(STEPS)
AFTER, RAMP, QUIET = slice(JUMP, JUMP + 100), slice(JUMP, JUMP + 300), slice(150, 200)
HELD = TIME % PERIOD >= 50  # all but the moves to a new setpoint
SERVO, REACTOR = tasks.servo(), tasks.reactor()


def damaged_servo(key: PRNGKeyArray) -> dict[str, Any]:
    """The winding's resistance about doubles, and the load reverses."""
    low, high = jnp.array([[[1, 2.2], [-0.08, 0.04]], [[1.5, 3], [0, 0.1]]])
    resistance, load = jax.random.uniform(key, (2, 2), minval=low, maxval=high)[:, 1 * (TIME >= JUMP)]
    return {"contexts": {"resistance": resistance, "load": load}, "signals": TIME // PERIOD % 2 - 0.5}


def changing(
    plant: control.Plant, setpoints: tuple[float, float], steps: int, key: PRNGKeyArray
) -> dict[str, Any]:
    """From one of the plant's contexts to another, over some steps."""
    ends = jax.vmap(plant.contexts)(jax.random.split(jax.random.fold_in(key, 98)))
    share = np.clip((TIME + 1 - JUMP) / steps, 0, 1)
    contexts = jax.tree.map(lambda x: x[0] + share * (x[1] - x[0]), ends)
    return {"contexts": contexts, "signals": np.where(TIME // PERIOD % 2, *setpoints)}


def error(index: int, unit: float, steps: Any, run: control.Trajectory) -> float:
    """The RMS distance of one coordinate from its setpoint."""
    return unit * float(np.sqrt(np.mean((run.state[..., index] - run.signal)[:, steps] ** 2)))


def coverage(steps: slice, run: control.Trajectory) -> dict[str, float]:
    """How often the 90% intervals held."""
    pairs = {name: (run.guess[name] - run.context[name], run.guess_std[name]) for name in run.guess}
    pairs |= {f"state {i}": ((run.estimate - run.state)[..., i], run.estimate_std[..., i]) for i in (0, 1)}
    return {name: round(100 * covered(miss[:, steps], std[:, steps])) for name, (miss, std) in pairs.items()}


def compare(flags: Flags, report: Report) -> None:
    whole = SERVO.replace(measure=None, noise=jnp.array([1e-3, 0.1, 0.02]))
    reactor = functools.partial(changing, REACTOR, (352.0, 348.0))
    conditions: dict[str, tuple[control.Plant, Any, slice]] = {
        "servo, angle alone": (SERVO, damaged_servo, AFTER),
        "servo, angle alone, any jump": (SERVO, functools.partial(changing, SERVO, (0.5, -0.5), 1), AFTER),
        "servo, whole state": (whole, damaged_servo, AFTER),
        "reactor, jump": (REACTOR, functools.partial(reactor, 1), AFTER),
        "reactor, ramp": (REACTOR, functools.partial(reactor, 300), RAMP),
    }
    learners, rows = functools.cache(lambda plant: _rivals.policies(plant, flags)), []
    for name, (plant, script, window) in list(conditions.items())[: 1 if flags.tiny else None]:
        measure = functools.partial(error, *((1, 1e3) if plant is REACTOR else (0, 1e3)))
        steps = np.isin(TIME, TIME[window]) & HELD
        loss, first = functools.partial(measure, steps), name in ("servo, angle alone", "reactor, jump")
        trial = Trial(plant, plant, STEPS, script, loss, first and not flags.tiny)
        runs, chosen = trial.compare(
            learners(REACTOR if plant is REACTOR else SERVO), 2 if flags.tiny else 64, flags
        )
        for method, seeds in runs.items():
            found = np.array([[measure(part, run) for part in (steps, QUIET, HELD)] for run in seeds]).T
            row = dict(
                zip(
                    ("after the change", "before it", "throughout"),
                    (interval(x, 1) for x in found),
                    strict=True,
                )
            )
            every = jax.tree.map(lambda *each: np.concatenate(each), *seeds)
            notes = coverage(window, every) if method == OURS else chosen[method]
            rows.append({"plant": name, "controller": method, **row, "coverage %, or settings": notes})
        report.table("closed_loop", rows)
    if not flags.tiny:
        setpoints(learners(SERVO)[1:], flags, report)


def setpoints(learners: list[dhp.State], flags: Flags, report: Report) -> None:
    """The servo's error over the last half of a run, in a fixed context, with and without `error=`."""
    shapes = {
        "step": np.where(TIME < 100, -0.5, 0.5),
        "ramp": TIME / 500 - 0.8,
        "sine": 0.5 * np.sin(TIME / 30),
    }
    plants, rows = {"with error=": SERVO, "the policy alone": SERVO.replace(error=None)}, []

    @functools.partial(jax.jit, static_argnums=0)
    def play(plant: control.Plant, learner: dhp.State, key: PRNGKeyArray, signals: Array) -> Array:
        controller = control.attach_discerner(control.Config.create(), key, plant, learner)[0]

        def episode(key: PRNGKeyArray) -> Array:
            contexts = jax.tree.map(lambda x: jnp.full(STEPS, x), plant.contexts(key))
            run = control.simulate(controller, key, plant, STEPS, contexts=contexts, signals=signals)
            return 1e3 * (run.state[:, 0] - signals)[STEPS // 2 :]

        misses = jax.vmap(episode)(jax.random.split(key, 32))
        return jnp.stack([jnp.abs(misses.mean(1)).mean(), jnp.sqrt((misses**2).mean())])

    for shape, signals in shapes.items():
        for name, plant in plants.items():
            found = np.array(
                [play(plant, *each, signals) for each in zip(learners, flags.keys(), strict=True)]
            )
            rows.append(
                {
                    "setpoint": shape,
                    "controller": name,
                    "offset": interval(found[:, 0], 2),
                    "RMS": interval(found[:, 1], 2),
                }
            )
    report.table("setpoints", rows)


def flow(logs: Array, levels: Array, pump: Array) -> Array:
    """The benchmark's equations over one sample, by Euler's rule. Each tank overflows when it is full."""
    drain, fill, outlet, gain = jnp.exp(logs)
    upper, lower = jnp.sqrt(jnp.maximum(levels, 1e-3))
    return jnp.minimum(
        levels + jnp.stack([gain * pump[0] - drain * upper, fill * upper - outlet * lower]), FULL
    )


def tanks(columns: dict[str, np.ndarray], flags: Flags, report: Report) -> None:
    """The constants are fitted to the training record by simulation, and the noises by its forecasts."""

    @jax.jit
    def misses(point: Array) -> Array:
        def step(levels: Array, pump: Array) -> tuple[Array, Array]:
            return flow(point[:4], levels, pump[None]), levels[1]

        return jnp.nan_to_num(
            jax.lax.scan(step, point[4:], jnp.asarray(columns["uEst"]))[1] - columns["yEst"]
        )

    first = np.append(np.log([0.2] * 4), [5, 5])
    fit = scipy.optimize.least_squares(misses, first, jax.jit(jax.jacfwd(misses))).x

    @jax.jit
    def forecasts(key: PRNGKeyArray, logs: Array, pump: Array, level: Array) -> tuple[Array, Array]:
        """Their errors and standard deviations. `logs` has the constants and the sizes of three noises."""
        plant = control.Plant(
            flow,
            lambda key: logs[:4] + 0.2 * jax.random.normal(key, (4,)),
            None,
            lambda key: jax.random.uniform(key, (2,), minval=2, maxval=FULL),
            1,
            noise=jnp.exp(logs[4]),
            measure=lambda levels: levels[1],
            process_noise=jnp.exp(logs[5:]),
        )
        track = control.track(control.Estimator.create(key, plant, pump), plant, pump, level)
        return (track.forecast - level)[2:], track.forecast_std[2:]

    def rms(noises: np.ndarray) -> float:
        return np.sqrt(
            np.nanmean(
                forecasts(jax.random.key(0), np.append(fit[:4], noises), columns["uEst"], columns["yEst"])[0]
                ** 2
            )
        )

    noises = scipy.optimize.minimize(rms, np.log([0.02] * 3), method="Nelder-Mead", options={"maxfev": 60}).x
    found = []
    for key in flags.keys():  # noqa: SIM118
        miss, std = forecasts(key, np.append(fit[:4], noises), columns["uVal"], columns["yVal"])
        found.append((np.sqrt(np.nanmean(miss**2)), 100 * covered(miss, std)))
    rmse, rate = np.transpose(found)
    report.table("tanks", [{"one-step RMSE": interval(rmse, 4), "coverage %": interval(rate, 0)}])


@dataclasses.dataclass(frozen=True, kw_only=True)
class SensorFlags(RecordingFlags):
    seeds: int = 8
    """How many seeds to run."""


def main(flags: SensorFlags, report: Report) -> None:
    if flags.csv is not None:
        tanks(read_tanks(flags.csv, flags), flags, report)
    compare(flags, report)


if __name__ == "__main__":
    launch(main, SensorFlags, __file__)
