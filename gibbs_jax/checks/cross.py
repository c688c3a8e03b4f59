"""Compare a fit with an independent run of NUTS."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jax import lax
from scipy import special

from gibbs_jax.checks.density import Data, JointDensity, Model, quick_jit
from gibbs_jax.checks.nuts import run_nuts
from gibbs_jax.checks.report import (
    LOG_DENSITY,
    Elements,
    Evidence,
    Inconclusive,
    Report,
    Scores,
    Verdict,
    weigh,
)
from gibbs_jax.diagnostics import convergence_problems, ess_mean, plot_overlay
from gibbs_jax.diagnostics.elements import Sites, checked, site_names, undefined
from gibbs_jax.diagnostics.tables import Table
from gibbs_jax.fit import Fit
from gibbs_jax.labels import Labels, as_sites, labels_of

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Draws = dict[str, np.ndarray]

TITLE = "Cross-check against NUTS"
FALSE_ALARM_RATE = 1e-3
MAX_DIVERGENT_SHARE = 0.01
QUANTILES = (0.025, 0.25, 0.5, 0.75, 0.975)
MAX_DRAWS = 200_000
ELEMENTS_SHOWN = 12


@dataclass(frozen=True, eq=False, repr=False)
class CrossCheck(Report):
    """A report that also holds the draws that were compared."""

    draws: Draws = field(default_factory=dict)
    nuts_draws: Draws = field(default_factory=dict)
    labels: Labels = field(default_factory=Labels)

    def plot(self, sites: Sites = None) -> "Figure":
        """The marginal densities from the fit and from NUTS, drawn over each other."""
        if not self.nuts_draws:
            raise ValueError(f"NUTS was not run, so there is nothing to overlay. {self.reason}")
        return plot_overlay({"Gibbs": self.draws, "NUTS": self.nuts_draws}, sites, self.labels)

    def _tables(self) -> list[Table]:
        if not self.nuts_draws:
            return []
        elements = Elements(self.draws, self.labels)
        table = [["", "Mean", "NUTS mean", "SD", "NUTS SD"]]
        for index in elements.spread(ELEMENTS_SHOWN):
            both = [elements.series(side, index) for side in (self.draws, self.nuts_draws)]
            figures = [f"{x.mean():.5g}" for x in both] + [f"{x.std():.4g}" for x in both]
            table.append([elements.label(index)[1], *figures])
        return [table, *super()._tables()]


def cross_check(
    key: jax.Array | int,
    model: Model,
    data: Data | None,
    fit: Any,
    *,
    num_samples: int = 2000,
    num_warmup: int = 1000,
    num_chains: int = 4,
) -> CrossCheck:
    """Do `fit` and NumPyro's NUTS agree on the posterior of `model(**data)`?

    Means, sds, quantiles, cross-moments and the log density are compared in units of Monte Carlo
    error. `fit` may also be a dict of draws. The options set the size of the NUTS run.
    Sites that the model's labels hide count only through the log density.

    Five quantiles are compared. Cross-moments cover all pairs among 24 elements shared out over the
    sites, and all neighbours. Moments are taken with the outer 0.1% of each tail clipped, so heavy
    tails can be compared too. The log density needs every latent site to have been kept.

    NUTS starts from dispersed points. Discrete sites get a Metropolis move for each element between
    its trajectories. Each evaluates the whole density, so the limit is 1,000 discrete elements.

    The verdict is inconclusive if either run has a convergence problem, if over 1% of the
    trajectories diverge, or if some diverge and the difference is under twice the limit.
    """
    given = checked(fit if isinstance(fit, Mapping) else fit.draws)
    given = as_sites(model, data or {}, given)
    chains, length = next((x.shape[:2] for x in given.values()), (1, 1))
    stride = -(-length // max(100, MAX_DRAWS // chains)) | 1
    given = {site: values[:, ::stride] for site, values in given.items()}
    with jax.enable_x64(True):
        joint = JointDensity(model, data)
    labels = fit.labels if isinstance(fit, Fit) else labels_of(model, joint.data)
    given = {site: x for site, x in given.items() if not undefined(site, x, labels).any()}
    shown = [site for site in given if site in joint.unknowns and site not in labels.hidden]
    if problems := convergence_problems({site: given[site] for site in shown}, labels=labels):
        reason = f"The fit has not converged, so run it for longer. {' '.join(problems[:3])}"
        return CrossCheck(TITLE, "inconclusive", reason)
    try:
        sizes = {"num_samples": num_samples, "num_warmup": num_warmup, "num_chains": num_chains}
        reference, diverged = run_nuts(key, model, data, **sizes)
        ours, theirs = (
            {site: side[site] for site in site_names(side, None, labels)}
            for side in _comparable(joint, given, reference)
        )
        evidence = weigh(_differences(ours, theirs, labels), FALSE_ALARM_RATE)
    except Inconclusive as error:
        return CrossCheck(TITLE, "inconclusive", str(error))

    verdict, reason = _judge(evidence, _moving(ours), _moving(theirs), diverged, labels)
    if LOG_DENSITY not in ours:
        reason += " The log density was not compared, because the fit lacks some latent sites."
    sites = evidence.at_fault if verdict == "failed" else ()
    return CrossCheck(TITLE, verdict, reason, sites, evidence, ours, theirs, labels)


def _judge(
    evidence: Evidence, ours: Draws, theirs: Draws, diverged: np.ndarray, labels: Labels
) -> tuple[Verdict, str]:
    divergences = f"{diverged.sum()} of NUTS's {diverged.size:,} trajectories diverged."
    if LOG_DENSITY in ours and not np.isfinite(ours[LOG_DENSITY]).all():
        return "failed", "The fit has draws at which the model's log density is not finite."
    if problems := convergence_problems(ours, labels=labels):
        return "inconclusive", f"The fit has not converged, so run it for longer. {problems[0]}"
    if problems := convergence_problems(theirs, labels=labels):
        return "inconclusive", (
            f"NUTS has not converged. {problems[0]} Raise num_samples, or use check_joint."
        )
    # A few divergences can bias NUTS a little, but cannot explain a gross difference.
    doubtful = diverged.any() and evidence.limit < evidence.max_z < 2 * evidence.limit
    if doubtful or diverged.mean() > MAX_DIVERGENT_SHARE:
        return "inconclusive", f"{divergences} Its draws may be biased; use check_joint. {evidence}"
    note = f" {divergences}" if diverged.any() else ""
    if evidence.rejects:
        return "failed", f"The two samplers disagree. {evidence}{note}"
    return "passed", f"The two samplers agree. {evidence}{note}"


def _moving(draws: Draws) -> Draws:
    """A deterministic site may be constant by right."""
    return {site: values for site, values in draws.items() if (values != values[:1, :1]).any()}


def _comparable(joint: JointDensity, given: Draws, reference: Draws) -> tuple[Draws, Draws]:
    """The sites that both runs have, and the log density if the fit has all that it needs."""
    shared = [site for site in given if site in reference and given[site].size]
    if not shared:
        raise ValueError(
            f"The fit has the sites {', '.join(given)}, and the model has {', '.join(reference)}. "
            "Use the model's names for the sites of the fit."
        )
    for site in shared:
        if given[site].shape[2:] != reference[site].shape[2:]:
            raise ValueError(
                f"Site '{site}' has shape {given[site].shape[2:]} in the fit and "
                f"{reference[site].shape[2:]} in the model. Pass the model and data of the fit."
            )
    ours, theirs = ({site: side[site] for site in shared} for side in (given, reference))
    if set(joint.unknowns) <= set(shared):
        with jax.enable_x64(True):
            along_chain = quick_jit(lambda draws: lax.map(lambda x: joint(joint.pick(x)), draws))
            for side in (ours, theirs):
                flat = {n: side[n].reshape(-1, *side[n].shape[2:]) for n in joint.unknowns}
                side[LOG_DENSITY] = np.asarray(along_chain(flat)).reshape(side[shared[0]].shape[:2])
    return ours, theirs


def _differences(ours: Draws, theirs: Draws, labels: Labels) -> Iterator[Scores]:
    elements = Elements(ours, labels)

    def both(indices: np.ndarray) -> list[np.ndarray]:
        return [elements.series(side, indices) for side in (ours, theirs)]

    for block in elements.blocks(np.arange(elements.count)):
        raw = both(block)
        unit = _standardized(raw)
        yield elements.scores(_z_scores(unit), "mean", block)
        yield elements.scores(_z_scores([x**2 for x in unit]), "sd", block)
        for p, cut in zip(QUANTILES, np.quantile(_pooled(raw), QUANTILES, axis=0), strict=True):
            below = [x <= cut + 1e-13 * np.abs(cut) for x in raw]
            yield elements.scores(_z_scores(below), f"{100 * p:g}% quantile", block)
    for left, right in (block.T for block in elements.blocks(elements.pairs())):
        sides = zip(_standardized(both(left)), _standardized(both(right)), strict=True)
        z = _z_scores([x * y for x, y in sides])
        yield elements.scores(z, "cross-moment", left, right)


def _pooled(sides: list[np.ndarray]) -> np.ndarray:
    return np.concatenate([x.reshape(-1, x.shape[2]) for x in sides])


def _standardized(sides: list[np.ndarray]) -> list[np.ndarray]:
    """Both runs on one scale. Clipping the far tails gives heavy-tailed sites an error too."""
    pooled = _pooled(sides)
    low, high = np.quantile(pooled, [0.001, 0.999], axis=0)
    centre = pooled.clip(low, high).mean(axis=0)
    scale = np.where(high - low > 1e-13 * np.abs(centre), high - low, np.inf)
    return [(x.clip(low, high) - centre) / scale for x in sides]


def _z_scores(sides: list[np.ndarray]) -> np.ndarray:
    """The difference between the means of the two runs, over its Monte Carlo error."""
    ours, theirs = (x.astype(float) for x in sides)
    # Pooling the variance, and lending one run's autocorrelation time to another that never saw
    # a rare event, keeps skewed statistics from raising false alarms.
    pooled = _pooled([ours, theirs])
    squares = (pooled - pooled.mean(axis=0)) ** 2
    variance = np.where(squares.any(axis=0), squares.mean(axis=0), np.nan)
    kurtosis = (squares**2).mean(axis=0) / variance**2
    sizes = np.array([[x[..., 0].size] for x in (ours, theirs)])
    times = sizes / np.array([ess_mean(ours), ess_mean(theirs)])
    longest = np.fmax.reduce(times, initial=1)
    ess = sizes / np.where(np.isnan(times), longest, times)
    error = np.sqrt(variance * (1 / ess).sum(axis=0))
    t = (ours.mean(axis=(0, 1)) - theirs.mean(axis=(0, 1))) / error
    # The error is itself an estimate, and a poorer one the more it rests on rare draws.
    tail = special.stdtr(2 + ess.min(axis=0) / (2 + kurtosis), -np.abs(t))
    return -np.sign(t) * special.ndtri(np.maximum(tail, 1e-300))
