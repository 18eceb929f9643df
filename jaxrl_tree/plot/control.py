"""Figures of a controller at work. Each function draws on the axis it is given."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from jaxtyping import ArrayLike

from jaxrl_tree.core import checks
from jaxrl_tree.plot.text import plain

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_ARM = 0.2  # of `tasks.two_rotor`
_FRAME_STEPS = 4


def trajectories(
    ax: "Axes", signals: Mapping[str, ArrayLike], dt: float = 1.0, jump: int | None = None
) -> None:
    """One signal of shape [time] for each controller, with a line at the step where the context jumps."""
    for label, signal in signals.items():
        values = np.asarray(signal)
        if values.ndim != 1:
            raise ValueError(f"signals[{label!r}] has shape {values.shape}, expected (time,)")
        ax.plot(dt * np.arange(len(values)), values, lw=1.3, label=plain(label))
    if jump is not None:
        ax.axvline(dt * jump, color="0.7", lw=0.8, zorder=0)
    ax.margins(x=0)


def flight(ax: "Axes", flights: Mapping[str, Any], dt: float = 0.02) -> Any:
    """An animation of `tasks.two_rotor` from each `control.Trajectory`. Jets show the thrust delivered."""
    animation = checks.optional("matplotlib.animation", "plot")
    ax.set(xlim=(-2, 2), ylim=(-1.5, 1.5), aspect="equal", xlabel="x (m)", ylabel="height (m)")
    ax.plot(0, 0, "+", color="0.6")
    crafts = []
    for label, run in flights.items():
        (body,) = ax.plot([], [], lw=4, solid_capstyle="round", label=plain(label))
        (jets,) = ax.plot([], [], lw=2, alpha=0.5, color=body.get_color())
        (trail,) = ax.plot([], [], lw=0.7, color=body.get_color())
        shares = np.stack([run.context["left"], run.context["right"]], 1)
        crafts.append((np.asarray(run.state), np.asarray(run.action) * shares, shares, body, jets, trail))
    ax.legend(loc="upper left", frameon=False)

    def draw(step: int) -> None:
        for states, thrusts, shares, body, jets, trail in crafts:
            centre, tilt = states[step, :2], states[step, 2]
            along, down = np.array([np.cos(tilt), np.sin(tilt)]), np.array([np.sin(tilt), -np.cos(tilt)])
            rotors = centre + np.outer([-_ARM, _ARM], along)
            tips = rotors + 0.04 * np.outer(thrusts[step], down)
            body.set_data(*rotors.T)
            jets.set_data(*np.stack([rotors, tips, np.full((2, 2), np.nan)], 1).reshape(-1, 2).T)
            trail.set_data(*states[: step + 1, :2].T)
            ax.set_title(f"{dt * step:.1f} s, rotors at {shares[step, 0]:.0%} and {shares[step, 1]:.0%}")

    frames = range(0, len(crafts[0][0]), _FRAME_STEPS)
    return animation.FuncAnimation(ax.figure, draw, frames, interval=1000 * dt * _FRAME_STEPS)
