"""The rule for normal regressions that are wide, or whose coefficients are shrunk one by one."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from gibbs_jax.problem.model import Site, Term
from gibbs_jax.rules.gaussian import SMALL_SITE
from gibbs_jax.rules.regression import Regression
from gibbs_jax.rules.selection import Pairs
from gibbs_jax.rules.update import Update
from gibbs_jax.rules.wide import MAX_ORDER, Collapsed

# Their logs spread about as widely as the rungs that `Pairs` weighs, whatever their parameter.
_BROAD = frozenset({"Exponential", "HalfCauchy", "HalfNormal"})


def find(
    sites: Sequence[Site], terms: Sequence[Term], given: Collection[str]
) -> tuple[list[Update], list[Site]]:
    """Updates for every such regression, and the sites that still need updates of their own.

    `given` sites have the user's starting values.
    """
    updates: list[Update] = []
    served: list[Site] = []
    for term in terms:
        regression = Regression.find(term, sites, terms) if _is_promising(term, sites) else None
        if regression is None:
            continue
        pairs = [found for site in sites if (found := Pairs.find(site, regression, given))]
        if not pairs and not _is_wide(regression.groups[0].site, term):
            continue
        updates += pairs
        served += [p.site for p in pairs if p.values is not None or p.site.family in _BROAD]
        served += [p.group.site for p in pairs]
        if min(regression.rows, regression.size) <= MAX_ORDER:
            updates.append(joint := Collapsed(regression, sites, pairs))
            served += [group.site for group in regression.groups]
            # An unbounded site has no natural step length, so it gets another update as well.
            scales = [site for site in joint.scales if site.low is not None]
            # So does the noise beside indicators: it must fit the empty model before any enters.
            if any(p.values is not None for p in pairs):
                scales = [s for s in scales if s.variable not in regression.precision.variables]
            served += scales
    return updates, [site for site in sites if site not in served]


def _is_wide(coefficients: Site, likelihood: Term) -> bool:
    return coefficients.size > max(likelihood.log.size, SMALL_SITE)


def _is_promising(term: Term, sites: Sequence[Site]) -> bool:
    """A quick look for many coefficients or paired sites, which spares other models the proof."""
    if term.residual is None:
        return False
    inside = term.residual.variables
    for site in sites:
        if site.family == "Normal" and site.variable in inside and site.place != term.place:
            near = inside | site.parameters["scale"].variables | site.parameters["loc"].variables
            partners = [s for s in sites if s.variable in near and s.bounds and s.size == site.size]
            if _is_wide(site, term) or (partners and site.size > 1):
                return True
    return False
