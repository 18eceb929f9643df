"""SAC and PPO from rejax, on any `Environment`, tuned for each task."""

import dataclasses
import functools
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from experiments._report import interval
from experiments._search import Ladder, climb
from jaxrl_tree.core import checks
from jaxrl_tree.core.pytree import select
from jaxrl_tree.episodes import Environment

Curve = np.ndarray  # rows of steps, seconds of learning, and the mean greedy return
Policy = Callable[[Array], Array]

LADDERS = {
    "learning_rate": Ladder.around(3e-3, 3),
    "gamma": Ladder((0.9, 0.95, 0.98, 0.99, 0.995, 0.998), 0.98),
}
_SETTINGS: dict[str, dict[str, Any]] = {
    "SAC": {"num_envs": 1, "batch_size": 128, "fill_buffer": 1000, "polyak": 0.99, "buffer_size": 100_000},
    "PPO": {
        "num_envs": 10,
        "num_steps": 100,
        "num_minibatches": 5,
        "num_epochs": 10,
        "ent_coef": 0.0,
        "normalize_rewards": True,
        "max_grad_norm": 0.5,
    },
}


@dataclasses.dataclass(frozen=True, eq=False)
class _Adapter:
    """gymnax's earlier interface, which rejax needs. It knows no time limit apart from a termination."""

    environment: Environment
    on_host: bool

    def __deepcopy__(self, memo: Any) -> "_Adapter":
        return self

    default_params = None

    def action_space(self, _: Any) -> Any:
        low, high = self.environment.low, self.environment.high
        return checks.optional("gymnax", "peers").environments.spaces.Box(low, high, low.shape)

    def observation_space(self, _: Any) -> Any:
        return jax.eval_shape(self.environment.begin, jax.random.key(0))[1]

    def reset(self, key: PRNGKeyArray, _: Any) -> tuple[Array, Any]:
        world, observation = self.environment.begin(key)
        return observation, (world, jnp.int32(0))

    def step(self, key: PRNGKeyArray, state: Any, action: Array, _: Any) -> tuple[Any, ...]:
        keys, inner = jax.random.split(key), self.environment
        world, observation, reward, terminated = inner.advance(
            keys[0], state[0], jnp.clip(action, inner.low, inner.high)
        )
        if self.on_host:
            return observation, (world, state[1]), reward, terminated, {}
        done = terminated | (state[1] + 1 >= inner.max_steps)
        return (
            *select(done, self.reset(keys[1], None), (observation, (world, state[1] + 1))),
            reward,
            done,
            {},
        )


@dataclasses.dataclass(frozen=True, eq=False)
class Peer:
    """One of the two. `make(data)` gives the environment of a seed, and `judge(policy, data)` its score."""

    name: str
    make: Callable[[Any], Environment]
    judge: Callable[..., Any]
    on_host: bool = False  # the environment resets itself, and `judge(policy)` runs outside `jit`

    def _algorithm(self, data: Any, settings: dict[str, Any]) -> Any:
        kind = getattr(checks.optional("rejax", "peers"), self.name)
        return kind.create(
            env=_Adapter(self.make(data), self.on_host), normalize_observations=True, **_SETTINGS[self.name]
        ).replace(**settings)

    @functools.partial(jax.jit, static_argnums=0)
    def _start(self, key: PRNGKeyArray, data: Any) -> Any:
        return _fields(self._algorithm(data, {}).init_state(key))

    @functools.partial(jax.jit, static_argnums=0)
    def _advance(self, arrays: Any, data: Any, settings: dict[str, Any], steps: int) -> Any:
        algorithm = self._algorithm(data, settings)
        state = _state(algorithm, arrays)
        return _fields(
            jax.lax.while_loop(lambda state: state.global_step < steps, algorithm.train_iteration, state)
        )

    @functools.partial(jax.jit, static_argnums=0)
    def _score(self, arrays: Any, data: Any) -> Array:
        return self.judge(functools.partial(self._greedy, arrays, data), data)

    @functools.partial(jax.jit, static_argnums=0)
    def _greedy(self, arrays: Any, data: Any, observation: Array) -> Array:
        algorithm = self._algorithm(data, {})
        state, actor = _state(algorithm, arrays), algorithm.actor
        seen = algorithm.normalize_obs(state.obs_rms_state, observation)[None]
        middle = actor.apply(state.actor_ts.params, seen, method="_action_dist").mean()[0]
        return actor.action_loc + actor.action_scale * jnp.tanh(middle) if self.name == "SAC" else middle

    def curve(self, key: PRNGKeyArray, data: Any, marks: list[int], **settings: float) -> Curve:
        """Learn until each of the marks, and score."""
        return timed(
            self._start(key, data),
            lambda arrays, _, steps: self._advance(arrays, data, settings, steps),
            lambda arrays: (
                self.judge(functools.partial(self._greedy, arrays, data))
                if self.on_host
                else self._score(arrays, data)
            ),
            marks,
        )

    def tuned(self, data: Any, marks: list[int]) -> dict[str, float]:
        """The settings with the best mean score along the curve of a tuning seed."""

        def score(**settings: float) -> float:
            return np.nan_to_num(
                self.curve(jax.random.key(0), data, marks, **settings)[:, 2].mean(), nan=-np.inf
            )

        return climb(score, LADDERS)


def _fields(state: Any) -> list[Array]:
    """rejax makes a new class for every state, so only its arrays pass between programs."""
    return jax.tree.leaves(state)


def _state(algorithm: Any, arrays: list[Array]) -> Any:
    return jax.tree.unflatten(jax.tree.structure(algorithm.init_state(jax.random.key(0))), arrays)


def mean_return(environment: Environment, policy: Policy, episodes: int) -> Array:
    """Over the same starts for every method."""

    def play(key: PRNGKeyArray) -> Array:
        def step(carry: tuple, key: PRNGKeyArray) -> tuple[tuple, Array]:
            action = jnp.clip(policy(carry[1]), environment.low, environment.high)
            *new, reward, terminated = environment.advance(key, carry[0], action)
            return (*new, carry[2] | terminated), jnp.where(carry[2], 0, reward)

        assert environment.max_steps is not None
        keys = jax.random.split(key, environment.max_steps + 1)
        return jax.lax.scan(step, (*environment.begin(keys[0]), jnp.asarray(False)), keys[1:])[1].sum()

    return jax.vmap(play)(jax.random.split(jax.random.key(10**6), episodes)).mean()


def timed(
    state: Any, advance: Callable[[Any, int, int], Any], score: Callable[[Any], Any], marks: list[int]
) -> Curve:
    """`advance(state, from, to)` between the marks. The scoring is not timed, and compilation is."""
    rows, spent = [], 0.0
    for before, steps in zip([0, *marks], marks, strict=False):
        start = time.process_time()
        state = jax.block_until_ready(advance(state, before, steps))
        spent += time.process_time() - start
        rows.append((steps, spent, float(score(state))))
    return np.array(rows)


def summary(curves: list[Curve], goal: float) -> dict[str, Any]:
    """Of seeds that ran after a first, which paid for compilation."""
    steps, seconds, scores = np.moveaxis(np.array(curves), -1, 0)
    met = scores >= goal
    first = [np.median(np.where(met, each, np.inf).min(1)) for each in (steps, seconds)]
    return {
        "reached": f"{met.any(1).sum()} of {len(met)}",
        "kept": met[:, -1].sum(),
        "steps to goal": first[0],
        "seconds to goal": first[1],
        "final, median": np.median(scores[:, -1]),
        "mean": interval(scores[:, -1], 2) if len(met) > 1 else None,
        "worst": scores[:, -1].min(),
        "seconds in all": np.median(seconds[:, -1]),
    }
