"""Choosing the updates: for each connected part of a model, the best that can be proven valid."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from gibbs_jax.problem.coordinates import free_shape
from gibbs_jax.problem.model import Model, Site, Term, touching
from gibbs_jax.rules import augmentation, centring, conjugate, gaussian, shrinkage, sufficient
from gibbs_jax.rules.discrete import Enumeration, MarkovChains
from gibbs_jax.rules.gradients import Fitted, Hamiltonian, is_differentiable
from gibbs_jax.rules.interweaving import (
    MAX_PARENT,
    NonCentred,
    Shift,
    carriers,
    is_effect,
    is_scaled,
)
from gibbs_jax.rules.quadratic import Quadratic
from gibbs_jax.rules.slices import CoordinateSlice, DiscreteSlice, Elliptical, Slice
from gibbs_jax.rules.update import Conditional, Update, names, sources

MAX_FITTED = 32  # Dimensions. Beyond them an independent proposal is seldom accepted.
ROWS_PER_DIMENSION = 40  # With fewer labels than this, a mixture's posterior is far from normal.
MIN_ELLIPTICAL = 16


@dataclass
class Updates:
    """What a sweep runs, and the draws that bring back the sites that it integrates out."""

    sweep: list[Update] = field(default_factory=list)
    redraws: list[Conditional] = field(default_factory=list)
    compressed: list[str] = field(default_factory=list)


def plan(model: Model, held: Collection[str], given: Collection[str], textbook: bool) -> Updates:
    """`held` sites have the user's own steps, and `given` ones the user's starting values."""
    result = Updates()
    families = {factor.place.name: factor.family for factor in model.factors}
    fixed = {site.variable for site in model.sites if site.name in held}
    for sites in connected([site for site in model.sites if site.name not in held], model.terms):
        terms = touching(model.terms, *sites)
        scalings: list[centring.Scaling] = []
        if not textbook:
            sites, terms, scalings = centring.centre(sites, terms, fixed)
        terms, compressed = sufficient.compress(sites, terms)
        result.compressed += compressed
        regressions, sites = ([], sites) if textbook else shrinkage.find(sites, terms, given)
        exact, others = _by_conditionals(sites, terms)
        closed = not (textbook or scalings or regressions) and all(
            fixed.isdisjoint(term.log.variables) for term in terms
        )
        if closed and (fitted := _fitted(sites, terms, exact, others, given)):
            result.sweep.append(fitted)
            result.redraws += fitted.marginals
            continue
        if not textbook:
            augmented, others = _by_augmentation(others, terms, families)
            exact += augmented
        updates = exact + _fallbacks(others, terms, [*filter(is_effect, sites)]) + regressions
        if not textbook:
            updates = _with_moves(sites, terms, updates)
        result.sweep += [centring.Centred(updates, scalings)] if scalings else updates
    return result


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


def conditional_of(site: Site, terms: Sequence[Term]) -> Conditional | None:
    """An exact draw of one site given all the others."""
    updates = _by_conditionals([site], terms)[0]
    exact = len(updates) == 1 and updates[0].blocks[0].exact
    return updates[0] if exact and isinstance(updates[0], Conditional) else None


def _by_conditionals(
    sites: Sequence[Site], terms: Sequence[Term]
) -> tuple[list[Update], list[Site]]:
    """Updates that draw from conditionals in closed form, and the sites that have none."""
    labels: list[Update] = []
    scales: list[Update] = []
    normal, others = [], []
    for group in connected([site for site in sites if site.kind == "integer"], terms):
        if chains := MarkovChains.find(group, terms):
            labels.append(chains)
            continue
        for site in group:
            chains = MarkovChains.find([site], terms) if len(group) > 1 else None
            found = chains or Enumeration.find(site, terms)
            labels += [found] if found else []
            others += [] if found else [site]
    for site in (site for site in sites if site.kind != "integer"):
        if Quadratic.find([site], terms):
            normal.append(site)
        elif update := conjugate.find(site, terms) or conjugate.HalfCauchyScale.find(site, terms):
            scales.append(update)
        else:
            others.append(site)
    blocks: list[Update] = []
    for group in _jointly_normal(normal, terms):
        if joint := gaussian.find(group, terms):
            blocks += joint
            continue
        for site in group:
            alone = gaussian.find([site], terms) if len(group) > 1 else None
            blocks += alone or []
            others += [] if alone else [site]
    return labels + blocks + scales, [site for site in sites if site in others]


def _jointly_normal(sites: Sequence[Site], terms: Sequence[Term]) -> list[list[Site]]:
    """Groups in which the log density is quadratic jointly, and not just site by site."""
    groups: list[list[Site]] = []
    for linked in connected(sites, terms):
        total = sum(site.size for site in linked)
        if total > gaussian.MAX_BORDER:  # Bounds would cost a large block its structure.
            groups += [[site] for site in linked if site.bounds]
            linked = [site for site in linked if not site.bounds]
        parts = [linked] if Quadratic.find(linked, terms) else []
        for site in [] if parts else linked:
            part = next((p for p in parts if Quadratic.find([*p, site], terms)), None)
            parts += [[site]] if part is None else []
            if part is not None:
                part.append(site)
        groups += parts
    return groups


def _by_augmentation(
    sites: Sequence[Site], terms: Sequence[Term], families: Mapping[str, str]
) -> tuple[list[Update], list[Site]]:
    """Gaussian updates given auxiliary variables, and the sites that still need another update."""
    schemes = dict(augmentation.SCALE_MIXTURES)
    if _dimension(sites) > MAX_FITTED:
        # Measured: slices match Polya-Gamma with one effect, and a probit's density is dearer.
        effects = sum(map(is_effect, sites))
        links = {"log_ndtr": effects >= 1, "softplus": effects >= 2}
        schemes |= {kernel: augmentation.LINKS[kernel] for kernel in links if links[kernel]}
    found = augmentation.auxiliaries(touching(terms, *sites), families, schemes)
    augmented = [found[term].term if term in found else term for term in terms]
    normal = [site for site in sites if found and Quadratic.find([site], augmented)]
    updates: list[Update] = []
    others = list(sites)
    for group in _jointly_normal(normal, augmented):
        used = [found[term] for term in touching(found, *group)]
        linked = any(each.scheme in augmentation.LINKS.values() for each in used)
        if linked and not any(map(is_effect, group)):
            continue
        free = augmentation.weights_are_free(used, group)
        if free and (draws := gaussian.find(group, augmented)):
            updates.append(augmentation.Augmented(draws, used))
            # With rare events these draws barely move an intercept, so it keeps a second update.
            kept = [site for site in group if linked and not is_effect(site)]
            others = [site for site in others if site not in group or site in kept]
    return updates, others


def _dimension(sites: Sequence[Site]) -> int:
    return sum(math.prod(free_shape(site)) for site in sites)


def _fitted(
    sites: Sequence[Site],
    terms: Sequence[Term],
    exact: Sequence[Update],
    others: Sequence[Site],
    given: Collection[str],
) -> Fitted | None:
    """One proposal for all the sites that are left once the numerous ones are integrated out."""
    marginals: list[Conditional] = []
    for update in exact:
        if not (isinstance(update, Conditional) and _worth_integrating(update, sites)):
            continue
        if not any(touching(update.terms, *other.sites) for other in marginals):
            marginals.append(update)
    absorbed = [site for update in marginals for site in update.sites]
    rest = [site for site in sites if site not in absorbed]
    if not rest or any(site.kind == "integer" for site in rest) or _has_funnel(rest, terms):
        return None
    if _dimension(rest) > MAX_FITTED or not is_differentiable(rest, terms):
        return None
    labels = sum(site.size for site in absorbed if site.kind == "integer")
    hard = [site for site in others if site.kind != "real" or not Slice(site, terms).cheap]
    if marginals:
        if 0 < labels < ROWS_PER_DIMENSION * _dimension(rest) and not hard:
            return None
        reason = f"{', '.join(names(absorbed))} integrated out"
    elif hard and not (len(rest) == 1 and _independent(rest[0], terms)):
        children = sources(touching(terms, *hard), *hard) or "the rest"
        reason = f"{', '.join(names(hard))} not conjugate to {children}"
    else:
        return None
    reason += f"; the density of these {_dimension(rest)} elements never changes"
    return Fitted(rest, terms, marginals, any(site.name in given for site in rest), reason)


def _has_funnel(sites: Sequence[Site], terms: Sequence[Term]) -> bool:
    """Whether a scale is informed by its group effects alone: no one proposal fits such a shape."""
    if centring.has_vanishing_scale(sites, terms):
        return True
    effects = [site for site in sites if is_scaled(site)]
    return any(_only_scales(site, effects, terms) for site in sites)


def _worth_integrating(update: Conditional, sites: Sequence[Site]) -> bool:
    own = {site.variable for site in update.sites}
    if not update.blocks[0].exact or any(own & b.variables for s in sites for b in s.bounds):
        return False
    if isinstance(update, gaussian.Gaussian):
        return update.is_chain
    if isinstance(update, conjugate.Conjugate):
        if any(guard.log.variables - own for guard in update.messages.foreign):
            return False  # The marginal leaves these guards out, and other sites need them.
        site = update.site
        shapes = [node for name, node in site.parameters.items() if "concentration" in name]
        return update.integrable and any(node.variables for node in shapes)
    return True


def _independent(site: Site, terms: Sequence[Term]) -> bool:
    return site.kind == "real" and site.size > 1 and Slice(site, terms).schedule.independent


def _fallbacks(
    sites: Sequence[Site], terms: Sequence[Term], effects: Sequence[Site]
) -> list[Update]:
    """Updates that need nothing but the log density."""
    updates: list[Update] = []
    coupled = []
    for site in sites:
        if site.kind == "integer":
            updates.append(DiscreteSlice(site, terms))
            continue
        single = Slice(site, terms) if site.kind == "real" else None
        many = site.size > gaussian.SMALL_SITE or is_effect(site)
        # No one step size suits a funnel, so its scale is kept out of a Hamiltonian block.
        is_neck = site.size == 1 and _only_scales(site, effects, terms)
        if single and single.schedule.independent and (single.cheap or many or is_neck):
            updates.append(single)
        elif (
            site.family == "MultivariateNormal"
            and site.shape[-1] >= MIN_ELLIPTICAL
            and (elliptical := Elliptical.find(site, terms))
        ):
            updates.append(elliptical)
        else:
            coupled.append(site)
    for group in connected(coupled, terms):
        own = touching(terms, *group)
        first = group[0]
        if len(group) == 1 and first.kind == "real" and Slice(first, terms).schedule.independent:
            updates.append(Slice(first, terms))
        elif is_differentiable(group, own):
            reason = f"not conjugate to {sources(own, *group) or 'each other'}"
            updates.append(Hamiltonian(group, terms, reason))
        else:
            updates += [_without_gradient(site, terms) for site in group]
    return updates


def _only_scales(site: Site, effects: Sequence[Site], terms: Sequence[Term]) -> bool:
    """Whether a site scales some of these effects and meets nothing else, which makes a funnel."""
    scaled = any(site.variable in effect.parameters["scale"].variables for effect in effects)
    places = {term.place.name for term in touching(terms, site)}
    return scaled and places <= {site.name, *names(effects)}


def _without_gradient(site: Site, terms: Sequence[Term]) -> Update:
    if site.kind != "real":
        return CoordinateSlice([site], terms, "the density has no gradient")
    single = Slice(site, terms)
    many = single.schedule.one_by_one and site.size >= MIN_ELLIPTICAL
    return (Elliptical.find(site, terms) if many else None) or single


def _with_moves(
    sites: Sequence[Site], terms: Sequence[Term], updates: list[Update]
) -> list[Update]:
    """Add moves between each group effect and the sites that it is not drawn together with.

    They follow the effect's own update, whose sums over the data they can then share.
    """
    after: dict[Update, list[Update]] = {update: [] for update in updates}
    for effect in filter(is_scaled, sites):
        own = {u: b for u in updates for b in u.blocks if effect.name in b.sites}
        partners = {name for block in own.values() for name in block.sites}
        moves = after[list(own)[-1]]
        apart = [site for site in sites if site.name not in partners and site.kind == "real"]
        parents = carriers(effect)
        for site in apart:
            if site.variable in parents and site.size <= MAX_PARENT:
                moves.append(NonCentred(site, effect, terms))
        if is_effect(effect) and (shift := Shift.find(effect, apart, terms)):
            moves.append(shift)
    return [each for update, moves in after.items() for each in (update, *moves)]
