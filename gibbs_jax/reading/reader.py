"""Reading a NumPyro model and its data into a `Model`."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gibbs_jax.analysis import algebra
from gibbs_jax.analysis.signs import Sign, declare, sign
from gibbs_jax.engine import graph
from gibbs_jax.engine.folding import fold
from gibbs_jax.engine.graph import Node
from gibbs_jax.engine.rewriting import self_contained
from gibbs_jax.engine.widening import with_wide_sites
from gibbs_jax.errors import ModelError
from gibbs_jax.partials import describe
from gibbs_jax.problem.coordinates import bijection
from gibbs_jax.problem.model import Factor, Model, Role, Site, Term, substituted
from gibbs_jax.problem.place import Place
from gibbs_jax.reading import indices, validation
from gibbs_jax.reading.families import FAMILIES
from gibbs_jax.reading.missing import Gaps, find_gaps, stand_ins, whole_when_known
from gibbs_jax.reading.recording import Recorder
from gibbs_jax.reading.scans import unroll_scans
from gibbs_jax.reading.statement import Statement
from gibbs_jax.reading.terms import canonical_parameters, terms_of

KEY = jax.eval_shape(lambda: jax.random.key(0, impl="threefry2x32"))


def read_model(
    function: Callable[..., Any], data: Mapping[str, Any], held: Collection[str]
) -> Model:
    """Sites in `held` stay in the state even if they have no children."""
    return Reader.of(function, data, held).model()


class Reader:
    """Records the model anew whenever it has learnt more about the sites."""

    def __init__(self, recorder: Recorder) -> None:
        self.recorder, self.key = recorder, graph.variable(KEY, "key")
        self.variables = {n: graph.variable(t, n) for n, t in recorder.latent_types().items()}
        self.values = dict(self.variables)
        self.gaps: dict[str, Gaps] = {}
        self.drawn: set[str] = set()  # The sites whose statements have a draw.
        self.held: list[str] = []
        self._record()
        if self.recording.empty and not any(s.observed for s in self.statements.values()):
            remedy = "Check how the data were read. To sample the prior, pass None for them."
            raise self.recording.empty[0].error("its observed values are empty.", remedy)

    @classmethod
    def of(
        cls, function: Callable[..., Any], data: Mapping[str, Any], held: Collection[str]
    ) -> Reader:
        """A reader that has no more need to run the model."""
        reader = cls(Recorder(function, data))
        reader.impute()
        if not reader.variables:
            raise ModelError(
                f"{describe(function)} has no latent site, so there is nothing to sample. "
                "If it returns a model, as the ready ones do, pass its result."
            )
        reader.find_childless(held)
        return reader

    def _record(self) -> None:
        self.recording = found = self.recorder.record(self.values, self.key, self.drawn)
        carried: list[Node] = []
        statements = [
            replace(self.gaps[name].unweighted(s) if name in self.gaps else s, reference=None)
            for name, s in found.statements.items()
        ]
        statements, deterministic = unroll_scans((statements, found.deterministic), carried)
        # Everything that the model computes, by the site to blame for it.
        self._computed: list[tuple[Place, Any]] = [
            (s.place, [s.parameters, s.given, s.low, s.high, s.mask, s.scale, s.log_prob])
            for s in statements
        ]
        self._computed += [(self.recorder.places[name], x) for name, x in deterministic.items()]
        places = [s.place for s in statements if s.within_scan] or [
            x for x, _ in self._computed[-1:]
        ]
        carried = [x for x in carried if self.key not in x.variables]  # Not those of draws.
        self._computed += [(place, carried) for place in places[:1]]
        statements, self.deterministic = self_contained((statements, deterministic))
        self.statements: dict[str, Statement] = {
            s.place.name: s
            for s in statements
            if s.place.name not in deterministic or _parents(s)  # A `Delta` without a density.
        }

    def impute(self) -> None:
        for name, statement in self.statements.items():
            if gaps := find_gaps(statement, self.recorder):
                self.gaps[name], self.variables[name] = gaps, gaps.variable
                self.values[name] = gaps.completed()
        if self.gaps:
            self._record()

    def find_childless(self, held: Collection[str]) -> None:
        names = (variable.params["name"] for variable in self.variables.values())
        self.held = [name for name in names if name in held]
        self.drawn = _childless(self.statements, self.variables, held)
        if self.drawn:
            self._record()
            undrawable = [name for name in self.drawn if self.statements[name].draw is None]
            self.held += [self.variables[name].params["name"] for name in undrawable]

    def model(self, held: Collection[str] = ()) -> Model:
        """The sites in `held` stay in the density too, even if they have no children."""
        drawn = self.drawn and _childless(self.statements, self.variables, [*self.held, *held])
        sites = {
            name: _site(statement, self.variables[name], self.gaps.get(name), name in drawn)
            for name, statement in self.statements.items()
            if name in self.variables
        }
        checks: validation.Pending = []
        for name, statement in self.statements.items():
            validation.check_values(statement, self.gaps.get(name), checks)
            validation.check_normalised(statement, list(sites.values()), checks)
            checks += whole_when_known(statement) if self.recorder.as_whole else []
        terms, factors, references = self._density(drawn)
        used = [pair for name in sites if name in drawn for pair in self._draw_inputs(name)]
        outputs = [*(term.log for term in terms), *(node for _, node in used)]
        indices.check_indices(self._computed, list(sites.values()), outputs, checks)
        validation.warn_of_masked_parents(self.statements, sites, terms)
        priors = {f.place.name: f.parameters for f in factors if f.place.name not in self.gaps}
        fields: dict[str, dict[str, Any]] = {
            name: {"parameters": priors.get(name, {}), "centre": s.centre, "spread": s.spread}
            for name, s in sites.items()
        }
        others = fields, [factor.parameters for factor in factors]
        if clean := stand_ins(terms, used, others, list(sites.values())):
            terms, (fields, parameters) = substituted(terms, clean), graph.replace(others, clean)
            factors = [replace(f, parameters=p) for f, p in zip(factors, parameters, strict=True)]
        sites = {name: replace(site, **fields[name]) for name, site in sites.items()}
        reported = {name: (site.name, site.variable) for name, site in sites.items()}
        reported |= {name: (name, node) for name, node in self.deterministic.items()}
        return Model(
            sites=[site for name, site in sites.items() if name not in drawn],
            terms=terms,
            factors=factors,
            childless=[(sites[name], self._draw(name)) for name in sites if name in drawn],
            key=self.key,
            reported=dict(reported[name] for name in self.recording.order if name in reported),
            completed=with_wide_sites({name: self.values[name] for name in self.gaps}),
            checks=checks,
            references=references,
        )

    def _density(self, drawn: set[str]) -> tuple[list[Term], list[Factor], list[Term]]:
        terms, factors, references = [], [], []
        for name, statement in self.statements.items():
            gaps = self.gaps.get(name)
            if name in drawn:
                if gaps is None:
                    continue
                statement, gaps = gaps.masked_out(statement), None
            reference = self.recording.statements[name].reference
            if reference is None and statement.log_prob is not None:
                parts = statement.log_prob, statement.mask, statement.scale, statement.shape
                reference = graph.trace(_weighted, *parts)
            references += [Term(reference, statement.place, Role.GENERIC)] if reference else []
            parameters = canonical_parameters(statement)
            own = terms_of(statement, parameters)
            terms += own if gaps is None else [_as_support(term, statement, gaps) for term in own]
            factors.append(_factor(statement, parameters))
        return terms, factors, references

    def _at_site(self, name: str, node: Node) -> Node:
        return self.gaps[name].taken(node) if name in self.gaps else node

    def _draw(self, name: str) -> Node:
        like, node = self.variables[name], self._at_site(name, self.statements[name].draw)
        return graph.trace(lambda x: jnp.broadcast_to(x, like.shape).astype(like.dtype), node)

    def _draw_inputs(self, name: str) -> list[tuple[Place, Node]]:
        statement = self.statements[name]
        return [(statement.place, self._at_site(name, x)) for x in statement.parameters.values()]


def _weighted(log_prob: jax.Array, mask: Any, scale: Any, shape: tuple[int, ...]) -> jax.Array:
    weighted = jnp.broadcast_to(log_prob if scale is None else scale * log_prob, shape)
    return weighted if mask is None else jnp.where(mask, weighted, 0)


def _childless(
    statements: Mapping[str, Statement], variables: Mapping[str, Node], held: Collection[str]
) -> set[str]:
    """The sites that no observation or factor depends on, directly or through other sites."""
    needed: set[Node] = set()
    found = set()
    parents = {name: _parents(statement) for name, statement in statements.items()}
    earlier: set[Node] = set()
    for name in statements:
        later = parents[name] - earlier  # Inside a scan, a site may depend on itself or the next.
        needed |= later | ({variables[name]} if later and name in variables else set())
        earlier |= {variables[name]} if name in variables else set()
    for name, statement in reversed([*statements.items()]):
        plain = statement.mask is None and (statement.scale is None or statement.observed)
        if statement.observed:
            plain = plain and not statement.event_dim and statement.value.shape == statement.shape
        free = name in variables and plain and variables[name] not in needed
        if free and variables[name].params["name"] not in held:
            found.add(name)
        if name not in found or statement.observed:
            needed |= parents[name]
            needed |= statement.value.variables - {variables.get(name)}
    return found


def _parents(statement: Statement) -> frozenset[Node]:
    nodes = [statement.parameters, statement.mask, statement.scale, statement.low, statement.high]
    found = frozenset().union(*(node.variables for node in jax.tree.leaves(nodes)))
    if statement.log_prob is None or statement.family in FAMILIES:
        return found
    # The density alone cannot show whether a site in a scan is its own parent, so assume it is.
    own = frozenset() if statement.within_scan else statement.given.variables
    return found | (statement.log_prob.variables - own)


def _site(statement: Statement, variable: Node, gaps: Gaps | None, childless: bool) -> Site:
    place, kind = statement.place, statement.kind
    if kind == "other" and not childless and not _has_coordinates(statement.constraint):
        raise place.error(
            f"a latent {statement.family} with support {statement.support} cannot be updated.",
            "Write it with other sites: a Categorical for each trial, say, or normal coordinates.",
        )
    low, high = (_finite(bound) for bound in (statement.low, statement.high))
    centre, spread = statement.centre, statement.spread
    if gaps is not None:
        place = gaps.place
        low, high, centre, spread = jax.tree.map(gaps.taken, (low, high, centre, spread))
    signs = Sign.POSITIVE | Sign.UNIT | Sign.ROWS_SUM_TO_ONE if kind == "simplex" else Sign.UNKNOWN
    if low is not None and Sign.NONNEGATIVE in sign(low):
        signs |= Sign.POSITIVE if kind == "real" else Sign.NONNEGATIVE
    if high is not None and Sign.AT_MOST_ONE in sign(high):
        signs |= Sign.AT_MOST_ONE
    declare(variable, signs)
    shapes = [node for name, node in statement.parameters.items() if "concentration" in name]
    small = any(not node.known or np.any(fold(node) < 1) for node in shapes)
    return Site(
        place,
        variable,
        kind,  # type: ignore[arg-type]
        low=algebra.tidy(low),
        high=algebra.tidy(high),
        constraint=statement.constraint,
        family="" if gaps else "Truncated" * statement.truncated + statement.family,
        centre=centre,
        spread=spread,
        weighted=statement.mask is not None or statement.scale is not None,
        may_underflow=small and Sign.POSITIVE in signs,
    )


def _has_coordinates(constraint: Any) -> bool:
    try:
        return constraint is not None and not constraint.is_discrete and bool(bijection(constraint))
    except NotImplementedError:
        return False


def _finite(bound: Node | None) -> Node | None:
    return None if bound is None or (bound.known and np.isinf(fold(bound)).all()) else bound


def _as_support(term: Term, statement: Statement, gaps: Gaps) -> Term:
    """With fixed bounds, the guard on a partly missing value concerns its latent part alone."""
    own = term.role == Role.GUARD and term.log.variables == {gaps.variable}
    if own and statement.inside in graph.ancestors(term.log):
        return replace(term, place=gaps.place, role=Role.SUPPORT)
    return term


def _factor(statement: Statement, parameters: dict[str, Node]) -> Factor:
    family = "Truncated" * statement.truncated + statement.family
    value = algebra.tidy(statement.value)
    s = statement
    return Factor(s.place, family, parameters, value, s.shape, s.mask, s.scale)
