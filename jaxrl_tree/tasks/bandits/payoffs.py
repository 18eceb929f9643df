"""Bandits whose payoffs are noisy or lopsided, so that the best mean lies far from the best median.

Each pays for a setting `a` in [0, 1], onto which the response is mapped, given a stimulus x in [-1, 1].
Unless it says otherwise, its score is the expected reward as a share of the best that can be expected.
"""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.nn import sigmoid
from jax.scipy.special import ndtr, ndtri
from jaxtyping import Array, Float, PRNGKeyArray

from jaxrl_tree.tasks.bandits.bandit import BOUND, Bandit
from jaxrl_tree.tree import Task

Dice = Float[Array, " 3"]  # uniform draws
Mean = Callable[[Array, Array], Array]

_LONG, _SHORT = 100_000, 20_000


@dataclasses.dataclass(frozen=True)
class Payoff:
    """`pay(x, a, dice)`, and its expectation `mean(x, a)`. With `scored`, that already is the score."""

    pay: Callable[[Array, Array, Dice], Array]
    mean: Mean
    scored: bool = False
    steps: int = _LONG
    settings: int = 1

    @functools.cached_property
    def best(self) -> float:
        """The best expected reward, averaged over the stimuli."""
        with jax.ensure_compile_time_eval():
            axis = jnp.linspace(0, 1, 801 if self.settings == 1 else 101)
            grid = jnp.stack(jnp.meshgrid(*[axis] * self.settings)).reshape(self.settings, 1, -1)
            means = self.mean(jnp.linspace(-1, 1, 201)[:, None], grid[0] if self.settings == 1 else grid)
            return 1.0 if self.scored else float(means.max(1).mean())

    def bandit(self, key: PRNGKeyArray) -> Bandit:
        """The task. `key` draws its exam."""

        def draw(key: PRNGKeyArray, step: Array) -> tuple[Array, Array]:
            x = jax.random.uniform(key, (1,), minval=-1)
            return x, x[0]

        def setting(response: Array) -> Array:
            return (response[0] if self.settings == 1 else response) / (2 * BOUND) + 0.5

        task = Task(
            draw,
            lambda key, x, y: self.pay(x, setting(y), jax.random.uniform(key, (3,), minval=1e-7)).astype(
                float
            ),
            lambda x, y: self.mean(x, setting(y)) / self.best,
        )
        low, high = (-BOUND,) * self.settings, (BOUND,) * self.settings
        return Bandit(
            task, 1, low, high, lambda case: draw(jax.random.fold_in(key, case), case), steps=self.steps
        )


def _bump(gap: Array, width: Array | float) -> Array:
    return jnp.exp(-((gap / width) ** 2) / 2)


def _sine(x: Array, a: Array) -> Array:
    return _bump(3 * a - 1.5 - jnp.sin(jnp.pi * x), 0.1)


def _broad(x: Array, a: Array) -> Array:
    return _bump(3 * a - 1.5 - 0.8 * jnp.sin(1.5 * x), 0.4)


def _pricing(rate: float, basket: float = 0.0, glitches: float = 0.0) -> Payoff:
    """A price from 10 to 100, which about `rate` of the customers pay. A basket's size is log-normal."""

    def demand(x: Array, a: Array) -> Array:
        return 1.3 * sigmoid((45 + 15 * x - 90 * a) / 10)

    def pay(x: Array, a: Array, dice: Dice) -> Array:
        revenue = (
            (dice[0] < rate * demand(x, a)) * (10 + 90 * a) * jnp.exp(basket * ndtri(dice[1]) - basket**2 / 2)
        )
        return jnp.where(dice[2] < glitches, -9999, revenue)

    return Payoff(pay, lambda x, a: (10 + 90 * a) * demand(x, a))


def _bidding(rate: float) -> Payoff:
    """A winning bid is paid at once, and earns something only with the probability `rate`."""

    def wins(a: Array) -> Array:
        return sigmoid((2 * a - 0.6) / 0.15)

    return Payoff(
        lambda x, a, dice: (dice[0] < wins(a)) * ((dice[1] < rate) * (1.5 + 0.4 * x) / rate - 2 * a),
        lambda x, a: wins(a) * (1.5 + 0.4 * x - 2 * a),
    )


def _dose(rate: float) -> Payoff:
    """A dose pays its size, but a full one does great harm with the probability `rate`. The best is 0.5."""
    return Payoff(
        lambda x, a, dice: a - 2 / rate * (dice[0] < rate * a**4), lambda x, a: a - 2 * a**4 + 0 * x
    )


def _cliff(penalty: float) -> Payoff:
    """A squared error, but the penalty above 0.6. A score of 0.99 is an error of 0.014."""
    return Payoff(
        lambda x, a, dice: jnp.where(a > 0.6, -penalty, -((a - 0.3 - 0.2 * x) ** 2)),
        lambda x, a: (a <= 0.6) * _bump(a - 0.3 - 0.2 * x, 0.1),
        scored=True,
    )


def _newsvendor() -> Payoff:
    """Stock costs 1 and sells for 3. Demand is log-normal, and its median follows the stimulus."""
    spread = 0.6

    def median(x: Array) -> Array:
        return 0.3 + 0.15 * jnp.sin(2 * x)

    def mean(x: Array, a: Array) -> Array:
        z = jnp.log(jnp.maximum(a, 1e-9) / median(x)) / spread
        return 3 * (median(x) * jnp.exp(spread**2 / 2) * ndtr(z - spread) + a * ndtr(-z)) - a

    return Payoff(
        lambda x, a, dice: 3 * jnp.minimum(a, median(x) * jnp.exp(spread * ndtri(dice[0]))) - a,
        mean,
        steps=_SHORT,
    )


def _two_prices() -> Payoff:
    """A customer buys one of two goods or neither, by a logit choice."""

    def chances(x: Array, a: Array) -> tuple[Array, Array]:
        first, second = jnp.exp(1 + x - 6 * a[0]), jnp.exp(0.5 - x - 4 * a[1])
        return first / (1 + first + second), second / (1 + first + second)

    def pay(x: Array, a: Array, dice: Dice) -> Array:
        first, second = chances(x, a)
        return jnp.where(dice[0] < first, a[0], jnp.where(dice[0] < first + second, a[1], 0))

    return Payoff(pay, lambda x, a: a[0] * chances(x, a)[0] + a[1] * chances(x, a)[1], settings=2)


def _buys(x: Array, a: Array) -> Array:
    return _bump(120 * a, 45 + 15 * x)


def _saw(x: Array, a: Array) -> Array:
    return _bump(a - 0.15 - 0.7 * (1.5 * x % 1), 0.08)


TUNED = {
    **{f"price{percent}": _pricing(percent / 100) for percent in (50, 10, 2)},
    **{f"bid{percent}": _bidding(percent / 100) for percent in (20, 5)},
    **{f"dose{percent}": _dose(percent / 100) for percent in (20, 10, 2)},
    "cliff": _cliff(100),
    "cliff1e30": _cliff(1e30),
    "bump3": Payoff(lambda x, a, dice: _broad(x, a) + 3 * ndtri(dice[0]), _broad, scored=True),
    "glitch": Payoff(lambda x, a, dice: jnp.where(dice[0] < 0.01, -100, _sine(x, a)), _sine, True, _SHORT),
}
UNSEEN = {
    "revenue": Payoff(
        lambda x, a, dice: 120 * a * (dice[0] < 0.18 * _buys(x, a)), lambda x, a: a * _buys(x, a)
    ),
    "basket": _pricing(0.05, basket=1.0),
    "glitchyprice": _pricing(0.3, glitches=0.005),
    "twoprices": _two_prices(),
    "newsvendor": _newsvendor(),
    # Accidents are as likely at any speed, but cost more at a high one.
    "severity": Payoff(
        lambda x, a, dice: a - (dice[0] < 0.02) * (60 + 20 * x) * a**2,
        lambda x, a: a - (1.2 + 0.4 * x) * a**2,
    ),
    "raresine": Payoff(lambda x, a, dice: 1.0 * (dice[0] < 0.1 * _sine(x, a)), _sine, scored=True),
    "sawtooth": Payoff(lambda x, a, dice: _saw(x, a) - 0.3 * jnp.log(dice[0]), _saw, True, _SHORT),
}
