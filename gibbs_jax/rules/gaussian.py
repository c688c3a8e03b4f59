"""Joint draws of sites in which the log density is quadratic, by their precision's structure."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import numpyro.distributions as dist
from numpyro import sample

from gibbs_jax.engine import graph
from gibbs_jax.problem.model import Site
from gibbs_jax.problem.problem import Problem, connected
from gibbs_jax.problem.quadratic import Quadratic
from gibbs_jax.rules import costs
from gibbs_jax.rules.examples import design, groups, normal, sd, zeros
from gibbs_jax.rules.planner import Planner
from gibbs_jax.rules.precisions import (
    Coloured,
    Eliminated,
    Independent,
    Rotated,
    Truncated,
    dense,
)
from gibbs_jax.rules.rule import Declined, Example, Kind, Offer, Offers, Rule
from gibbs_jax.rules.update import Update
from gibbs_jax.steps import gaussian
from gibbs_jax.steps.sparse import Ordering


def _offers(problem: Problem, planner: Planner) -> Offers:
    single = [site for site in problem.open if problem.quadratic(site)]
    reason = "the log density is not quadratic in it"
    yield Declined([site for site in problem.open if site not in single], reason)
    for group in jointly_normal(problem, single):
        yield (whole := _offer(problem, group))
        if len(group) > 1 and (isinstance(whole, Declined) or whole.cost > 1):
            yield from (_offer(problem, [site]) for site in group)


def _offer(problem: Problem, sites: Sequence[Site]) -> Offer | Declined:
    form = problem.quadratic(*sites)
    assert form is not None
    if draws := draws_for(form):
        return Offer(sites, draws.copy)
    if any(site.bounds for site in sites):
        return Declined(sites, "it has bounds, and a large precision of no known pattern")
    reason = f"a dense factor of {form.size:,} elements in every sweep"
    return Offer(sites, partial(dense, form), form.size / costs.DENSE_GAUSSIAN, reason)


def jointly_normal(problem: Problem, sites: Sequence[Site]) -> list[list[Site]]:
    """Groups in which the log density is quadratic jointly, and not just site by site."""
    found: list[list[Site]] = []
    for linked in connected(sites, problem.terms):
        if sum(site.size for site in linked) > costs.BORDER:  # Bounds would cost it its structure.
            found += [[site] for site in linked if site.bounds]
            linked = [site for site in linked if not site.bounds]
        parts = [linked] if problem.quadratic(*linked) else []
        for site in [] if parts else linked:
            part = next((p for p in parts if problem.quadratic(*p, site)), None)
            parts += [[site]] if part is None else []
            if part is not None:
                part.append(site)
        found += parts
    return found


def draws_for(form: Quadratic) -> list[Update] | None:
    """One draw where the structure allows, else several, or none if all would be slow."""
    coupling, bounded = form.coupling(form.sites), any(site.bounds for site in form.sites)
    if coupling is not None and coupling.independent:
        return [Coloured(form, np.zeros(form.size, int))]
    if not bounded:
        if updates := _structured(form, is_small=False):
            return updates
    elif form.size <= costs.BORDER:
        return [Truncated(form)]
    if bounded or form.size > costs.DENSE_GAUSSIAN:
        return None if coupling is None else [Coloured(form, coupling.colours())]
    whole = dense(form)
    if form.size > gaussian.SMALL and not (isinstance(whole, Rotated) and whole.diagonal):
        # Even a few group effects are quicker to draw by their structure than by LAPACK.
        return _structured(form, is_small=True) or [whole]
    return [whole]


def _structured(form: Quadratic, is_small: bool) -> list[Update] | None:
    """A small block has a dense draw to fall back on, so only tiny clusters are worth having."""
    small = gaussian.SMALL if is_small else costs.SMALL_SITE
    large = [s for s in form.sites if s.size > small and form.coupling([s]) is not None]
    large.sort(key=lambda site: -site.size)

    is_known = graph.is_concrete([term.log for term in form.curved])
    for count in range(len(large), 0, -1):
        inner = [site for site in form.sites if site in large[:count]]
        border = [site for site in form.sites if site not in inner]
        width = sum(site.size for site in border)
        if count == len(large):
            fits = width <= max(costs.BORDER, min(form.size // 4, 500))
        else:  # Known factors that are not nested are better drawn in turn.
            fits = width <= costs.BORDER and (is_small or not is_known)
        if fits and (update := _bordered(form, inner, border, is_small)):
            return [update]
    if len(large) < 2 or is_small:
        return None
    # Crossed factors: drawing the intercept with each keeps the mixing from slowing as they grow.
    shared = [site for site in form.sites if site not in large]
    forms = [Quadratic.find([site, *shared], form.terms) for site in large]
    updates = [draws_for(each) if each else None for each in forms]
    return [update for found in updates for update in found or ()] if all(updates) else None


def _bordered(
    form: Quadratic, inner: list[Site], border: list[Site], is_small: bool
) -> Update | None:
    if (coupling := form.coupling(inner)) is None:
        return None
    if coupling.independent:
        return Independent(Quadratic([*inner, *border], form.terms, form.curved), coupling.size)
    largest = coupling.largest
    if is_small and largest > gaussian.SMALL:
        return None
    # Crossed factors mix well when they are drawn in turn, so much fill would not pay.
    alone = (form.coupling([site]) for site in inner)
    crossed = largest > costs.CLUSTER and all(x and x.largest <= costs.CLUSTER for x in alone)
    # A border takes a solve for each element, so a chain's first state, or the means of several
    # chains, are cheaper in the pattern.
    for site in border if largest > costs.CLUSTER else ():
        wider, most = form.coupling([*inner, site]), coupling.size * max(site.size, 2) / 4
        if wider and len(wider.first) - len(coupling.first) < most:
            inner, coupling = [*inner, site], wider
    size, edges = coupling.size, len(coupling.first)
    most = (
        costs.CROSSED_FILL * (size + edges)
        if crossed
        else costs.FILL * max(size, 1000) ** 0.5 * size
    )
    ordering = Ordering.of(size, coupling.first, coupling.second, min(most, costs.SPARSE_STEPS))
    whole = Quadratic([*inner, *(s for s in border if s not in inner)], form.terms, form.curved)
    return Eliminated(whole, inner, ordering, largest > costs.JOINED) if ordering else None


def _bounded(y: Any) -> None:
    beta = sample("beta", dist.Uniform(-0.5, 1).expand([2]))
    sample("y", dist.Normal(design(6, 2) @ beta, 1), obs=y)


def _crossed(y: Any) -> None:
    a, b = normal("a", 70, sd("s")), normal("b", 66, sd("t"))
    sample("y", dist.Normal(normal("mu") + a[groups(70, 420)] + b[groups(66, 420)], sd("e")), obs=y)


def _nested(y: Any) -> None:
    room = groups(80, 90)
    school = groups(17, 80)[room]
    mean = normal("mu") + normal("a", 17, sd("s"))[school] + normal("b", 80, sd("t"))[room]
    sample("y", dist.Normal(mean + normal("c", 20)[np.arange(90) % 20], sd("e")), obs=y)


def _neighbours(y: Any) -> None:
    x = sample("x", dist.HalfNormal(1).expand([70]))
    sample("y", dist.Normal(x[:20] - x[1:21], 0.5), obs=y)


EXAMPLES = [
    Example(_bounded, zeros(6), "beta"),
    Example(_crossed, zeros(420), "a"),
    Example(_nested, zeros(90), "b"),
    Example(_neighbours, zeros(20), "x"),
]
RULE = Rule("gaussian", _offers, EXAMPLES, Kind.CONDITIONAL)
