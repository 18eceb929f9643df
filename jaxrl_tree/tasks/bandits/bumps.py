"""Bandits whose score is a Gaussian bump about the best response, under many kinds of stress."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from jaxrl_tree.tasks.bandits.bandit import BOUND, Bandit
from jaxrl_tree.tree import Task


@dataclasses.dataclass(frozen=True)
class _Bumps:
    """The score is the highest of some Gaussian bumps over the response. Time t runs from 0 to 1.

    Attributes:
        centres: `(x, t) -> the bumps' centres`.
        effect: where a response lands, in the space of the centres.
        pay: `(key, score, squared distance, x, t) -> reward`.
        place: `(uniform draw, t) -> x` while learning.
        show: `(x, t) -> stimulus`.
    """

    centres: Callable[[Array, Array], Any]
    dx: int = 1
    dy: int = 1
    heights: tuple[float, ...] = (1.0,)
    widths: tuple[float, ...] = (0.1,)
    effect: Callable[[Array], Array] = lambda y: y
    pay: Callable[..., Any] = lambda key, score, gap, x, t: score
    place: Callable[[Array, Array], Array] = lambda x, t: x
    show: Callable[[Array, Array], Array] = lambda x, t: x

    def gaps(self, hidden: tuple[Array, Array], response: Array) -> Array:
        centres = jnp.asarray(self.centres(*hidden)).reshape(-1, self.dy)
        return ((self.effect(response)[None] - centres) ** 2).sum(1)

    def bumps(self, hidden: tuple[Array, Array], response: Array) -> Array:
        return jnp.array(self.heights) * jnp.exp(
            -self.gaps(hidden, response) / (2 * jnp.array(self.widths) ** 2)
        )

    def bandit(self, key: PRNGKeyArray, horizon: int) -> Bandit:
        def draw(key: PRNGKeyArray, step: Array) -> tuple[Array, Any]:
            t = step.astype(float) / horizon
            x = self.place(jax.random.uniform(key, (self.dx,), minval=-1), t)
            return self.show(x, t), (x, t)

        def exam(case: Array) -> tuple[Array, Any]:
            x, t = (
                jax.random.uniform(jax.random.fold_in(key, case), (self.dx,), minval=-1),
                jnp.full((), 0.999),
            )
            return self.show(x, t), (x, t)

        def score(hidden: Any, response: Array) -> Array:
            return self.bumps(hidden, response).max()

        def reward(key: PRNGKeyArray, hidden: Any, response: Array) -> Array:
            return jnp.asarray(
                self.pay(key, score(hidden, response), self.gaps(hidden, response).min(), *hidden), float
            )

        def solution(hidden: Any, response: Array) -> Array:
            return jnp.argmax(self.bumps(hidden, response))

        dx = len(jax.eval_shape(exam, 0)[0])
        return Bandit(
            Task(draw, reward, score), dx, (-BOUND,) * self.dy, (BOUND,) * self.dy, exam, solution=solution
        )


def _hand(angles: Array) -> Array:
    """The tip of an arm with two links of length 0.5."""
    shoulder = angles[0] * jnp.pi / BOUND
    elbow = shoulder + angles[1] * jnp.pi / BOUND
    return jnp.array([jnp.cos(shoulder) + jnp.cos(elbow), jnp.sin(shoulder) + jnp.sin(elbow)]) / 2


def _catalogue(key: PRNGKeyArray, horizon: int) -> dict[str, Callable[[], _Bumps]]:
    """Built on demand, as some tasks draw their own constants from `key`."""

    def wave(x: Array, t: Array) -> Array:
        return jnp.sin(jnp.pi * x[0])

    def sine(**changes: Any) -> Callable[[], _Bumps]:
        return functools.partial(_Bumps, wave, **changes)

    def paying(reward: Callable[[PRNGKeyArray, Array, Array], Any]) -> Callable[[], _Bumps]:
        return sine(pay=lambda key, score, gap, x, t: reward(key, score, t))

    def at(t: Array, step: int) -> Array:
        return jnp.round(t * horizon) == step

    def linear(
        dx: int, dy: int, bend: Callable[[Array], Array] = lambda y: 0.7 * y, **changes: Any
    ) -> _Bumps:
        slopes = jax.random.normal(key, (dy, dx))
        slopes /= jnp.linalg.norm(slopes, axis=1, keepdims=True)
        return _Bumps(lambda x, t: bend((slopes * x[None]).sum(1)), dx, dy, widths=(0.3,), **changes)

    def scattered(apart: float, **changes: Any) -> _Bumps:
        """Two lines at random places in [-1.2, 1.2], at least `apart` apart."""
        a, b = jax.random.uniform(key, (2, 2))
        places = -1.2 + (2.4 - apart) * a + apart * (a > a[::-1])
        return _Bumps(lambda x, t: places + 0.4 * (b - 0.5) * x[0], **changes)

    def outlier(key: PRNGKeyArray, score: Array, t: Array) -> Array:
        die = jax.random.uniform(key)
        return score + jnp.where(die < 0.005, -100, jnp.where(die < 0.01, 100, 0))

    def student(key: PRNGKeyArray, score: Array, t: Array) -> Array:
        p = jax.random.uniform(key, minval=1e-7, maxval=1 - 1e-7)  # through the quantiles of t with 2 degrees
        return score + 0.3 * (2 * p - 1) / jnp.sqrt(2 * p * (1 - p))

    def lookup() -> _Bumps:
        answers = jax.random.uniform(key, (5, 5), minval=-1.2, maxval=1.2)

        def kinds(x: Array) -> Array:
            return jnp.clip(jnp.floor(2.5 * (x + 1)), 0, 4).astype(int)

        return _Bumps(
            lambda x, t: answers[*kinds(x)], 2, show=lambda x, t: jax.nn.one_hot(kinds(x), 5).ravel()
        )

    def rotated() -> _Bumps:
        turn = jax.random.orthogonal(key, 8)
        return _Bumps(wave, 8, show=lambda x, t: (turn * x[None]).sum(1))

    decoy: dict[str, Any] = {"heights": (1.0, 0.5), "widths": (0.1, 0.4)}
    return {
        "sine": sine(),
        "two": lambda: _Bumps(lambda x, t: [0.3 + 0.5 * x**2, -0.3 - 0.5 * x**2]),
        "step": lambda: _Bumps(lambda x, t: 0.7 * jnp.sign(x)),
        "arm": lambda: _Bumps(lambda x, t: [0.6 + 0.2 * x[0], 0.45 * x[1]], 2, 2, effect=_hand),
        "lin8": lambda: linear(8, 2),
        "switch": lambda: _Bumps(lambda x, t: jnp.where(t < 0.5, 1, -1) * wave(x, t)),
        "decep": lambda: _Bumps(lambda x, t: [0.8 + 0.2 * x, -0.6 + 0.2 * x], **decoy),
        "decep2": lambda: _Bumps(lambda x, t: [1.2 - 0.2 * x, 0.2 + 0 * x], **decoy),
        "noisy": paying(lambda key, score, t: jax.random.bernoulli(key, score)),
        "neg": sine(pay=lambda key, score, gap, x, t: -gap),
        "sine3": lambda: _Bumps(lambda x, t: 0.8 * wave(3 * x, t)),
        "surf": lambda: _Bumps(lambda x, t: jnp.sin(2 * x[0]) * jnp.cos(2 * x[1]), 3),
        "hetero": sine(pay=lambda key, score, gap, x, t: score + 2 * x[0]),
        "distr": sine(dx=8),
        "negaff": sine(pay=lambda key, score, gap, x, t: 100 - 1000 * gap),
        "two2": lambda: _Bumps(lambda x, t: [1.05 + 0.2 * x, 0.35 + 0.2 * x]),
        "tworand": lambda: scattered(0.5),
        "three": lambda: _Bumps(lambda x, t: jnp.array([-0.9, 0, 0.9]) + 0.2 * x),
        "decoy": lambda: scattered(0.8, **decoy),
        "outlier": paying(outlier),
        "spike": paying(lambda key, score, t: score + 1e6 * at(t, 200)),
        "spike10": paying(lambda key, score, t: score + 1e6 * at(t, 10)),
        "xspike": sine(show=lambda x, t: jnp.where(at(t, 200), 1e6, x)),
        "burst": paying(lambda key, score, t: score - 1e6 * ((t >= 0.25) & (t < 0.255))),
        "student": paying(student),
        "flat": paying(lambda key, score, t: jnp.where(t < 0.1, 0.3, score)),
        "sparse": sine(pay=lambda key, score, gap, x, t: gap < 0.05**2),
        "nostim": lambda: _Bumps(lambda x, t: BOUND, show=lambda x, t: jnp.full(1, 3.3)),
        "redundant": sine(show=lambda x, t: jnp.concatenate([x, 2 * x + 1, jnp.full(1, 3.3)])),
        "wake": sine(place=lambda x, t: jnp.where(t < 0.1, 0, x)),
        "shift": sine(show=lambda x, t: x + 4 * (t >= 0.5)),
        "recur": lambda: _Bumps(lambda x, t: jnp.where(t % 0.5 < 0.25, 1, -1) * wave(x, t)),
        "drift": lambda: _Bumps(lambda x, t: wave(x + 2 * t, t)),
        "louder": paying(lambda key, score, t: score * jnp.where(t < 0.25, 1, 1e3)),
        "quieter": paying(lambda key, score, t: score * jnp.where(t < 0.05, 1, 1e-3)),
        "sweep": sine(place=lambda x, t: jnp.abs(20 * t % 4 - 2)[None] - 1),
        "sorted": sine(place=lambda x, t: 2 * t[None] - 1),
        "lin6": lambda: linear(8, 6),
        "big": lambda: linear(32, 6),
        "bent": lambda: linear(8, 2, lambda y: jnp.tanh(2 * y), pay=lambda key, score, gap, x, t: -gap),
        "rotated": rotated,
        "lookup": lookup,
    }


def make(name: str, key: PRNGKeyArray, horizon: int) -> Bandit:
    """One of `NAMES`. `key` draws its constants, and its changes are timed by `horizon`."""
    constants_key, exam_key = jax.random.split(key)
    if name == "jackpot":
        return _jackpot(exam_key, horizon)
    bandit = _catalogue(constants_key, horizon)[name]().bandit(exam_key, horizon)
    if name == "arm":  # one bump, reached with the elbow on either side
        return dataclasses.replace(bandit, solution=lambda hidden, angles: (angles[1] > 0).astype(jnp.int32))
    if name == "sparse":
        hit = functools.partial(bandit.task.reward, key)
        return dataclasses.replace(bandit, task=bandit.task.replace(score=hit))
    return bandit


def _jackpot(key: PRNGKeyArray, horizon: int) -> Bandit:
    """Positive responses pay 100 one time in a hundred, and the others always pay 0.5."""
    bandit = _Bumps(lambda x, t: 0.0).bandit(key, horizon)
    task = bandit.task.replace(
        reward=lambda key, hidden, y: jnp.where(y[0] > 0, 100.0 * jax.random.bernoulli(key, 0.01), 0.5),
        score=lambda hidden, y: jnp.where(y[0] > 0, 1.0, 0.5).astype(float),
    )
    return dataclasses.replace(bandit, task=task)


NAMES = (*_catalogue(None, 1), "jackpot")  # type: ignore[arg-type]
