"""The methods of a plan, and the parts for writing another. `docs/rules.md` shows how."""

from gibbs_jax.problem.model import Site, Term, log_density
from gibbs_jax.problem.plan import Block
from gibbs_jax.problem.problem import Problem
from gibbs_jax.rules import (
    augmentation,
    centring,
    conjugate,
    elliptical,
    enumeration,
    fitted,
    forward,
    gaussian,
    half_cauchy,
    hamiltonian,
    integration,
    interweaving,
    jumps,
    markov,
    noncentring,
    overrelaxed,
    shift,
    shrinkage,
    slices,
    sufficient,
    tempering,
    ties,
    whitening,
)
from gibbs_jax.rules.family import Conjugate
from gibbs_jax.rules.rule import Declined, Example, Kind, Offer, Rule
from gibbs_jax.rules.update import Conditional, Rewrite, Update

DEFAULT: tuple[Rule, ...] = (
    forward.RULE,
    centring.RULE,
    noncentring.RULE,
    sufficient.RULE,
    tempering.RULE,
    shrinkage.RULE,
    integration.RULE,
    fitted.RULE,
    whitening.RULE,
    markov.RULE,
    enumeration.RULE,
    gaussian.RULE,
    conjugate.BETA,
    conjugate.GAMMA,
    conjugate.DIRICHLET,
    conjugate.WISHART,
    half_cauchy.RULE,
    augmentation.RULE,
    slices.DISCRETE,
    elliptical.RULE,
    overrelaxed.RULE,
    slices.RULE,
    hamiltonian.RULE,
    hamiltonian.NUTS,
    slices.COORDINATES,
    interweaving.RULE,
    shift.RULE,
    ties.RULE,
    jumps.RULE,
)

__all__ = [
    "DEFAULT",
    "Block",
    "Conditional",
    "Conjugate",
    "Declined",
    "Example",
    "Kind",
    "Offer",
    "Problem",
    "Rewrite",
    "Rule",
    "Site",
    "Term",
    "Update",
    "log_density",
]
