"""Figures of one tree. Each draws on the axis it is given; `dims` picks a stimulus and a response."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from scipy import stats

from jaxrl_tree import tree
from jaxrl_tree.core import checks, values
from jaxrl_tree.tree import units
from jaxrl_tree.tree.distribution import gaussians
from jaxrl_tree.tree.state import under

if TYPE_CHECKING:
    from matplotlib.animation import FuncAnimation
    from matplotlib.axes import Axes

Span = tuple[float, float]

_GRID = 240
_RADIUS = 3**0.5  # in standard deviations: the ellipse of a uniform cell then just spans it


def ellipses(
    ax: "Axes",
    config: tree.Config,
    state: tree.State,
    *,
    depth: int | None = None,
    dims: tuple[int, int] = (0, 0),
    color: str = "C3",
) -> None:
    """The Gaussians of the leaves, or of the tree cut at `depth`. Those that seldom respond are fainter."""
    weights, means, covariances = _projection(config, state, depth, dims)
    angles = np.linspace(0, 2 * np.pi, 80)
    circle = _RADIUS * np.stack([np.cos(angles), np.sin(angles)])
    for share, mean, covariance in zip(weights[1], means, covariances, strict=True):
        if share >= 0.05:
            spreads, axes = np.linalg.eigh(covariance)
            x, y = mean[:, None] + axes * np.sqrt(np.maximum(spreads, 0)) @ circle
            ax.plot(
                *_in_user_units(config, state, dims, x, y), color=color, lw=1, alpha=min(1, 0.2 + 3 * share)
            )
    ax.set(xlabel="stimulus", ylabel="response")


def behaviour(
    ax: "Axes",
    config: tree.Config,
    state: tree.State,
    *,
    depth: int | None = None,
    dims: tuple[int, int] = (0, 0),
) -> None:
    """The joint density p(x, y), white where it is high, as in the paper's figures 1 and 2."""
    weights, means, covariances = _projection(config, state, depth, dims)
    x, y = np.linspace(*_seen(config, state, dims), _GRID), np.linspace(-1, 1, _GRID)
    pixel = np.diag([x[1] - x[0], y[1] - y[0]]) ** 2 / 2  # so that a thin ridge does not fall between pixels
    grid = np.stack(np.meshgrid(x, y), -1)
    parts = zip(weights[0], means, covariances, strict=True)
    density = sum(
        w * stats.multivariate_normal(mean, covariance + pixel).pdf(grid) for w, mean, covariance in parts
    )
    ax.pcolormesh(*_in_user_units(config, state, dims, x, y), density**0.5, cmap="gray", rasterized=True)
    ax.set(xlabel="stimulus", ylabel="response")


def policy(ax: "Axes", config: tree.Config, state: tree.State, *, dims: tuple[int, int] = (0, 0)) -> None:
    """The density of the response over the stimulus, p(y | x). Other stimuli are held at their centres.

    A frugal tree has no density, so its greedy response is drawn.
    """
    x, y = np.linspace(*_seen(config, state, dims), _GRID), np.linspace(-1, 1, _GRID)
    x, y = _in_user_units(config, state, dims, x, y)
    stimuli = units.user_stimulus(state.stimuli, np.tile(units.centre(state.stimuli), (_GRID, 1)))
    stimuli[:, dims[0]] = x
    ax.set(xlabel="stimulus", ylabel="response")
    if not config.has_density:
        best = jax.lax.map(lambda x: tree.greedy(config, state, x), values.precise("stimuli", stimuli))
        ax.plot(x, best[:, dims[1]])
        return
    mixtures = jax.vmap(tree.mixture, (None, None, 0))(config, state, values.precise("stimuli", stimuli))
    spreads = np.sqrt(mixtures.covariances[..., dims[1], dims[1]] + (y[1] - y[0]) ** 2 / 2)
    density = (
        stats.norm.pdf(y[:, None, None], mixtures.means[..., dims[1]], spreads) * np.asarray(mixtures.weights)
    ).sum(-1)
    ax.pcolormesh(x, y, density**0.5, cmap="Blues", rasterized=True)


def expected_reward(
    ax: "Axes", config: tree.Config, state: tree.State, stimulus: Any = (), *, dim: int = 0
) -> None:
    """A frugal tree's expected reward along one response, with its 95% band. The others are greedy."""
    dim, best = checks.integer("dim", dim, 0, config.response_dim - 1), tree.greedy(config, state, stimulus)
    responses = np.tile(best, (_GRID, 1))
    responses[:, dim] = np.linspace(config.low[dim], config.high[dim], _GRID)
    found = jax.vmap(lambda y: tree.expected_reward(config, state, stimulus, y))(responses)
    (line,) = ax.plot(responses[:, dim], found.mean, label="expected")
    ax.fill_between(responses[:, dim], found.low, found.high, color=line.get_color(), alpha=0.25, lw=0)
    ax.axvline(float(best[dim]), color="0.4", ls=":", label="greedy")
    ax.set(xlabel="response", ylabel="reward")


def structure(ax: "Axes", config: tree.Config, state: tree.State) -> None:
    """The nodes and branches. A leaf's area shows its share of the mass."""
    masses = np.asarray(gaussians(config, state)[0]).sum(1)
    child = np.asarray(state.nodes.branches.links.fields.child)
    leaves: list[tuple[int, int, float]] = []

    def draw(node: int, level: int) -> float:
        if not child[node]:
            leaves.append((len(leaves), level, masses[node]))
            return len(leaves) - 1
        left, right = (draw(child[node] + side, level + 1) for side in (0, 1))
        ax.plot([left, (left + right) / 2, right], [level + 1, level, level + 1], color="0.5", lw=0.8)
        return (left + right) / 2

    draw(0, 0)
    places, levels, shares = np.transpose(leaves)
    ax.scatter(places, levels, 600 * shares, color="C2", zorder=3)
    ax.set(xticks=[], ylabel="level", ylim=(levels.max() + 0.5, -0.5))
    ax.yaxis.get_major_locator().set_params(integer=True)  # type: ignore[call-arg]


def growth(
    ax: "Axes", config: tree.Config, states: Sequence[tree.State], *, dims: tuple[int, int] = (0, 0)
) -> "FuncAnimation":
    """An animation of `ellipses` over snapshots of one run. Keep it with `.save("growth.gif")`."""
    checks.integer("the length of states", len(states))
    x, y = _in_user_units(
        config, states[-1], dims, np.array(_seen(config, states[-1], dims)), np.array([-1, 1])
    )

    def frame(state: tree.State) -> list:
        ax.clear()
        ellipses(ax, config, state, dims=dims)
        ax.set(xlim=x, ylim=y, title=f"{state.leaves} leaves after {state.step} steps")
        return []

    animation = checks.optional("matplotlib.animation", "plot")
    return animation.FuncAnimation(ax.get_figure(), frame, list(states), interval=250)


def _projection(
    config: tree.Config, state: tree.State, depth: int | None, dims: tuple[int, int]
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each Gaussian's share of the tree and of its node, and its moments on two standard axes."""
    axes = [
        checks.integer("dims[0]", dims[0], 0, config.stimulus_dim - 1),
        checks.integer("dims[1]", dims[1], 0, config.response_dim - 1) + config.stimulus_dim,
    ]
    masses, joint = jax.device_get(gaussians(config, state, depth=depth))
    used, rows = masses > 0, joint.factor[:, :, axes].astype(float)
    shares = masses / np.maximum(masses.sum(1, keepdims=True), 1e-30)
    return np.stack([masses[used], shares[used]]), joint.mean[:, :, axes][used], (rows @ rows.mT)[used]


def _seen(config: tree.Config, state: tree.State, dims: tuple[int, int]) -> Span:
    """The range of standard stimuli that the leaves cover."""
    _, means, covariances = _projection(config, state, None, dims)
    if not state.stimuli.spread[dims[0]]:
        raise ValueError(f"stimulus {dims[0]} has not varied yet, so there is nothing to draw along it")
    reach = _RADIUS * np.sqrt(covariances[:, 0, 0])
    return (means[:, 0] - reach).min(), (means[:, 0] + reach).max()


def _in_user_units(
    config: tree.Config, state: tree.State, dims: tuple[int, int], x: np.ndarray, y: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    stimuli = units.user_stimulus(state.stimuli, jnp.tile(x[:, None], config.stimulus_dim))
    responses = under(config, state).responses.restore(jnp.tile(y[:, None], config.response_dim))
    return np.asarray(stimuli)[:, dims[0]], np.asarray(responses)[:, dims[1]]
