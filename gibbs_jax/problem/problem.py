"""What a rule is shown: some sites, the terms that touch them, and what is proved about them."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, TypeVar

from gibbs_jax.engine import graph
from gibbs_jax.engine.graph import Node
from gibbs_jax.labels import listed
from gibbs_jax.problem.coordinates import free_shape
from gibbs_jax.problem.messages import Messages
from gibbs_jax.problem.model import Factor, Model, Site, Term, bearing_on, touching
from gibbs_jax.problem.plan import Block
from gibbs_jax.problem.quadratic import Quadratic

T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class Problem:
    """The law of `sites` that is proportional to the exponential of the sum of `terms`.

    Any other variable in the terms is moved by something else, and is a parameter here.
    """

    sites: Sequence[Site]
    terms: Sequence[Term]
    open: Sequence[Site]  # The sites that a rule may move.
    factors: Sequence[Factor]  # The statements. A rewrite that alters a law must alter these.
    given: Collection[str] = ()  # The sites that have the user's starting values.
    integrated: Sequence[Site] = ()  # The sites that were integrated out to give these terms.
    merged: Sequence[Term] = ()  # The terms that gave way to their integrals.
    planned: Sequence[Sequence[Block]] = ()  # Each update's blocks, for the rules that add moves.
    _proofs: dict[Hashable, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, model: Model, held: Collection[str] = (), given: Collection[str] = ()) -> Problem:
        """The model's posterior, given the sites that are `held`."""
        sites = [site for site in model.sites if site.name not in held]
        return cls(sites, touching(model.terms, *sites), sites, model.factors, given)

    def rewritten(self, sites: Sequence[Site], terms: Sequence[Term], **changes: Any) -> Problem:
        """Another problem, in which sites of the same names are open."""
        kept = set(names(self.open))
        still = [site for site in sites if site.name in kept]
        return replace(self, sites=sites, terms=terms, open=still, _proofs={}, **changes)

    def restated(
        self, site: Site, new: Site, swaps: Mapping[Node, Node], terms: Sequence[Term]
    ) -> Problem:
        """The problem of these terms with `new` for a site, and the swaps in the other laws."""

        def swapped(statement: Any, *fields: str) -> Any:
            nodes = {name: getattr(statement, name) for name in fields}
            return replace(statement, **graph.replace(nodes, swaps))

        sites = [new if s is site else swapped(s, "parameters") for s in self.sites]
        factors = [swapped(f, "parameters", "value", "mask", "scale") for f in self.factors]
        law: dict[str, Any] = {
            "family": new.family,
            "parameters": new.parameters,
            "value": new.variable,
        }
        law |= {"shape": new.shape[:-1]} if new.family == "MultivariateNormal" else {}
        factors = [replace(f, **law) if f.value is site.variable else f for f in factors]
        return self.rewritten(sites, terms, factors=factors)

    def opened(self, sites: Iterable[Site]) -> Problem:
        wanted = set(sites)
        return replace(self, open=[site for site in self.sites if site in wanted])

    def parts(self) -> list[Problem]:
        """The problems that no term joins."""
        groups = connected(self.sites, self.terms)
        if len(groups) == 1:
            return [self]
        return [self.rewritten(sites, touching(self.terms, *sites)) for sites in groups]

    @property
    def is_whole(self) -> bool:
        """Whether the density depends on the open sites alone, and so never changes."""
        variables = {site.variable for site in self.open}
        return all(term.log.variables <= variables for term in self.terms)

    @property
    def blocks(self) -> list[Block]:
        return [block for own in self.planned for block in own]

    def is_bounded_by(self, *sites: Site) -> bool:
        """Whether one of these enters some site's bounds."""
        return any(site.variable in self._bounding for site in sites)

    @cached_property
    def _bounding(self) -> frozenset[Node]:
        return frozenset().union(*(b.variables for site in self.sites for b in site.bounds))

    def apart_from(self, site: Site) -> list[Site]:
        """The open real sites that no planned update moves together with `site`."""
        moved = [{name for block in own for name in block.sites} for own in self.planned]
        partners = {name for own in moved if site.name in own for name in own}
        return [s for s in self.open if s.name not in partners and s.kind == "real"]

    def proved(self, claim: Hashable, prove: Callable[[], T]) -> T:
        """`prove()`, which is run once for these terms."""
        if claim not in self._proofs:
            self._proofs[claim] = prove()
        return self._proofs[claim]

    def quadratic(self, *sites: Site) -> Quadratic | None:
        """The Gaussian form of the density in these sites jointly, if it has one."""
        return self.proved((Quadratic, *sites), lambda: Quadratic.find(sites, self.terms))

    def messages(self, site: Site) -> Messages:
        """The site's terms, by whether they are linear in its powers and logs."""
        return self.proved((Messages, site), lambda: Messages(site, bearing_on(self.terms, site)))


def connected(sites: Sequence[Site], terms: Sequence[Term]) -> list[list[Site]]:
    """The sites in groups that no term joins, in the model's order."""
    group = {site.variable: {site.variable} for site in sites}
    for term in terms:
        touched = [group[x] for x in term.log.variables if x in group]
        if any(members is not touched[0] for members in touched):
            merged = set().union(*{id(members): members for members in touched}.values())
            group.update(dict.fromkeys(merged, merged))
    found: dict[int, list[Site]] = {}
    for site in sites:
        found.setdefault(id(group[site.variable]), []).append(site)
    return list(found.values())


def dimension(sites: Iterable[Site]) -> int:
    return sum(math.prod(free_shape(site)) for site in sites)


def names(sites: Iterable[Site]) -> tuple[str, ...]:
    return tuple(site.name for site in sites)


def sources(terms: Iterable[Term], *own: Site) -> str:
    """Which other statements some terms come from, in words."""
    found = [n for n in dict.fromkeys(t.place.name for t in terms) if n not in names(own)]
    return listed(found, 4, str)
