"""Reading a NumPyro model and its data into a `Model`."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gibbs_jax.derive.analysis import algebra
from gibbs_jax.derive.analysis.signs import Sign, declare, sign
from gibbs_jax.derive.errors import ModelError
from gibbs_jax.derive.model import Factor, Model, Role, Site, substituted
from gibbs_jax.derive.reading import validation
from gibbs_jax.derive.reading.arguments import describe, in_working_precision
from gibbs_jax.derive.reading.families import FAMILIES
from gibbs_jax.derive.reading.missing import Gaps, find_gaps
from gibbs_jax.derive.reading.recording import Recorder, Recording
from gibbs_jax.derive.reading.scans import unroll_scans
from gibbs_jax.derive.reading.statement import Statement
from gibbs_jax.derive.reading.terms import canonical_parameters, terms_of
from gibbs_jax.engine import graph
from gibbs_jax.engine.folding import fold
from gibbs_jax.engine.graph import Node

KEY = jax.eval_shape(lambda: jax.random.key(0, impl="threefry2x32"))


def read_model(
    function: Callable[..., Any], data: Mapping[str, Any], held: Collection[str]
) -> Model:
    """Sites in `held` stay in the state even if they have no children."""
    recorder = Recorder(function, in_working_precision(data))
    variables = {n: graph.variable(t, n) for n, t in recorder.latent_types().items()}
    key = graph.variable(KEY, "key")
    values, carried = dict(variables), []

    def record(drawn: Collection[str] = ()) -> Recording:
        found = recorder.record(values, key, drawn)
        carried.clear()
        nodes = (list(found.statements.values()), found.deterministic)
        statements, deterministic = unroll_scans(nodes, carried)
        return Recording({s.place.name: s for s in statements}, deterministic, found.order)

    recording = record()
    gaps = {
        name: found
        for name, statement in recording.statements.items()
        if (found := find_gaps(statement, recorder.made_nan))
    }
    if gaps:
        values.update({name: found.completed() for name, found in gaps.items()})
        variables.update({name: found.variable for name, found in gaps.items()})
        recording = record()
    if not variables:
        raise ModelError(f"{describe(function)} has no latent site, so there is nothing to sample.")
    if drawn := _childless(recording.statements, variables, held):
        recording = record(drawn)
        undrawable = [name for name in drawn if recording.statements[name].draw is None]
        drawn = _childless(recording.statements, variables, [*held, *undrawable])

    statements = recording.statements
    sites = {
        n: _site(statements[n], variables[n], gaps.get(n)) for n in statements if n in variables
    }
    checks: validation.Pending = []
    _validate(recorder, recording, carried, list(sites.values()), gaps, checks)
    terms, factors = [], []
    for name, statement in statements.items():
        if name in drawn and name not in gaps:
            continue
        statement = gaps[name].masked_out(statement) if name in drawn else statement
        parameters = canonical_parameters(statement)
        own = terms_of(statement, parameters)
        if name in gaps and name not in drawn:
            own = [_as_support(term, statement, gaps[name]) for term in own]
        terms += own
        factors.append(_factor(statement, parameters))
        if name in sites and name not in gaps:
            sites[name] = dataclasses.replace(sites[name], parameters=parameters)
    if clean := validation.without_unused_nans(terms, list(sites.values())):
        terms = substituted(terms, clean)
        factors = [
            dataclasses.replace(f, parameters=graph.replace(f.parameters, clean)) for f in factors
        ]

    def draw(name: str) -> Node:
        node = statements[name].draw
        node = (gaps[name].taken(node) if name in gaps else node) or node
        like = sites[name].variable
        return graph.trace(lambda x: jnp.broadcast_to(x, like.shape).astype(like.dtype), node)

    reported = {name: site.variable for name, site in sites.items()} | recording.deterministic
    return Model(
        sites=[site for name, site in sites.items() if name not in drawn],
        terms=terms,
        factors=factors,
        childless=[(site, draw(name)) for name, site in sites.items() if name in drawn],
        key=key,
        reported={
            sites[name].name if name in sites else name: reported[name]
            for name in recording.order
            if name in reported
        },
        completed={name: values[name] for name in gaps},
        checks=checks,
    )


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
    for name, statement in reversed(statements.items()):
        plain = statement.scale is None and statement.mask is None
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


def _site(statement: Statement, variable: Node, gaps: Gaps | None) -> Site:
    place, kind = statement.place, statement.kind
    if kind == "other" and (statement.constraint is None or statement.constraint.is_discrete):
        raise place.error(
            f"a latent {statement.family} with support {statement.support} cannot be updated.",
            "Write it with scalar sites, such as a Categorical for each trial.",
        )
    low, high = (_finite(bound) for bound in (statement.low, statement.high))
    centre, spread = statement.centre, statement.spread
    if gaps is not None:
        place = gaps.place
        low, high, centre, spread = map(gaps.taken, (low, high, centre, spread))
    signs = Sign.POSITIVE | Sign.UNIT if kind == "simplex" else Sign.UNKNOWN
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
        *algebra.tidy((low, high)),
        constraint=statement.constraint,
        family="" if gaps else "Truncated" * statement.truncated + statement.family,
        centre=centre,
        spread=spread,
        weighted=statement.mask is not None or statement.scale is not None,
        may_underflow=small and Sign.POSITIVE in signs,
    )


def _finite(bound: Node | None) -> Node | None:
    return None if bound is None or (bound.known and np.isinf(fold(bound)).all()) else bound


def _as_support(term: Any, statement: Statement, gaps: Gaps) -> Any:
    """With fixed bounds, the guard on a partly missing value concerns its latent part alone."""
    own = term.role == Role.GUARD and term.log.variables == {gaps.variable}
    if own and statement.inside in graph.ancestors(term.log):
        return dataclasses.replace(term, place=gaps.place, role=Role.SUPPORT)
    return term


def _factor(statement: Statement, parameters: dict[str, Node]) -> Factor:
    family = "Truncated" * statement.truncated + statement.family
    value = algebra.tidy(statement.value)
    s = statement
    return Factor(s.place, family, parameters, value, s.shape, s.mask, s.scale)


def _validate(
    recorder: Recorder,
    recording: Recording,
    carried: list[Node],
    sites: list[Site],
    gaps: Mapping[str, Gaps],
    checks: validation.Pending,
) -> None:
    roots = []
    for name, s in recording.statements.items():
        found = gaps.get(name)
        env = (
            {found.variable: np.zeros(found.variable.shape, found.variable.dtype)} if found else {}
        )
        validation.check_values(s, env, found and found.where, checks)
        roots.append((s.place, [s.parameters, s.given, s.low, s.high, s.mask, s.log_prob]))
    roots += [(recorder.places[name], node) for name, node in recording.deterministic.items()]
    validation.check_indices([*roots, (roots[-1][0], carried)], sites, checks)
