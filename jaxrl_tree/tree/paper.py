"""The rule of Landelius and Knutsson: reward is probability mass. Equation numbers are theirs."""

import jax
import jax.numpy as jnp
from jax.scipy import special
from jaxtyping import Array, Float, PRNGKeyArray

from jaxrl_tree.core.gaussian import Gaussian
from jaxrl_tree.core.pytree import Struct, select
from jaxrl_tree.core.xla import masked
from jaxrl_tree.core.xla.masked import read, write
from jaxrl_tree.tree.branches import Branches, Flag, Index
from jaxrl_tree.tree.rule import (
    STIMULUS_SD,
    Candidates,
    Choice,
    Events,
    Nodes,
    Response,
    Rule,
    Scalar,
    Stimulus,
)

_WINDOW = 100  # responses that a node's performance remembers
_INHERITED = 10  # how many of them a new child starts with
_SCALE_WINDOW = 300
_TINY = 1e-30


class Performance(Struct):
    """The count, mean and variance of recent rewards."""

    count: Float[Array, "*batch"]
    mean: Float[Array, "*batch"]
    variance: Float[Array, "*batch"]

    def record(self, reward: Scalar, weight: Scalar, window: int) -> "Performance":
        """After one more reward."""
        count = jnp.minimum(self.count + weight, window)
        rate, step = weight / jnp.maximum(count, _TINY), reward - self.mean
        return Performance(count, self.mean + rate * step, (1 - rate) * (self.variance + rate * step**2))


def student_cdf(t: Array, freedom: Array) -> Array:
    """Student's distribution, through a normalising transform: within 0.004 from 4 degrees of freedom."""
    t, freedom = jnp.clip(t, -1e6, 1e6), jnp.maximum(freedom, 1)
    return special.ndtr(jnp.sign(t) * jnp.sqrt((freedom - 0.5) * jnp.log1p(t**2 / freedom)))


def superior(a: Performance, b: Performance, margin: Array | float) -> Array:
    """P[mu_a - mu_b > margin] of eq. 7-9."""
    error = jnp.sqrt(a.variance / jnp.maximum(a.count, 1) + b.variance / jnp.maximum(b.count, 1))
    return student_cdf((a.mean - b.mean - margin) / (error + 1e-12), a.count + b.count)


class Account(Struct):
    """What a node has earned.

    Attributes:
        alpha: its coefficient beside its sibling (eq. 4).
        mass: the probability mass behind its Gaussian.
        performance: of its own responses.
        age: its responses since it was last compared with its father.
    """

    alpha: Float[Array, "*nodes"]
    mass: Float[Array, "*nodes"]
    performance: Performance
    age: Float[Array, "*nodes"]


class PaperNodes(Nodes):
    """One Gaussian to a node.

    Attributes:
        accounts: per node.
        overall: the performance of the whole tree, whose deviation is the unit of the margins.
        worst, best: the recent rewards that carry a mass of 0 and of 1.
    """

    accounts: Account
    overall: Performance
    worst: Scalar
    best: Scalar


class PaperRule(Rule[PaperNodes]):
    """See `Config.paper` for the settings."""

    forgetting: Scalar
    period: Scalar
    halt_margin: Scalar
    prune_margin: Scalar
    min_noise: Scalar

    def init(self, dx: int, dy: int, depth: int) -> PaperNodes:
        branches = Branches.root(depth)
        broad = jnp.diag(jnp.concatenate([jnp.full(dx, STIMULUS_SD), jnp.full(dy, 0.5)]))
        size, zero, one = len(branches.child), jnp.zeros(()), jnp.ones(())
        root = (
            Gaussian(jnp.zeros((1, dx + dy)), broad[None]),
            Account(one, 10 * one, Performance(zero, zero, zero), zero),
        )
        joint, accounts = jax.tree.map(lambda x: jnp.broadcast_to(x, (size, *x.shape)), root)
        return PaperNodes(branches, joint, accounts, Performance(one, zero, one), zero, one)

    def _halt(self, nodes: PaperNodes, father: Performance, child: Performance) -> Array:
        """P_h of eq. 8."""
        return superior(father, child, self.halt_margin * jnp.sqrt(nodes.overall.variance))

    def _descend(self, nodes: PaperNodes, key: PRNGKeyArray | None, x: Stimulus) -> Index:
        """The stochastic traversal of section 3; without a key, the likelier way at every fork."""

        def step(at: tuple[Index, Flag]) -> tuple[Index, Flag]:
            father, going = at
            dice = (
                jnp.full(2, 0.5) if key is None else jax.random.uniform(jax.random.fold_in(key, father), (2,))
            )
            child = _pick_child(nodes, father, x, dice[0])
            performance = nodes.accounts.performance
            going &= dice[1] >= self._halt(nodes, read(performance, father), read(performance, child))
            return jnp.where(going, child, father), going & (read(nodes.branches.child, child) > 0)

        start = jnp.int32(0), nodes.branches.child[0] > 0
        return masked.walk(lambda at: at[1], step, start, nodes.branches.max_level)[0]

    def respond(self, nodes: PaperNodes, key: PRNGKeyArray, x: Stimulus) -> tuple[Response, Choice]:
        """Eq. 6: draw a node, and then from its conditional."""
        path_key, noise_key = jax.random.split(key)
        node = self._descend(nodes, path_key, x)
        response = _conditional(read(nodes.joint, node, 0), x)
        noise = jax.random.normal(noise_key, response.mean.shape)
        return response.sample(noise), Choice(node, jnp.int32(0), noise)

    def best(self, nodes: PaperNodes, x: Stimulus) -> Response:
        return _conditional(read(nodes.joint, self._descend(nodes, None, x), 0), x).mean

    def candidates(self, nodes: PaperNodes, x: Stimulus) -> Candidates:
        """Eq. 5 with halting: a node responds if the traversal reaches it and goes no further."""
        branches, rows = nodes.branches, jnp.arange(len(nodes.branches.child), dtype=jnp.int32)
        joint = jax.tree.map(lambda leaf: leaf[:, 0], nodes.joint)
        picked = _log_shares(branches, _log_coefficient(joint, nodes.accounts.alpha, x))
        own = nodes.accounts.performance
        halt = self._halt(nodes, jax.tree.map(lambda leaf: leaf[branches.parent], own), own)
        reach = branches.sum_down(jnp.where(rows == 0, 0, picked + jnp.log1p(-halt)))
        turned_back, left = picked + jnp.log(halt), branches.child
        stop = jnp.where(left == 0, 0, jnp.logaddexp(turned_back[left], turned_back[left + 1]))
        log_weight = jnp.where(branches.live(), reach + stop, -jnp.inf)
        return Candidates(log_weight, _conditional(joint, x), rows, jnp.zeros_like(rows))

    def masses(self, nodes: PaperNodes) -> Float[Array, "nodes slots"]:
        shares = _log_shares(nodes.branches, jnp.log(nodes.accounts.alpha + _TINY)).at[0].set(0)
        return jnp.where(nodes.branches.tips(), jnp.exp(nodes.branches.sum_down(shares)), 0)[:, None]

    def coarsen(self, nodes: PaperNodes, depth: int) -> PaperNodes:
        return nodes.replace(branches=nodes.branches.cut(depth))

    def learn(
        self,
        nodes: PaperNodes,
        key: PRNGKeyArray,
        x: Stimulus,
        choice: Choice,
        reward: Scalar,
        weight: Scalar,
        where: Flag,
    ) -> tuple[PaperNodes, Events]:
        """Section 4: the responder, its ancestors and one path below it take in the decision."""
        node, reward = choice.node, jnp.clip(reward, -1e15, 1e15)
        y = _conditional(read(nodes.joint, node, 0), x).sample(choice.noise)
        decision = jnp.concatenate([x, jnp.clip(y, -1, 1)])
        # Mass cannot be negative, so it is counted from the worst recent reward, wherever zero may lie.
        overall = nodes.overall.record(reward, weight, _SCALE_WINDOW)
        worst = jnp.minimum(reward, nodes.worst + weight * (overall.mean - nodes.worst) / _SCALE_WINDOW)
        best = jnp.maximum(reward, nodes.best + weight * (overall.mean - nodes.best) / _SCALE_WINDOW)
        mass = weight * (reward - worst) / jnp.maximum(best - worst, _TINY)
        account = read(nodes.accounts, node)
        due = where & (account.age + weight >= self.period)
        account = account.replace(
            performance=account.performance.record(reward, weight, _WINDOW),
            age=jnp.where(due, 0, account.age + weight),
        )
        nodes = nodes.replace(
            accounts=write(nodes.accounts, account, node, where=where),
            overall=select(where, overall, nodes.overall),
            worst=jnp.where(where, worst, nodes.worst),
            best=jnp.where(where, best, nodes.best),
        )

        def fit(index: Index, active: Flag, nodes: PaperNodes) -> PaperNodes:
            return self._fit(nodes, index, decision, mass, weight, active)

        def fit_below(at: tuple[Index, Flag, PaperNodes]) -> tuple[Index, Flag, PaperNodes]:
            father, going, nodes = at
            child = _pick_child(
                nodes, father, decision, jax.random.uniform(jax.random.fold_in(key, father + 1))
            )
            return child, going & (read(nodes.branches.child, child) > 0), fit(child, going, nodes)

        nodes = nodes.branches.climb(node, fit, nodes, where)
        start = node, where & (read(nodes.branches.child, node) > 0), nodes
        nodes = masked.walk(lambda at: at[1], fit_below, start, nodes.branches.max_level)[2]

        def compare(carry: tuple[PaperNodes, Events]) -> tuple[PaperNodes, Events]:
            return self._restructure(carry[0], jax.random.fold_in(key, 0), node, due)

        no = jnp.asarray(False)
        return masked.when(due, compare, (nodes, Events(no, no, no)))

    def _fit(
        self, nodes: PaperNodes, node: Index, decision: Array, mass: Scalar, weight: Scalar, where: Flag
    ) -> PaperNodes:
        """Add probability mass at `decision` to one node, forgetting a little of the old."""
        kept, account, sibling = 1 - weight * self.forgetting, read(nodes.accounts, node), _sibling(node)
        account = account.replace(alpha=kept * account.alpha + mass, mass=kept * account.mass + mass)
        share = jnp.minimum(mass / (account.mass + _TINY), 0.99)
        joint = self._floored(read(nodes.joint, node, 0).absorb(decision, share))
        accounts = write(nodes.accounts, account, node, where=where)
        alpha = write(accounts.alpha, kept * read(accounts.alpha, sibling), sibling, where=where & (node > 0))
        return nodes.replace(
            joint=write(nodes.joint, joint, node, 0, where=where), accounts=accounts.replace(alpha=alpha)
        )

    def _floored(self, gaussian: Gaussian) -> Gaussian:
        pivots = jnp.eye(gaussian.mean.shape[-1], dtype=bool)
        return gaussian.replace(
            factor=jnp.where(pivots, jnp.maximum(gaussian.factor, self.min_noise), gaussian.factor)
        )

    def _restructure(
        self, nodes: PaperNodes, key: PRNGKeyArray, node: Index, where: Flag
    ) -> tuple[PaperNodes, Events]:
        """Eq. 9: prune under the father with P_p, or split a leaf (eq. 10) with P_g. A lone root splits."""
        father = jnp.maximum(read(nodes.branches.parent, node), 0)
        account, fathers = read(nodes.accounts, node), read(nodes.accounts.performance, father)
        die = jax.random.uniform(key)
        margin = self.prune_margin * jnp.sqrt(nodes.overall.variance)
        prune = where & (node > 0) & (die < superior(fathers, account.performance, margin))
        wanted = (node == 0) | (1 - die < superior(account.performance, fathers, 0.0))
        grow = (
            where & ~prune & wanted & (read(nodes.branches.child, node) == 0) & nodes.branches.has_room(node)
        )

        parent = read(nodes.joint, node, 0)
        halves = parent.split(parent.principal_axis())
        inherited = account.performance.replace(count=jnp.minimum(account.performance.count, _INHERITED))
        account = Account(account.mass / 2, account.mass / 2, inherited, jnp.zeros(()))
        branches, left = nodes.branches.prune(father, prune).split(node, grow)
        joint, accounts = nodes.joint, nodes.accounts
        for side in 0, 1:
            joint = write(joint, self._floored(read(halves, side)), left + side, 0, where=grow)
            accounts = write(accounts, account, left + side, where=grow)
        nodes = nodes.replace(branches=branches, joint=joint, accounts=accounts)
        return nodes, Events(grow, prune, jnp.asarray(False))


def _conditional(joint: Gaussian, x: Stimulus) -> Gaussian:
    """p(y | x) of eq. 2-3."""
    return joint.condition(joint.marginal(len(x)).whiten(x))


def _log_coefficient(joint: Gaussian, alpha: Array, point: Array) -> Array:
    """log alpha c of eq. 5, for a stimulus or for a whole decision."""
    return jnp.log(alpha + _TINY) + joint.marginal(len(point)).log_prob(point)


def _pick_child(nodes: PaperNodes, father: Index, point: Array, die: Scalar) -> Index:
    """Step 1 of eq. 6, between two siblings."""
    left = read(nodes.branches.child, father)
    a, b = (
        _log_coefficient(read(nodes.joint, i, 0), read(nodes.accounts.alpha, i), point)
        for i in (left, left + 1)
    )
    return left + (die >= jax.nn.sigmoid(a - b))


def _sibling(node: Array) -> Array:
    return jnp.maximum(node - 1 + 2 * (node & 1), 0)


def _log_shares(branches: Branches, log_coefficient: Array) -> Array:
    """Every node's share beside its sibling."""
    return jax.nn.log_sigmoid(log_coefficient - log_coefficient[_sibling(jnp.arange(len(branches.child)))])
