"""Act and learn, one decision at a time, in the user's units."""

import jax
import jax.numpy as jnp
from jax.scipy import special
from jaxtyping import Array, ArrayLike, Bool, Float, PRNGKeyArray

from jaxrl_tree.core import checks, loop
from jaxrl_tree.core.pytree import Struct, all_finite, take
from jaxrl_tree.core.values import Precise
from jaxrl_tree.tree import units
from jaxrl_tree.tree.config import Config
from jaxrl_tree.tree.driver import Candidates, Driver, Visit, calibrate, driver
from jaxrl_tree.tree.rule import Trial
from jaxrl_tree.tree.state import State, public

Vector = ArrayLike | list[float] | tuple[float, ...] | Precise

_STALE = 0.5  # a decision that counts for less than this is reported as stale
_WEIGHTLESS = 1e-12  # and one that counts for less than this teaches nothing


class Decision(Struct):
    """A response, with what is needed to learn from its reward at any later time.

    Attributes:
        stimulus: as given.
        response: within the bounds.
        raw: the draw before clipping.
        log_prob: the log density of `raw` when it was drawn.
        remainder: what rounding took off the stimulus.
    """

    stimulus: Float[Array, "*batch dx"]
    response: Float[Array, "*batch dy"]
    raw: Float[Array, "*batch dy"]
    log_prob: Float[Array, "*batch"]
    remainder: Float[Array, "*batch dx"] | None = None


class Info(Struct):
    """What one reward did.

    Attributes:
        grew: a leaf was split.
        pruned: a subtree was dropped, or two leaves were merged.
        full: there is no room to grow.
        stale: the tree is now less than half as likely to make this decision, so it counted for less.
        skipped: the reward or the whole stimulus was not finite, and nothing was learned.
    """

    grew: Bool[Array, ""]
    pruned: Bool[Array, ""]
    full: Bool[Array, ""]
    stale: Bool[Array, ""]
    skipped: Bool[Array, ""]


def prepare(config: Config, state: State, stimulus: Vector) -> tuple[Array, Array]:
    """The checked stimulus: measured from the state's origin, and in standard units."""
    relative = state.stimuli.relative(checks.precise("stimulus", stimulus, (config.stimulus_dim,)))
    return relative, units.standard_stimulus(state.stimuli, relative)


def reader(config: Config, depth: int | None) -> Driver:
    """The driver that reads the tree at a chosen resolution, or whole."""
    return driver(config.rule, None if depth is None else checks.integer("depth", depth, 0))


def explain(state: State, candidates: Candidates, raw: Float[Array, " dy"]) -> tuple[Array, Array]:
    """Each candidate's weighted log density at `raw`, in the user's units, and the noise that gives it."""
    noise = candidates.response.whiten(state.responses.standardise(raw)[None])
    density = candidates.response.log_prob_whitened(noise) - jnp.log(state.responses.spread).sum()
    return jnp.where(candidates.log_weight > -jnp.inf, candidates.log_weight + density, -jnp.inf), noise


@public("stimulus")
def act(config: Config, state: State, key: PRNGKeyArray, stimulus: Vector) -> Decision:
    """Draw a response. A coordinate of the stimulus that is not finite is missing, and reads as average."""
    given = checks.precise("stimulus", stimulus, (config.stimulus_dim,))
    x = prepare(config, state, given)[1]
    drive = driver(config.rule)
    visit, y, _, _ = drive.respond(state.nodes, x, key)
    raw = state.responses.restore(y)
    density = special.logsumexp(explain(state, drive.candidates(state.nodes, x, visit), raw)[0])
    return Decision(given.value, config.clip(raw), raw, density, given.remainder)


@public("stimulus", static=("depth",))
def greedy(
    config: Config, state: State, stimulus: Vector, *, depth: int | None = None
) -> Float[Array, " dy"]:
    """The response without exploration. With `depth`, that of the tree cut there: 0 is the root alone."""
    policy = reader(config, depth).visit(state.nodes, prepare(config, state, stimulus)[1]).policy
    y = take(policy.responses.mean, policy.best)
    return config.clip(state.responses.restore(y))


@public("decision", "reward")
def update(
    config: Config, state: State, key: PRNGKeyArray, decision: Decision, reward: ArrayLike | Precise
) -> tuple[State, Info]:
    """Learn from a decision's reward. Rewards may come late, in any order, or never.

    The decision is credited to a Gaussian of the tree as it is now, drawn from P(Gaussian | stimulus, raw),
    and weighted by min(1, its density now / its density then).
    """
    given = checks.precise("decision.stimulus", decision.stimulus, (config.stimulus_dim,))
    if decision.remainder is not None:
        rest = checks.array("decision.remainder", decision.remainder, (config.stimulus_dim,))
        given = Precise(given.value, given.remainder + rest)
    stimulus, x = prepare(config, state, given)
    raw = checks.array("decision.raw", decision.raw, (config.response_dim,))
    then = checks.array("decision.log_prob", decision.log_prob, ())

    credit_key, learn_key = jax.random.split(key)
    drive = driver(config.rule)
    visit = drive.visit(state.nodes, x)
    candidates = drive.candidates(state.nodes, x, visit)
    densities, noises = explain(state, candidates, raw)
    culprit = jax.random.categorical(credit_key, densities)
    node, expert, noise = take((candidates.node, candidates.expert, noises), culprit)
    weight = jnp.exp(jnp.minimum(special.logsumexp(densities) - then, 0))
    visit, trial = drive.revisit(state.nodes, x, visit, node), Trial(x, expert, noise, jnp.zeros(()), weight)
    return learn(config, state, learn_key, stimulus, visit, trial, reward, all_finite((raw, then)))


def learn(
    config: Config,
    state: State,
    key: PRNGKeyArray,
    stimulus: Float[Array, " dx"],
    visit: Visit,
    trial: Trial,
    reward: ArrayLike | Precise,
    sound: Bool[ArrayLike, ""] = True,
) -> tuple[State, Info]:
    """Give a trial its reward in standard units, and hand it to the driver. Keep the units and counters."""
    earned = state.rewards.relative(jax.tree.map(jnp.atleast_1d, checks.precise("reward", reward, ())))
    counted = state.step < loop.MAX_STEPS
    valid = jnp.isfinite(earned[0]) & jnp.isfinite(stimulus).any() & counted & sound
    ready = valid & ~state.rewards.waiting & (trial.weight > _WEIGHTLESS)
    standard = trial.replace(reward=units.scores(state.rewards, earned)[0])
    nodes, events = driver(config.rule).learn(state.nodes, key, visit, standard, ready)
    rewards = calibrate(state.rewards, earned, valid, units.measure_rewards)
    state = state.replace(
        nodes=nodes,
        stimuli=calibrate(state.stimuli, stimulus, valid, units.measure_stimuli),
        rewards=rewards.forget(events.recalibrate),
        step=state.step + counted,
        skipped=state.skipped + ~valid,
    )
    stale = valid & ~(trial.weight >= _STALE)
    return state, Info(events.grew, events.pruned, nodes.branches.spare == 0, stale, ~valid)
