"""The Gaussians that compete within one cell: who responds, and how the responder learns.

For the cell's whitened stimulus u an expert responds y = b + B u + Ly z,
and expects the reward v + c'u. It climbs the reward by natural gradient steps on b, B and Ly.
"""

import jax
import jax.numpy as jnp
from jax.scipy import special
from jaxtyping import Array, Float

from jaxrl_tree.core import linalg
from jaxrl_tree.core.gaussian import Gaussian
from jaxrl_tree.core.pytree import Struct, select
from jaxrl_tree.tree.default.settings import RewardScale, Settings
from jaxrl_tree.tree.rule import Policy, Scalar

COUNT = 4
SAME = 0.16  # experts whose responses are this close have found one solution
_MAX_NOISE = 0.5


class Experts(Struct):
    """One expert, or those of a cell.

    Attributes:
        mean: b.
        slope: B.
        noise: Ly.
        value: v, its expected reward at the centre of the cell.
        value_slope: c.
        error: the root mean square of its residuals.
        trials: how many rewards it has had.
        retirements: how often it ended up as a copy of a better expert.
        evolution_path: the recent mean of its gradient on b. A long one means that it lags a moving target.
    """

    mean: Float[Array, "*experts dy"]
    slope: Float[Array, "*experts dy dx"]
    noise: Float[Array, "*experts dy dy"]
    value: Float[Array, "*experts"]
    value_slope: Float[Array, "*experts dx"]
    error: Float[Array, "*experts"]
    trials: Float[Array, "*experts"]
    retirements: Float[Array, "*experts"]
    evolution_path: Float[Array, "*experts dy"]


class Standing(Policy):
    """A cell's policy, with the whitened stimulus and each expert's expected reward there."""

    u: Float[Array, " dx"]
    values: Float[Array, " experts"]


def joint(stimulus: Gaussian, expert: Experts) -> Gaussian:
    """One expert's Gaussian over (x, y). Its factor is [[Lx, 0], [B, Ly]]."""
    factor = jnp.block([[stimulus.factor, jnp.zeros_like(expert.slope.T)], [expert.slope, expert.noise]])
    return Gaussian(jnp.concatenate([stimulus.mean, expert.mean]), factor)


def fresh(dx: int, dy: int, value: Scalar, error: Scalar) -> Experts:
    """Experts that tile the responses: in a row for one response, else in a square over the last two."""
    if dy == 1:
        means, noise = [[-0.75], [-0.25], [0.25], [0.75]], 0.12
    else:
        means, noise = [[0.0] * (dy - 2) + [a, b] for a in (-0.55, 0.55) for b in (-0.55, 0.55)], 0.2
    flat, zero = jnp.zeros((dy, dx)), jnp.zeros(())

    def start(mean: Array) -> Experts:
        return Experts(mean, flat, noise * jnp.eye(dy), value, flat[0], error, zero, zero, jnp.zeros(dy))

    return jax.vmap(start)(jnp.array(means))


def hardship(dy: int) -> int:
    """How much longer a new expert takes to find a peak: far longer with several responses than one."""
    return 1 if dy == 1 else 16


def rank(settings: Settings, scale: RewardScale, team: Experts, u: Float[Array, " dx"]) -> Standing:
    """A softmax over optimistic values. Experts are tried before they are judged, and none is shut out."""
    values = team.value + linalg.matvec(team.value_slope, u)
    probation = settings.probation * hardship(team.mean.shape[-1])
    bonus = 4 * scale.range / (1 + team.trials / probation) ** 2
    # Rewards that vary more than the leader's promise improvement, except from a habitual copier.
    distrust = 1 + 7 * team.retirements
    excess = jnp.maximum(team.error - linalg.take(team.error, jnp.argmax(values), 0), 0)
    upper_bound = values + bonus + jnp.minimum(2 * excess / distrust, 0.7 * (values.max() - values))
    odds = jnp.exp((upper_bound - upper_bound.max()) * distrust / (settings.temperature * scale.range))
    shares = (1 - settings.exploration) * odds / odds.sum() + settings.exploration / COUNT
    responses = Gaussian(team.mean + linalg.matvec(team.slope, u[None]), team.noise)
    return Standing(shares, responses, jnp.argmax(values - bonus).astype(jnp.int32), u, values)


def leverage(u: Float[Array, " dx"]) -> Scalar:
    """Below 1 for a stimulus far enough out to swing the slopes, such as one moving into new ground."""
    return jnp.minimum(1, 1.3 * (len(u) + 1) / (1 + linalg.dot(u, u)))


def improve(
    settings: Settings,
    scale: RewardScale,
    expert: Experts,
    u: Float[Array, " dx"],
    z: Float[Array, " dy"],
    residual: Scalar,
    weight: Scalar,
) -> Experts:
    """One step of the expert that responded with noise `z`, and beat its expectation by `residual`."""
    dx, dy = len(u), len(z)
    size = (dx + 1) / 2  # more parameters take smaller steps
    mean, slope, noise = expert.mean, expert.slope, expert.noise
    spread = jnp.hypot(expert.error, 0.4 * scale.surprise)
    advantage = weight * jnp.clip(residual / spread, -2.5, 2.5)
    rate = settings.learning_rate * (1 + 0.7 / (1 + expert.trials / (300 * size * dy)))
    path = expert.evolution_path + 0.03 * (advantage * z - weight * expert.evolution_path)
    lag = 4.5 * linalg.dot(path, path) / dy  # an expert that is behind takes longer steps, and looks wider

    step, sd = advantage * leverage(u) * linalg.matvec(noise, z), linalg.diagonal(noise)
    reach = 1 + 2 * sd  # far enough past a bound to give it every time, and near enough to come back
    mean = jnp.clip(mean + rate * (1 + lag) / size**0.5 * step, -reach, reach)
    # Slopes on irrelevant stimuli would otherwise wander.
    decay = 0.015 * min(dx - 1, 8) * weight * sd[:, None] * slope
    slope += 0.5 * rate / (size**0.75 * dy**0.5) * (linalg.outer(step, u) - decay)
    widen = weight * (settings.entropy * scale.surprise / spread + lag)
    gradient = advantage * linalg.outer(z, z) + (widen - advantage) * jnp.eye(dy)
    noise = _stretch(noise, 0.35 * rate / (size * dy) ** 0.5 * gradient, settings.min_noise)

    eta = weight * jnp.maximum(0.05, 1 / (expert.trials + 3))
    return expert.replace(
        mean=mean,
        slope=slope,
        noise=noise,
        value=expert.value + eta * residual,
        value_slope=expert.value_slope + eta / size * leverage(u) * residual * u,
        error=jnp.hypot(jnp.sqrt(1 - eta) * expert.error, jnp.sqrt(eta) * residual),
        trials=expert.trials + weight,
        evolution_path=path,
    )


def _stretch(factor: Array, step: Array, floor: Scalar) -> Array:
    """L <- L (strict_tril(G) + diag exp(G_ii / 2)), with |G| <= 1: always a valid Cholesky factor."""
    pivots, step = jnp.eye(len(factor), dtype=bool), jnp.tril(step)
    step /= jnp.maximum(1, jnp.sqrt((step**2).sum()))
    growth = jnp.exp(linalg.diagonal(step) / 2)
    factor = linalg.matmul(factor, jnp.where(pivots, growth[:, None], step))
    factor = linalg.floor_pivots(factor, floor)
    return factor * jnp.minimum(1, _MAX_NOISE / jnp.sqrt(linalg.dot(factor, factor)))[:, None]


def reframe(team: Experts, frame: Gaussian) -> Experts:
    """In the coordinates that `frame` whitens. No response or value changes."""
    return team.replace(
        mean=team.mean + linalg.matvec(team.slope, frame.mean[None]),
        slope=linalg.matmul(team.slope, frame.factor[None]),
        value=team.value + linalg.matvec(team.value_slope, frame.mean),
        value_slope=linalg.matmul(team.value_slope, frame.factor),
    )


def retire_copy(team: Experts, scale: RewardScale, z: Float[Array, " dy"]) -> Experts:
    """Send an expert that copies a better one to search at the random place that `z` gives."""
    dy, policy = len(z), jnp.concatenate([team.mean[..., None], team.slope], -1)
    close = ((policy[:, None] - policy[None]) ** 2).sum((-2, -1)) < dy * SAME**2
    copies = (close & (team.value[None] > team.value[:, None])).any(1)

    def retire(chosen: Array, expert: Experts) -> Experts:
        searcher = expert.replace(
            mean=0.75 * special.erf(z / 2**0.5),
            slope=jnp.zeros_like(expert.slope),
            noise=0.25 * jnp.eye(dy),
            value=jnp.minimum(expert.value, team.value.max() - 0.7 * scale.range),
            error=scale.surprise,
            retirements=expert.retirements + 1,
        )
        return select(chosen, searcher, expert)

    return jax.vmap(retire)(copies & (jnp.arange(COUNT) == jnp.argmax(copies)), team)
