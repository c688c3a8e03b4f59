"""Simulation-based calibration (Talts and others, 2018).

Values drawn from the prior are a draw from the posterior given the data that they generate. So
their rank among independent draws from a correct sampler is uniform. Unlike the joint-distribution
test, this starts the chains where a user's would start, so it tests warm-up and mixing too.
"""

import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jax.typing import DTypeLike

from gibbs_jax.batch import Batch, sample_batch
from gibbs_jax.checks.density import Data, JointDensity, Model, Values
from gibbs_jax.checks.ranks import Band, Extra, Quantities, Ranks, simultaneous_band
from gibbs_jax.checks.report import Discrepancy, Evidence, Report, Verdict, quoted
from gibbs_jax.checks.simulation import check_size, joint_draws, new_keys
from gibbs_jax.diagnostics.elements import Sites, site_names
from gibbs_jax.diagnostics.panels import wrapped
from gibbs_jax.driver.programs import precision
from gibbs_jax.engine import Sampler
from gibbs_jax.engine.step import Step
from gibbs_jax.engine.tracing import check_counts
from gibbs_jax.errors import ConvergenceWarning, InterruptionWarning
from gibbs_jax.labels import labels_of
from gibbs_jax.predictive.variates import generator

if TYPE_CHECKING:
    from matplotlib.figure import Figure

TITLE = "Simulation-based calibration"
FALSE_ALARM_RATE = 1e-3
# What is left of the autocorrelation may move the curve of the ranks by this many errors.
MAX_SHIFT = 0.25
WARMUP_PER_THINNING = 10
MAX_PANELS = 11
MAX_OVERLAID = 500
MAX_TITLE = 40


@dataclass(frozen=True, eq=False, repr=False)
class Calibration(Report):
    """A report that also holds the ranks.

    Attributes:
        ranks: For each quantity, how many draws were below its true value in each replicate.
        band: The limits that all quantities' ranks must keep to.
        thinning: The number of sweeps for each draw.
    """

    ranks: dict[str, np.ndarray] = field(default_factory=dict)
    band: Band | None = None
    thinning: int = 1

    def plot(self, names: Sites = None) -> "Figure":
        """The ranks' distribution functions, less the uniform one, inside their band.

        `names` may be sites or quantities. Of many, the least uniform get a panel of their own.

        The first panel overlays all quantities, and 11 more follow. The band is simultaneous over a
        whole curve, with exact coverage, and each quantity has an equal share of the false alarms.
        A curve arches up if the draws are too high, and down if they are too low. It goes up and
        then down if they are too narrow, and the other way if they are too wide.
        """
        if self.band is None:
            raise ValueError(f"There are no ranks to plot. {self.reason}")
        return plot_ranks(self.ranks, self.band, names, f"{self.title}: {self.verdict}")


def calibrate(
    key: jax.Array | int,
    model: Model,
    data: Data | None = None,
    *,
    num_replicates: int = 1000,
    sites: Sites = None,
    quantities: Extra | None = None,
    num_samples: int = 50,
    num_warmup: int = Sampler.default_warmup,
    num_chains: int = 2,
    thinning: int = 10,
    max_thinning: int = 300,
    steps: Callable[[Values], Mapping[str, Step]] | None = None,
    textbook: bool = False,
    dtype: DTypeLike = np.float64,
    progress: bool = True,
) -> Calibration:
    """Fit `model` to data simulated from it, and test that the true values rank uniformly.

    A correct sampler fails about one calibration in 1,000, however many quantities there are.

    Ranks of elements find a wrong location, spread or shape. Those of the log likelihood and log
    density find a sampler that ignores some data. `a * b`, the product of two elements' centred
    ranks for the pairs that `cross_check` uses, finds lost dependence. Ties are broken at random,
    and quantities that are constant up to rounding are left out. The check also fails if a chain
    finds no start, turns NaN or leaves the support.

    If labels can switch, rank only what does not depend on them: `sites=["ordered"]`, or `sites=[]`
    with `quantities=lambda values, data: {"mu": values["mu"].sort()}`. Ready models hide their
    unsorted sites. They keep the priors that they were built with, and `models.normal` needs its
    prior given.

    Autocorrelation would look like draws that are too narrow. So the batch is compiled and run
    again with more thinning until 100 draws are worth 86 on average, or more with more replicates.
    Warm-up is at least ten times the thinning. If `max_thinning` is not enough, the verdict is
    inconclusive.

    A replicate needs at least two chains and 100 draws in all. Replicates times draws times latent
    values, plus the simulated data, are limited to 100 million. Missing values are refused, but
    masks given as arguments are kept. A batch derives its plan without seeing the observed values,
    so `sample` may choose other updates: `cross_check` tests the fit itself.

    Args:
        data: The model's arguments. The observed ones lend only their shapes.
        num_replicates: Simulated data sets. Four times as many find half the error.
        sites: The latent and deterministic sites to rank; by default, all that are not hidden.
            The log likelihood, the log density and products of pairs are always ranked.
        quantities: A JAX function `(values, data) -> {name: array}` of more things to rank.
        num_samples: The number of draws from each chain of each replicate.
        thinning: Sweeps for each draw. It is raised until the draws are nearly independent,
            and the warm-up with it, but not beyond `max_thinning`.
        steps: A function from a replicate's data to hand-written steps, as in `sample_batch`.
        textbook: As in `derive`.
        dtype: The width of the sampler's floats.

    Raises:
        ValueError: The model cannot be simulated. `check_joint` lists the causes.
    """
    check_counts(
        num_samples=num_samples, num_warmup=num_warmup, num_chains=num_chains, thinning=thinning
    )
    check_counts(num_replicates=num_replicates, max_thinning=max_thinning)
    if num_replicates < 100 or num_chains < 2 or num_chains * num_samples < 100 or num_samples < 4:
        raise ValueError(
            "calibrate needs num_replicates of 100 or more, and 100 or more draws in each: "
            "num_chains of 2 or more, times num_samples of 4 or more."
        )
    precision(dtype)  # Refuses other widths before any work is done.
    rng, num_draws = generator(key), num_chains * num_samples
    with jax.enable_x64(True):
        joint = JointDensity(model, data)
        truth, simulated = _simulate(rng, joint, num_replicates, num_draws, dtype)
        tested = Quantities(
            joint, truth, simulated, sites, quantities, labels_of(model, joint.data)
        )
    count = len(next(iter(simulated.values())))
    run = partial(
        _sample,
        model=model,
        data=data,
        over=simulated,
        num_samples=num_samples,
        num_chains=num_chains,
        keep=list(truth),
        steps=steps,
        textbook=textbook,
        dtype=dtype,
        progress=progress,
    )
    # Draws with autocorrelation time t move the curve by up to (t - 1) / (2 * num_draws), at its
    # ends, where its standard error is (count * num_draws) ** -0.5.
    allowed = 2 * MAX_SHIFT * np.sqrt(num_draws / count)
    while True:
        warmup = max(num_warmup, WARMUP_PER_THINNING * thinning)
        batch = run(new_keys(rng), num_warmup=warmup, thinning=thinning)
        if batch.failed.any():
            reason = f"In {batch.failed.sum():,} of {count:,} replicates, a chain found no start "
            return Calibration(TITLE, "failed", reason + "or turned NaN.", thinning=thinning)
        with jax.enable_x64(True):
            found = tested.rank(rng, batch.draws, dtype)
        del batch
        if broken := [site for site, where in found.impossible.items() if where.any()]:
            reason = (
                f"In {np.any(list(found.impossible.values()), axis=0).sum():,} of {count:,} "
                f"replicates, the log density of {quoted(broken)} is not finite at some draws."
            )
            return Calibration(TITLE, "failed", reason, tuple(broken), thinning=thinning)
        time = found.times[found.varies].max(initial=1)
        if time <= 1 + allowed or thinning >= max_thinning:
            return _judge(tested, found, num_draws, thinning, mixed=time <= 1 + allowed)
        thinning = min(thinning * _further_thinning(time, allowed), max_thinning)


def _simulate(
    rng: np.random.Generator, joint: JointDensity, count: int, num_draws: int, dtype: DTypeLike
) -> tuple[Values, Values]:
    """The true values and the data of each replicate, if the model has such things."""
    if gaps := [unknown.gaps.site for unknown in joint.unknowns.values() if unknown.gaps]:
        raise ValueError(
            f"Site '{gaps[0]}' has missing values, which a batch cannot impute. The observed data "
            "lend only their shapes, so put any valid number in their place, or mask them."
        )
    latent = sum(int(np.prod(unknown.shape)) for unknown in joint.unknowns.values())
    check_size(count, num_draws * latent + joint.size)
    truth, simulated = joint_draws(rng, joint, count, dtype)
    if not (truth and simulated):
        raise ValueError(
            f"The model has no {'observed' if truth else 'latent'} site, so there is no posterior "
            "to calibrate. Pass data of the right shapes for the sites that it observes."
        )
    return {site: truth[site] for site in joint.unknowns}, simulated


def _sample(key: jax.Array, **options: Any) -> Batch:
    with warnings.catch_warnings():
        # One replicate has too few draws to be judged alone; they are judged together.
        warnings.simplefilter("ignore", ConvergenceWarning)
        warnings.simplefilter("ignore", InterruptionWarning)
        # The replicates were all drawn from one prior, so they must all be fitted with it.
        batch = sample_batch(key, draws=True, fixed_priors=True, **options)
    if batch.interrupted:
        raise KeyboardInterrupt
    return batch


def _further_thinning(time: float, allowed: float) -> int:
    """The factor that leaves half the allowed excess, if the correlations decay geometrically."""
    correlation, target = ((t - 1) / (t + 1) for t in (time, 1 + allowed / 2))
    # The slowest replicates decay more slowly than the average, so aim beyond.
    return int(np.ceil(1.5 * np.log(target) / np.log(correlation)))


def _judge(
    tested: Quantities, found: Ranks, num_draws: int, thinning: int, mixed: bool
) -> Calibration:
    kept = np.flatnonzero(found.varies)
    if not kept.size:
        reason = "Nothing varied, so there was nothing to rank."
        return Calibration(TITLE, "inconclusive", reason, thinning=thinning)
    count = len(found.ranks)
    band = simultaneous_band(count, num_draws + 1, FALSE_ALARM_RATE / len(kept))
    scores = band.z_scores(band.counts(found.ranks[:, kept]))
    rows = []
    for index, curve in zip(kept, scores, strict=True):
        z, text = float(curve[np.abs(curve).argmax()]), f"ranks of {tested.names[index]}"
        if abs(z) > band.limit:
            text += f" (draws too {_symptom(found.ranks[:, index], num_draws)})"
        rows.append(Discrepancy(tested.sites[index], text, z))
    evidence = Evidence(tuple(sorted(rows, key=lambda row: -abs(row.z))), len(kept), band.limit)

    slowest = kept[found.times[kept].argmax()]
    basis = f"over {count:,} simulated data sets, thinned by {thinning:,}. {evidence}"
    verdict: Verdict
    if not mixed:
        verdict = "inconclusive"
        reason = (
            f"Thinned by {thinning:,}, the {num_draws:,} draws of {tested.names[slowest]} are "
            f"worth only {num_draws / found.times[slowest]:.0f} independent ones. Raise "
            "max_thinning, or narrow the priors. If labels can switch, rank only what does not "
            "depend on them, with `sites` or `quantities`."
        )
    elif evidence.rejects:
        verdict, reason = "failed", f"The true values do not rank uniformly {basis}"
    else:
        verdict, reason = "passed", f"The true values rank uniformly {basis}"
    at_fault = evidence.at_fault if verdict == "failed" else ()
    ranks = {tested.names[index]: found.ranks[:, index] for index in kept}
    return Calibration(TITLE, verdict, reason, at_fault, evidence, ranks, band, thinning)


def _symptom(ranks: np.ndarray, num_draws: int) -> str:
    """What is most wrong with the draws, by the mean and the spread of the true values' ranks."""
    centred, uniform = ranks - num_draws / 2, np.arange(num_draws + 1) - num_draws / 2
    shift = centred.mean() / uniform.std()
    spread = ((centred**2).mean() - uniform.var()) / (uniform**2).std()
    if abs(shift) > abs(spread):
        return "low" if shift > 0 else "high"
    return "narrow" if spread > 0 else "wide"


def plot_ranks(ranks: dict[str, np.ndarray], band: Band, names: Sites, title: str) -> "Figure":
    """All quantities in one panel, then the least uniform of them in a panel each."""
    from matplotlib.collections import LineCollection

    chosen = _chosen(list(ranks), names)
    counts = band.counts(np.stack([ranks[name] for name in chosen], axis=1))
    distance = np.abs(band.z_scores(counts)).max(axis=1)
    worst = np.argsort(-distance, kind="stable")
    colours = np.where(distance > band.limit, "C3", "C0")
    x = np.r_[0, band.shares, 1]

    def curve(counts: np.ndarray) -> np.ndarray:
        return np.r_[0, counts / band.size - band.shares, 0]

    panels = [(chosen[index], [index]) for index in np.sort(worst[:MAX_PANELS])]
    if len(chosen) > MAX_OVERLAID:
        panels.insert(0, (f"The least uniform {MAX_OVERLAID}", list(worst[:MAX_OVERLAID][::-1])))
    elif len(chosen) > 1:
        panels.insert(0, (f"All {len(chosen)} quantities", list(worst[::-1])))
    if len(chosen) > MAX_PANELS:
        title += f"\nThe {MAX_PANELS} least uniform of {len(chosen):,} quantities have a panel each"

    figure, grid = wrapped(len(panels), 4.0, 2.3, sharey=True)
    for axes, (name, members) in zip(grid, panels, strict=True):
        axes.fill_between(x, curve(band.lower), curve(band.upper), color="0.88", linewidth=0)
        lines = [np.column_stack([x, curve(counts[index])]) for index in members]
        opacity = np.where(colours[members] == "C3", 1, max(0.15, len(members) ** -0.3))
        axes.add_collection(
            LineCollection(lines, colors=list(colours[members]), alpha=opacity, linewidths=1)
        )
        axes.autoscale_view()
        shown = name if len(name) <= MAX_TITLE else name.replace(" * ", " *\n")
        axes.set_title(shown, fontsize="medium", parse_math=False)
    figure.suptitle(title)
    figure.supxlabel("Share of the draws below the true value", fontsize="medium")
    figure.supylabel("ECDF less uniform", fontsize="medium")
    return figure


def _chosen(known: list[str], names: Sites) -> list[str]:
    """The quantities that are named, or that are elements of a named site."""
    if names is None:
        return known
    chosen = []
    for name in site_names({}, names, None):
        found = [x for x in known if x == name or (x.startswith(f"{name}[") and " * " not in x)]
        if not found:
            raise ValueError(
                f"No site or quantity {name!r} was ranked. The quantities are the keys of "
                f"`ranks`, such as {', '.join(known[:5])}."
            )
        chosen += found
    if not chosen:
        raise ValueError("There are no ranks to plot. Name at least one site.")
    return list(dict.fromkeys(chosen))
