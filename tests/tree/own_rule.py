"""A user's rule: each leaf is one Gaussian that follows its better responses, and splits with age."""

import jax
import jax.numpy as jnp

from jaxrl_tree.core import linalg
from jaxrl_tree.core.gaussian import Gaussian
from jaxrl_tree.core.pytree import Struct
from jaxrl_tree.tree.rule import STIMULUS_SD, Components, GatedRule, Lesson, Policy


class Node(Struct):
    stimulus: Gaussian
    response: jax.Array
    baseline: jax.Array
    trials: jax.Array


class HillClimber(GatedRule):
    rate: float = 0.1
    noise: float = 0.15

    def root(self, dx, dy):
        return None, Node(Gaussian(jnp.zeros(dx), STIMULUS_SD * jnp.eye(dx)), jnp.zeros(dy), 0.0, 0.0)

    def policy(self, shared, node, x):
        responses = Gaussian(node.response[None], self.noise * jnp.eye(len(node.response))[None])
        return Policy(shares=jnp.ones(1), responses=responses, best=0)

    def learn(self, shared, node, place, policy, trial):
        advantage = trial.weight * jnp.tanh(trial.reward - node.baseline)
        node = node.replace(
            response=jnp.clip(node.response + self.rate * advantage * self.noise * trial.noise, -1, 1),
            baseline=node.baseline + self.rate * advantage,
            trials=node.trials + 1,
        )
        return shared, node, Lesson(review=node.trials >= 100)

    def review(self, shared, node, place, trial):
        return node, True

    def split(self, shared, node):
        axis = jnp.argmax(linalg.diagonal(node.stimulus.covariance)) == jnp.arange(len(node.stimulus.mean))
        halves = node.stimulus.split(axis.astype(float))
        gate = jnp.append(axis, -(axis * node.stimulus.mean).sum())
        return gate, jax.vmap(lambda half: node.replace(stimulus=half, trials=0.0))(halves)

    def components(self, shared, node):
        factor = jax.scipy.linalg.block_diag(node.stimulus.factor, self.noise * jnp.eye(len(node.response)))
        joint = Gaussian(jnp.append(node.stimulus.mean, node.response)[None], factor[None])
        return Components(joint, shares=jnp.ones(1), mass=linalg.diagonal(node.stimulus.factor).prod())
