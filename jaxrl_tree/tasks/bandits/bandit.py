"""A contextual bandit with a known answer, and its exam."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxrl_tree.tree import Task

BOUND = 1.5
Policy = Callable[[PRNGKeyArray, Float[Array, " dx"]], Float[Array, " dy"]]


@dataclasses.dataclass(frozen=True)
class Bandit:
    """A task, with what is needed to set up a learner for it and to examine that learner.

    Attributes:
        task: for `tree.run`; it has a `score`.
        stimulus_dim, low, high: for `tree.Config.create`.
        exam: `i -> (stimulus, hidden)` for i below `exam_size`: cases from the whole range, held out.
        solution: `(hidden, response) -> which of several equal solutions` the response is nearest.
        steps: the length of a run in the published results.
    """

    task: Task
    stimulus_dim: int
    low: tuple[float, ...]
    high: tuple[float, ...]
    exam: Callable[[Int[Array, ""]], tuple[Array, Any]]
    exam_size: int = 1000
    solution: Callable[[Any, Array], Int[Array, ""]] = lambda hidden, response: jnp.int32(0)
    steps: int = 20_000

    def score(self, hidden: Any, response: Array) -> Array:
        """The task's score, which a bandit always has."""
        assert self.task.score is not None
        return jnp.asarray(self.task.score(hidden, response))

    def examine(self, respond: Callable[[Array], Array]) -> Float[Array, ""]:
        """The mean score of `respond(stimulus)` on the exam."""
        stimuli, hidden = jax.vmap(self.exam)(jnp.arange(self.exam_size))
        return jnp.mean(jax.vmap(self.score)(hidden, jax.vmap(respond)(stimuli)))

    def solutions_kept(self, key: PRNGKeyArray, policy: Policy) -> Float[Array, ""]:
        """How many solutions get at least 5 of 50 draws with a score above 0.5: the mean over 100 stimuli."""

        def hit(key: PRNGKeyArray, case: Array) -> Array:
            stimulus, hidden = self.exam(case)
            response = policy(key, stimulus)
            return (self.score(hidden, response) > 0.5) & (self.solution(hidden, response) == jnp.arange(3))

        hits = jax.vmap(jax.vmap(hit, (0, None)))(jax.random.split(key, (100, 50)), jnp.arange(100))
        return (hits.sum(1) >= 5).sum(1).mean()
