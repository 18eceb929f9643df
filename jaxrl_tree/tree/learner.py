"""Act and learn, one decision at a time, in the user's units."""

import functools

import jax
import jax.numpy as jnp
from jax.scipy import special
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray

from jaxrl_tree.core import checks
from jaxrl_tree.core.calibration import Calibrator
from jaxrl_tree.core.pytree import Struct, all_finite, static, take
from jaxrl_tree.tree import units
from jaxrl_tree.tree.config import Config
from jaxrl_tree.tree.driver import Candidates, Driver, Nodes, Visit, calibrate, driver
from jaxrl_tree.tree.rule import Trial

Vector = ArrayLike | list[float] | tuple[float, ...]

_STALE = 0.5  # a decision that counts for less than this is reported as stale
_WEIGHTLESS = 1e-12  # and one that counts for less than this teaches nothing


class State(Struct):
    """Everything a tree has learned.

    Attributes:
        nodes: the tree itself, in standard units.
        stimuli: the stimuli's units.
        rewards: the rewards' units. Learning starts once they are known.
        step: rewards received, skipped ones included.
        skipped: how many were ignored because a value was not finite.
        depth: that of the config.
    """

    nodes: Nodes
    stimuli: Calibrator
    rewards: Calibrator
    step: Int[Array, ""]
    skipped: Int[Array, ""]
    depth: int = static()

    @property
    def leaves(self) -> Int[Array, ""]:
        """The size of the tree."""
        return self.nodes.branches.links.fields.leaves[..., 0]


class Decision(Struct):
    """A response, with what is needed to learn from its reward at any later time.

    Attributes:
        stimulus: as given.
        response: within the bounds.
        raw: the draw before clipping.
        log_prob: the log density of `raw` when it was drawn.
    """

    stimulus: Float[Array, "*batch dx"]
    response: Float[Array, "*batch dy"]
    raw: Float[Array, "*batch dy"]
    log_prob: Float[Array, "*batch"]


class Info(Struct):
    """What one reward did.

    Attributes:
        grew: a leaf was split.
        pruned: a subtree was dropped, or two leaves were merged.
        full: there is no room to grow.
        stale: the tree is now less than half as likely to make this decision, so it counted for less.
        skipped: a value was not finite, and nothing was learned.
    """

    grew: Bool[Array, ""]
    pruned: Bool[Array, ""]
    full: Bool[Array, ""]
    stale: Bool[Array, ""]
    skipped: Bool[Array, ""]


@jax.jit
def init(config: Config) -> State:
    """A lone root that knows nothing."""
    nodes = driver(config.rule).init(config.stimulus_dim, config.response_dim, config.depth)
    zero = jnp.zeros((), jnp.int32)
    return State(nodes, Calibrator.blank(config.stimulus_dim), Calibrator.blank(1), zero, zero, config.depth)


def check_state(config: Config, state: State) -> None:
    """Refuse a state made for another config, or a batch of states."""
    if (given := _describe(state)) != (expected := _describe(jax.eval_shape(init, config))):
        raise ValueError(f"state is {given}, but config needs {expected}; use vmap for many states")


def _describe(state: State) -> str:
    if not isinstance(state, State):
        return f"a {type(state).__name__}"
    rows = state.nodes.rows
    kind = type(rows.record.node).__name__
    return (
        f"a tree of {kind} of depth {state.depth}, with stimuli of shape {state.stimuli.centre.shape} "
        f"and rows of shape {' and '.join(str(array.shape) for array in rows.arrays.values())}"
    )


def prepare(config: Config, state: State, stimulus: Vector) -> tuple[Array, Array]:
    """The checked stimulus, in the user's units and in standard ones."""
    check_state(config, state)
    stimulus = checks.array("stimulus", stimulus, (config.stimulus_dim,))
    return stimulus, units.standard_stimulus(state.stimuli, stimulus)


def reader(config: Config, depth: int | None) -> Driver:
    """The driver that reads the tree at a chosen resolution, or whole."""
    return driver(config.rule, None if depth is None else checks.integer("depth", depth, 0))


def explain(config: Config, candidates: Candidates, raw: Float[Array, " dy"]) -> tuple[Array, Array]:
    """Each candidate's weighted log density at `raw`, in the user's units, and the noise that gives it."""
    noise = candidates.response.whiten(units.standard_response(config, raw)[None])
    density = candidates.response.log_prob_whitened(noise) - jnp.log(units.half_width(config)).sum()
    return jnp.where(candidates.log_weight > -jnp.inf, candidates.log_weight + density, -jnp.inf), noise


@jax.jit
def act(config: Config, state: State, key: PRNGKeyArray, stimulus: Vector) -> Decision:
    """Draw a response. It is within the bounds even if the stimulus is not finite; `update` skips those."""
    stimulus, x = prepare(config, state, stimulus)
    drive = driver(config.rule)
    visit, y, _, _ = drive.respond(state.nodes, x, key)
    raw = units.user_response(config, y)
    density = special.logsumexp(explain(config, drive.candidates(state.nodes, x, visit), raw)[0])
    return Decision(stimulus, jnp.clip(raw, config.low, config.high), raw, density)


@functools.partial(jax.jit, static_argnames="depth")
def greedy(
    config: Config, state: State, stimulus: Vector, *, depth: int | None = None
) -> Float[Array, " dy"]:
    """The response without exploration. With `depth`, that of the tree cut there: 0 is the root alone."""
    policy = reader(config, depth).visit(state.nodes, prepare(config, state, stimulus)[1]).policy
    y = take(policy.responses.mean, policy.best)
    return jnp.clip(units.user_response(config, y), config.low, config.high)


@jax.jit
def update(
    config: Config, state: State, key: PRNGKeyArray, decision: Decision, reward: ArrayLike
) -> tuple[State, Info]:
    """Learn from a decision's reward. Rewards may come late, in any order, or never.

    The decision is credited to a Gaussian of the tree as it is now, drawn from P(Gaussian | stimulus, raw),
    and weighted by min(1, its density now / its density then).
    """
    stimulus, x = prepare(config, state, decision.stimulus)
    raw = checks.array("decision.raw", decision.raw, (config.response_dim,))
    then = checks.array("decision.log_prob", decision.log_prob, ())
    reward = checks.array("reward", reward, ())
    valid = all_finite((stimulus, raw, then, reward))

    credit_key, learn_key = jax.random.split(key)
    drive = driver(config.rule)
    visit = drive.visit(state.nodes, x)
    candidates = drive.candidates(state.nodes, x, visit)
    densities, noises = explain(config, candidates, raw)
    culprit = jax.random.categorical(credit_key, densities)
    node, expert, noise = take((candidates.node, candidates.expert, noises), culprit)
    weight = jnp.exp(jnp.minimum(special.logsumexp(densities) - then, 0))
    visit, trial = drive.revisit(state.nodes, x, visit, node), Trial(x, expert, noise, reward, weight)
    return learn(config, state, learn_key, stimulus, visit, trial, valid)


def learn(
    config: Config,
    state: State,
    key: PRNGKeyArray,
    stimulus: Float[Array, " dx"],
    visit: Visit,
    trial: Trial,
    valid: Bool[Array, ""],
) -> tuple[State, Info]:
    """Hand a trial, with its reward still in the user's units, to the driver. Keep the units and counters."""
    ready = valid & ~state.rewards.waiting & (trial.weight > _WEIGHTLESS)
    standard = trial.replace(reward=units.scores(state.rewards, trial.reward[None])[0])
    nodes, events = driver(config.rule).learn(state.nodes, key, visit, standard, ready)
    rewards = calibrate(state.rewards, trial.reward[None], valid, units.measure_rewards)
    state = state.replace(
        nodes=nodes,
        stimuli=calibrate(state.stimuli, stimulus, valid, units.measure_stimuli),
        rewards=rewards.forget(events.recalibrate),
        step=state.step + 1,
        skipped=state.skipped + ~valid,
    )
    stale = valid & ~(trial.weight >= _STALE)
    return state, Info(events.grew, events.pruned, nodes.branches.spare == 0, stale, ~valid)
