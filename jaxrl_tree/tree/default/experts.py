"""The Gaussians that compete within one cell: who responds, and how the responder learns.

An expert's joint factor is [[Lx, 0], [B, Ly]]. For the whitened stimulus u it responds y = b + B u + Ly z,
and expects the reward v + c'u. It climbs the reward by natural gradient steps on b, B and Ly.
"""

import jax
import jax.numpy as jnp
from jax.scipy import special
from jaxtyping import Array, Bool, Float, Int

from jaxrl_tree.core import linalg
from jaxrl_tree.core.gaussian import Gaussian
from jaxrl_tree.core.pytree import Struct, select
from jaxrl_tree.tree.default.settings import Scale, Settings
from jaxrl_tree.tree.rule import Scalar

COUNT = 4
SAME = 0.16  # experts whose responses are this close have found one solution
_MAX_NOISE = 0.5


class Record(Struct):
    """What an expert knows of its rewards.

    Attributes:
        value: v, its expected reward at the centre of the cell.
        slope: c.
        error: the root mean square of its residuals.
        trials: how many rewards it has had.
        retirements: how often it ended up as a copy of a better expert.
        path: the recent mean of its gradient on b. A long one means that it lags a moving target.
    """

    value: Float[Array, "*experts"]
    slope: Float[Array, "*experts dx"]
    error: Float[Array, "*experts"]
    trials: Float[Array, "*experts"]
    retirements: Float[Array, "*experts"]
    path: Float[Array, "*experts dy"]


class Experts(Struct):
    """One expert, or those of a cell, or those of every node."""

    joint: Gaussian
    record: Record


class Standing(Struct):
    """How a cell's experts compare for one stimulus: expected reward, chance to respond, and the best."""

    values: Float[Array, " experts"]
    shares: Float[Array, " experts"]
    best: Int[Array, ""]


def assemble(stimulus: Gaussian, mean: Array, slope: Array, noise: Array) -> Gaussian:
    """The joint Gaussian with this marginal, b, B and Ly."""
    upper = jnp.concatenate([stimulus.factor, jnp.zeros_like(slope.T)], 1)
    factor = jnp.concatenate([upper, jnp.concatenate([slope, noise], 1)])
    return Gaussian(jnp.concatenate([stimulus.mean, mean]), factor)


def fresh(stimulus: Gaussian, dy: int, value: Scalar, error: Scalar) -> Experts:
    """Experts that tile the responses: in a row for one response, else in a square over the last two."""
    if dy == 1:
        means, noise = [[-0.75], [-0.25], [0.25], [0.75]], 0.12
    else:
        means, noise = [[0.0] * (dy - 2) + [a, b] for a in (-0.55, 0.55) for b in (-0.55, 0.55)], 0.2
    dx, zero = len(stimulus.mean), jnp.zeros(())

    def start(mean: Array) -> Experts:
        joint = assemble(stimulus, mean, jnp.zeros((dy, dx)), noise * jnp.eye(dy))
        return Experts(joint, Record(value, jnp.zeros(dx), error, zero, zero, jnp.zeros(dy)))

    return jax.vmap(start)(jnp.array(means))


def hardship(dy: int) -> int:
    """How much longer a new expert takes to find a peak: far longer with several responses than one."""
    return 1 if dy == 1 else 16


def rank(settings: Settings, scale: Scale, record: Record, u: Float[Array, " dx"]) -> Standing:
    """A softmax over optimistic values. Experts are tried before they are judged, and none is shut out."""
    values = record.value + linalg.matvec(record.slope, u)
    probation = settings.probation * hardship(record.path.shape[-1])
    doubt = 4 * scale.range / (1 + record.trials / probation) ** 2
    # Rewards that vary more than the leader's promise improvement, except from a habitual copier.
    distrust = 1 + 7 * record.retirements
    excess = jnp.maximum(record.error - linalg.take(record.error, jnp.argmax(values), 0), 0)
    promise = jnp.minimum(2 * excess / distrust, 0.7 * (values.max() - values))
    hope = values + doubt + promise
    odds = jnp.exp((hope - hope.max()) * distrust / (settings.temperature * scale.range))
    shares = (1 - settings.exploration) * odds / odds.sum() + settings.exploration / COUNT
    return Standing(values, shares, jnp.argmax(values - doubt).astype(jnp.int32))


def leverage(u: Float[Array, " dx"]) -> Scalar:
    """Below 1 for a stimulus far enough out to swing the slopes, such as one moving into new ground."""
    return jnp.minimum(1, 1.3 * (len(u) + 1) / (1 + linalg.dot(u, u)))


def improve(
    settings: Settings,
    scale: Scale,
    expert: Experts,
    u: Float[Array, " dx"],
    z: Float[Array, " dy"],
    residual: Scalar,
    weight: Scalar,
) -> Experts:
    """One step of the expert that responded with noise `z`, and beat its expectation by `residual`."""
    dx, dy, joint, record = len(u), len(z), expert.joint, expert.record
    size = (dx + 1) / 2  # more parameters take smaller steps
    mean, slope, noise = joint.mean[dx:], joint.factor[dx:, :dx], joint.factor[dx:, dx:]
    spread = jnp.hypot(record.error, 0.4 * scale.surprise)
    advantage = weight * jnp.clip(residual / spread, -2.5, 2.5)
    rate = settings.learning_rate * (1 + 0.7 / (1 + record.trials / (300 * size * dy)))
    path = record.path + 0.03 * (advantage * z - weight * record.path)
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

    eta = weight * jnp.maximum(0.05, 1 / (record.trials + 3))
    record = record.replace(
        value=record.value + eta * residual,
        slope=record.slope + eta / size * leverage(u) * residual * u,
        error=jnp.hypot(jnp.sqrt(1 - eta) * record.error, jnp.sqrt(eta) * residual),
        trials=record.trials + weight,
        path=path,
    )
    return Experts(assemble(joint.marginal(dx), mean, slope, noise), record)


def _stretch(factor: Array, step: Array, floor: Scalar) -> Array:
    """L <- L (strict_tril(G) + diag exp(G_ii / 2)), with |G| <= 1: always a valid Cholesky factor."""
    pivots, step = jnp.eye(len(factor), dtype=bool), jnp.tril(step)
    step /= jnp.maximum(1, jnp.sqrt((step**2).sum()))
    growth = jnp.exp(linalg.diagonal(step) / 2)
    factor = linalg.matmul(factor, jnp.where(pivots, growth[:, None], step))
    factor = jnp.where(pivots, jnp.maximum(factor, floor), factor)
    return factor * jnp.minimum(1, _MAX_NOISE / jnp.sqrt(linalg.dot(factor, factor)))[:, None]


def reframe(experts: Experts, frame: Gaussian) -> Experts:
    """Move the stimulus marginal to `frame`, given in whitened coordinates. No response changes."""
    joint, record, dx = experts.joint, experts.record, len(frame.mean)
    loading = joint.factor[..., :dx]
    factor = jnp.concatenate([linalg.matmul(loading, frame.factor[None]), joint.factor[..., dx:]], -1)
    record = record.replace(
        value=record.value + linalg.matvec(record.slope, frame.mean),
        slope=linalg.matmul(record.slope, frame.factor),
    )
    return Experts(Gaussian(joint.mean + linalg.matvec(loading, frame.mean[None]), factor), record)


def retire_copy(experts: Experts, scale: Scale, z: Float[Array, " dy"], where: Bool[Array, ""]) -> Experts:
    """Send an expert that copies a better one to search at the random place that `z` gives."""
    joint, record, dy = experts.joint, experts.record, len(z)
    dx = record.slope.shape[-1]
    policy = jnp.concatenate([joint.mean[:, dx:, None], joint.factor[:, dx:, :dx]], -1)
    close = ((policy[:, None] - policy[None]) ** 2).sum((-2, -1)) < dy * SAME**2
    copies = (close & (record.value[None] > record.value[:, None])).any(1)
    chosen = where & copies & (jnp.arange(COUNT) == jnp.argmax(copies))

    def retire(chosen: Array, expert: Experts) -> Experts:
        place = 0.75 * special.erf(z / 2**0.5)
        searcher = assemble(expert.joint.marginal(dx), place, jnp.zeros((dy, dx)), 0.25 * jnp.eye(dy))
        demoted = expert.record.replace(
            value=jnp.minimum(expert.record.value, record.value.max() - 0.7 * scale.range),
            error=scale.surprise,
            retirements=expert.record.retirements + 1,
        )
        return select(chosen, Experts(searcher, demoted), expert)

    return jax.vmap(retire)(chosen, experts)
