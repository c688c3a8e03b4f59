"""Blocks of coupled continuous sites, moved together with the help of gradients."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import jax
from jax import Array

from gibbs_jax.analysis.concavity import are_concave
from gibbs_jax.engine.graph import ancestors, contains
from gibbs_jax.problem.coordinates import Coordinates
from gibbs_jax.problem.model import Env, Site, Term, log_density
from gibbs_jax.problem.plan import Block
from gibbs_jax.rules.update import Conditional, Flag, Memory, Update, names
from gibbs_jax.steps import fitted, hamiltonian, nuts

MAX_HAMILTONIAN = 32
# With larger terms, the proposals that shared code wastes in warm-up outweigh a compilation.
_MAX_SHARED = 50_000
_NO_GRADIENT = frozenset({"while", "pure_callback", "io_callback", "betainc", "eig", "schur"})


def is_differentiable(sites: Sequence[Site], terms: Sequence[Term]) -> bool:
    variables = {site.variable for site in sites}
    for node in ancestors([term.log for term in terms]):
        if variables.isdisjoint(node.variables):
            continue
        shapes = node.inputs[:2] if node.op == "regularized_incomplete_beta" else ()
        if contains(node, _NO_GRADIENT) or any(x.variables & variables for x in shapes):
            return False
    return True


class Joint(Update):
    """A kernel from `steps` on the block's unconstrained vector."""

    reads_density = True
    coordinates: Coordinates
    marginals: Sequence[Conditional] = ()

    def density(self, env: Env) -> Callable[[Array], Array]:
        def at(vector: Array) -> Array:
            moved, total = self.coordinates.at(vector, env)
            total += log_density(self.coordinates.terms, moved)
            return sum((each.log_marginal(moved) for each in self.marginals), total)

        return at


class Hamiltonian(Joint):
    """For a block whose conditional changes as other sites move."""

    def __init__(self, sites: Sequence[Site], terms: Sequence[Term], reason: str) -> None:
        self.coordinates = Coordinates(sites, terms)
        small = self.coordinates.size <= MAX_HAMILTONIAN
        self.kernel = hamiltonian if small else nuts
        reason = f"{reason}; {self.coordinates.size} coupled continuous elements"
        self.blocks = [Block(names(sites), "Hamiltonian" if small else "NUTS", reason)]

    def start(self, key: Array, env: Env, starts: Env) -> Memory:
        return self.kernel.start(self.coordinates.flatten(env))

    def __call__(self, key: Array, env: Env, memory: Memory, tune: Flag) -> Memory:
        x = self.coordinates.flatten(env)
        x, memory = self.kernel.update(key, self.density(env), x, memory, tune)
        env.update(self.coordinates.at(x, env)[0])
        return memory

    def report(self, memory: Memory) -> dict[str, Array]:
        return self.labelled(self.kernel.report(memory))


class Fitted(Joint):
    """For a block whose density, with `marginals` integrated out, depends on no other site."""

    def __init__(
        self,
        sites: Sequence[Site],
        terms: Sequence[Term],
        marginals: Sequence[Conditional],
        given: bool,
        reason: str,
    ) -> None:
        absorbed = [site for each in marginals for site in each.sites]
        self.coordinates = Coordinates(sites, [t for t in terms if not t.touches(*absorbed)])
        self.marginals, self.given = marginals, given
        self.tunes = any(term.log.size > _MAX_SHARED for term in terms)
        is_free = not marginals and all(s.kind == "real" and not s.bounds for s in sites)
        logs = [term.log for term in self.coordinates.terms]
        # Climbs from many starts look for other modes, of which a concave density has none.
        self.starts = 2 if is_free and are_concave(logs, [s.variable for s in sites]) else 32
        self.has_labels = any(site.kind == "integer" for site in absorbed)
        self.blocks = [Block(names(sites), "fitted proposal", reason)]

    def start(self, key: Array, env: Env, starts: Env) -> Memory:
        nodes = list(starts)
        flatten = jax.vmap(lambda *xs: self.coordinates.flatten(dict(zip(nodes, xs, strict=True))))
        # Nothing of this chain's enters the density, so the fit depends on the data alone.
        density = self.density({node: values[0] for node, values in starts.items()})
        points = flatten(*(values[: self.starts] for values in starts.values()))
        x, memory = fitted.start(key, density, points, self.has_labels)
        if not self.given:
            env.update(self.coordinates.at(x, env)[0])
        return {"kernel": memory, "point": x}

    def refresh(self, env: Env, memory: Memory) -> Memory:
        x = self.coordinates.flatten(env)
        return {"kernel": fitted.refresh(self.density(env), x, memory["kernel"]), "point": x}

    def __call__(self, key: Array, env: Env, memory: Memory, tune: Flag) -> Memory:
        x, kernel = fitted.update(key, self.density(env), memory["point"], memory["kernel"], tune)
        env.update(self.coordinates.at(x, env)[0])
        return {"kernel": kernel, "point": x}

    def report(self, memory: Memory) -> dict[str, Array]:
        return self.labelled(fitted.report(memory["kernel"]))
