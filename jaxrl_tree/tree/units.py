"""Between the user's units and the standard ones in which rules work."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from jaxrl_tree.core.calibration import LARGEST, Anchor, Calibration, Calibrator
from jaxrl_tree.tree.rule import STIMULUS_SD

_KNEE = 3.0  # past this many standard deviations, a stimulus is compressed logarithmically
_FINER_STIMULI = 1 / 30  # cells cannot be cut much narrower than such a stimulus varies
_FINER_REWARDS = 1e-7  # rewards may vary far less as learning goes on, until float32 no longer shows it


def measure_stimuli(calibrator: Calibrator) -> Calibrator:
    """Take a full window of stimuli into account."""
    return calibrator.measure(_FINER_STIMULI)


def measure_rewards(calibrator: Calibrator) -> Calibrator:
    """The same for rewards. They are centred near the best, so that a huge penalty costs those no digits."""
    return calibrator.measure(_FINER_REWARDS, near_top=True)


def scores(calibration: Calibration, values: Float[Array, " n"]) -> Float[Array, " n"]:
    """Finite z-scores. A value that is not finite reads 0."""
    return jnp.clip(jnp.where(jnp.isfinite(values), calibration.standardise(values), 0), -LARGEST, LARGEST)


def squash(z: Float[Array, "*batch dx"]) -> Float[Array, "*batch dx"]:
    """The standard stimulus for z-scores."""
    sign = jnp.where(z < 0, -1, 1)  # `jnp.sign` would leave no slope at the centre
    size = jnp.minimum(sign * z / _KNEE, 1e18)
    # This is asinh, at a third of the price.
    return STIMULUS_SD * _KNEE * sign * jnp.log(size + jnp.sqrt(1 + size**2))


def standard_stimulus(calibration: Calibration, stimulus: Float[Array, " dx"]) -> Float[Array, " dx"]:
    """A coordinate that has not varied, or is not finite, reads 0. An `Anchor` leaves the scale alone."""
    if isinstance(calibration, Anchor):
        return calibration.filled(stimulus)
    return squash(scores(calibration, stimulus))


def centre(calibration: Calibration) -> Float[Array, " dx"]:
    """The standard stimulus that a missing one reads as."""
    return standard_stimulus(calibration, jnp.full_like(calibration.centre, jnp.nan))


def user_stimulus(
    calibrator: Calibrator | Anchor, x: Float[ArrayLike, "*batch dx"]
) -> Float[np.ndarray, "*batch dx"]:
    """The inverse of `standard_stimulus`, with the origin added in float64."""
    relative = jnp.asarray(x)
    if not isinstance(calibrator, Anchor):
        relative = calibrator.restore(_KNEE * jnp.sinh(relative / (STIMULUS_SD * _KNEE)))
    return np.asarray(calibrator.origin, float) + np.asarray(relative)


def stimulus_log_slope(calibration: Calibration, stimulus: Float[Array, " dx"]) -> Float[Array, ""]:
    """The log Jacobian of `standard_stimulus`, over the coordinates that have varied."""
    slope = STIMULUS_SD / (calibration.spread * jnp.hypot(1, scores(calibration, stimulus) / _KNEE))
    return jnp.log(jnp.where(calibration.spread > 0, slope, 1)).sum()
