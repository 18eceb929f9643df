"""Between the user's units and the standard ones in which rules work."""

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxrl_tree.core.calibration import LARGEST, Calibration, Calibrator
from jaxrl_tree.tree.config import Config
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
    size = jnp.minimum(jnp.abs(z) / _KNEE, 1e18)
    # This is asinh, at a third of the price.
    return STIMULUS_SD * _KNEE * jnp.sign(z) * jnp.log(size + jnp.sqrt(1 + size**2))


def standard_stimulus(calibration: Calibration, stimulus: Float[Array, " dx"]) -> Float[Array, " dx"]:
    """A coordinate that has not varied yet, or is not finite, reads 0."""
    return squash(scores(calibration, stimulus))


def user_stimulus(calibration: Calibration, x: Float[Array, "*batch dx"]) -> Float[Array, "*batch dx"]:
    """The inverse of `standard_stimulus`."""
    return calibration.restore(_KNEE * jnp.sinh(x / (STIMULUS_SD * _KNEE)))


def stimulus_log_slope(calibration: Calibration, stimulus: Float[Array, " dx"]) -> Float[Array, ""]:
    """The log Jacobian of `standard_stimulus`, over the coordinates that have varied."""
    slope = STIMULUS_SD / (calibration.spread * jnp.hypot(1, scores(calibration, stimulus) / _KNEE))
    return jnp.log(jnp.where(calibration.spread > 0, slope, 1)).sum()


def half_width(config: Config) -> Float[Array, " dy"]:
    """The length of a standard unit of response."""
    return config.high / 2 - config.low / 2


def user_response(config: Config, y: Float[Array, "*batch dy"]) -> Float[Array, "*batch dy"]:
    """Maps [-1, 1] onto [low, high], without clipping."""
    middle = config.high / 2 + config.low / 2
    return jnp.broadcast_to(middle, y.shape) + jnp.broadcast_to(half_width(config), y.shape) * y


def standard_response(config: Config, response: Float[Array, " dy"]) -> Float[Array, " dy"]:
    """The inverse of `user_response`."""
    return (response - (config.high / 2 + config.low / 2)) / half_width(config)
