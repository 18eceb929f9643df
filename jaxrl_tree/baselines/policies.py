"""What the tree is compared with: the best constant, uniform responses and a neural policy."""

import functools
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from jax import lax
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from jaxrl_tree.core import checks
from jaxrl_tree.core.calibration import Calibration
from jaxrl_tree.core.pytree import Struct, static
from jaxrl_tree.tasks.bandits import Bandit

Scores = Float[Array, " steps"]

_PILOT = 2000  # trials


def _cases(bandit: Bandit, key: PRNGKeyArray, steps: Array) -> tuple[Any, PyTree]:
    return jax.vmap(bandit.task.draw)(jax.random.split(key, len(steps)), steps)


def _uniform(bandit: Bandit, key: PRNGKeyArray, count: int) -> Float[Array, "count dy"]:
    low, high = jnp.array([bandit.low]), jnp.array([bandit.high])
    return low + (high - low) * jax.random.uniform(key, (count, len(bandit.low)))


def reward_units(bandit: Bandit, key: PRNGKeyArray) -> Calibration:
    """The mean and deviation of the rewards of uniform responses at the start. Baselines get them free."""
    case_key, response_key, reward_key = jax.random.split(jax.random.fold_in(key, _PILOT), 3)
    _, hidden = _cases(bandit, case_key, jnp.zeros(_PILOT, jnp.int32))
    paid = jax.vmap(bandit.task.reward)(
        jax.random.split(reward_key, _PILOT), hidden, _uniform(bandit, response_key, _PILOT)
    )
    return Calibration.of(jnp.asarray(paid)[:, None])


def uniform(bandit: Bandit, key: PRNGKeyArray, num_steps: int) -> Scores:
    """The scores of responses drawn evenly within the bounds."""
    case_key, response_key = jax.random.split(key)
    _, hidden = _cases(bandit, case_key, jnp.arange(num_steps))
    return jax.vmap(bandit.score)(hidden, _uniform(bandit, response_key, num_steps))


def best_constant(bandit: Bandit, key: PRNGKeyArray, num_steps: int, *, tries: int = 512) -> Scores:
    """The scores of the one response, of `tries` random ones, that scores highest in hindsight."""
    case_key, response_key = jax.random.split(key)
    _, hidden = _cases(bandit, case_key, jnp.arange(num_steps))
    scores = functools.partial(jax.vmap(bandit.score, (0, None)), hidden)
    responses = _uniform(bandit, response_key, tries)
    return scores(responses[jnp.argmax(lax.map(lambda y: scores(y).mean(), responses))])


class _Network(nn.Module):
    """The mean and log deviation of the response, on the scale [-1, 1], and a baseline for the reward."""

    responses: int
    hidden: tuple[int, ...]

    @nn.compact
    def __call__(self, x: Array) -> tuple[Array, Array, Array]:
        def tower(outputs: int) -> Array:
            h = x
            for size in self.hidden:
                h = nn.relu(nn.Dense(size, bias_init=nn.initializers.normal(0.5))(h))
            return nn.Dense(outputs, kernel_init=nn.initializers.normal(0.01))(h)

        mean, spread = jnp.split(tower(2 * self.responses), 2, -1)
        return mean, jnp.log(0.005 + 0.6 * nn.sigmoid(spread + 1.5)), tower(1)[..., 0]


class NeuralPolicy(Struct):
    """A Gaussian MLP policy, trained by REINFORCE with a learned baseline and standardised advantages.

    It expects stimuli of order 1, and is told the `reward_units`.

    Attributes:
        rate: Adam's first learning rate, which falls along a cosine over the run.
        entropy: the weight of the entropy bonus.
        batch: decisions per update.
        hidden: the layers of the policy, and of the baseline.
        final: the share of the rate that is left at the end. 1 keeps it constant, as suits a changing task.
    """

    rate: float | Array = 3e-3
    entropy: float | Array = 0.2
    batch: int = static(default=16)
    hidden: tuple[int, ...] = static(default=(64, 64))
    final: float | Array = 0.1

    def play(self, bandit: Bandit, key: PRNGKeyArray, num_steps: int) -> Scores:
        """Learn from scratch; return the score of every decision."""
        updates = -(-checks.integer("num_steps", num_steps) // self.batch)
        network, (start_key, run_key) = _Network(len(bandit.low), self.hidden), jax.random.split(key)
        optimiser = optax.chain(
            optax.clip_by_global_norm(1.0),
            optax.adam(optax.cosine_decay_schedule(self.rate, updates, self.final)),
        )
        low, high = jnp.array([bandit.low]), jnp.array([bandit.high])
        units = reward_units(bandit, key)
        apply: Callable[..., Any] = network.apply

        def loss(weights: PyTree, key: PRNGKeyArray, update: Array) -> tuple[Array, Array]:
            case_key, noise_key, reward_key = jax.random.split(key, 3)
            stimuli, hidden = _cases(bandit, case_key, update * self.batch + jnp.arange(self.batch))
            mean, log_sd, baseline = apply(weights, stimuli)
            draws = lax.stop_gradient(mean + jnp.exp(log_sd) * jax.random.normal(noise_key, mean.shape))
            responses = low + (high - low) * (jnp.clip(draws, -1, 1) + 1) / 2
            paid = jax.vmap(bandit.task.reward)(jax.random.split(reward_key, self.batch), hidden, responses)
            errors = units.standardise(jnp.asarray(paid)[:, None])[:, 0] - baseline
            advantages = lax.stop_gradient((errors - errors.mean()) / (errors.std() + 1e-8))
            log_probs = -(((draws - mean) / jnp.exp(log_sd)) ** 2 / 2 + log_sd).sum(1)
            # Past a bound the reward is flat, and nothing else would bring the mean back.
            astray = (nn.relu(jnp.abs(mean) - 1.1) ** 2).sum(1)
            total = jnp.mean(errors**2 + astray - advantages * log_probs - self.entropy * log_sd.sum(1))
            return total, jax.vmap(bandit.score)(hidden, responses)

        def step(carry: tuple[PyTree, PyTree], update: Array) -> tuple[tuple[PyTree, PyTree], Array]:
            weights, moments = carry
            gradient, scores = jax.grad(loss, has_aux=True)(
                weights, jax.random.fold_in(run_key, update), update
            )
            change, moments = optimiser.update(gradient, moments)
            return (optax.apply_updates(weights, change), moments), scores

        weights = network.init(start_key, jnp.zeros((1, bandit.stimulus_dim)))
        return lax.scan(step, (weights, optimiser.init(weights)), jnp.arange(updates))[1].ravel()[:num_steps]
