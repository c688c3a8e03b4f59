"""Find the sites whose chains have not converged, at a small share of the cost of sampling.

Rank statistics of every element would cost more than drawing them. So a rough score on thinned
draws picks suspects, and only the worst few get R-hat and effective sample sizes.
"""

from statistics import NormalDist

import numpy as np

from gibbs_jax.diagnostics.elements import BLOCK_VALUES, Draws, chosen, element_name, take
from gibbs_jax.diagnostics.mixing import Mixing
from gibbs_jax.labels import Labels

MIN_ESS = 100
MIN_RHAT_LIMIT = 1.01
MIN_DRAWS = 8
SUSPECTS = 4

# Draws of one element, over all chains, that the two screens and the verdict look at.
ROUGH_DRAWS, FINE_DRAWS, VERDICT_DRAWS = 256, 4096, 32768


def convergence_problems(draws: Draws, labels: Labels | None = None) -> list[str]:
    """One line for each site that is stuck or has not mixed; empty if all is well."""
    hidden = labels.hidden if labels else ()
    sites = {site: v for site, v in chosen(draws, None, None).items() if site not in hidden}
    elements = sum(values[0, 0].size for values in sites.values())
    with np.errstate(all="ignore"):
        found = {site: _problem(site, values, elements, labels) for site, values in sites.items()}
    return [f"Site '{site}': {problem}." for site, problem in found.items() if problem]


def rhat_limit(chains: int, elements: int) -> float:
    """The R-hat that the worst of this many well-mixed elements passes in 1% of runs.

    Well mixed means 400 effective draws, and at least 10 in each half of a chain. The variance
    of the half-chain means is a scaled chi-square, here by Wilson and Hilferty's cube root.
    """
    variance = 2 / (9 * (2 * chains - 1))
    ratio = (1 - variance - NormalDist().inv_cdf(0.01 / elements) * variance**0.5) ** 3
    return max(MIN_RHAT_LIMIT, (1 + ratio / max(10, 200 / chains)) ** 0.5)


def _problem(site: str, values: np.ndarray, elements: int, labels: Labels | None) -> str | None:
    chains, draws = values.shape[:2]
    if draws < MIN_DRAWS:
        return f"{draws} draws a chain are too few to judge convergence"
    limit = rhat_limit(chains, elements)
    continuous = values.dtype.kind == "f"
    fine = _thinned(values, max(32, FINE_DRAWS // chains))

    candidates = np.arange(values[0, 0].size)
    shortlist = max(SUSPECTS, 16 // (1 + chains // 64), len(candidates) // 64)
    if len(candidates) > shortlist:
        wanted = max(MIN_DRAWS, 64 // chains, min(ROUGH_DRAWS // chains, draws // 16))
        rough = _thinned(values, wanted)
        score = _suspicion(rough.reshape(*rough.shape[:2], -1), limit)
        candidates = np.argsort(-score)[:shortlist]
    score = _suspicion(take(fine, candidates), limit)
    if continuous and not score.any() and np.allclose(values, values[:1, :1], 1e-14, 0):
        return "every draw is the same, so the sampler never moved it"

    for worst in np.argsort(-score)[:SUSPECTS]:
        if score[worst] < 1:
            break
        index = candidates[worst]
        series = take(_thinned(values, max(128, VERDICT_DRAWS // chains)), index)
        if fault := _verdict(series.astype(float), limit, continuous):
            name = element_name(site, values.shape[2:], index, labels)
            return f"{name if values.ndim > 2 else 'it'} {fault}"
    return None


def _thinned(values: np.ndarray, wanted: int) -> np.ndarray:
    """A view of `wanted` draws a chain or more. An odd stride keeps alternating chains moving."""
    stride = (max(1, values.shape[1] // wanted) - 1) | 1
    return values[:, (values.shape[1] - 1) % stride :: stride]


def _suspicion(values: np.ndarray, limit: float) -> np.ndarray:
    """A score for each series of (chain, draw, element): 0 if constant, from 1 if suspect."""
    step = max(16, BLOCK_VALUES // (values.shape[0] * values.shape[1]))
    starts = range(0, values.shape[2], step)
    return np.concatenate([_block_suspicion(values[..., i : i + step], limit) for i in starts])


def _block_suspicion(values: np.ndarray, limit: float) -> np.ndarray:
    chains, draws, count = values.shape
    batches = min(max(1, 16 // chains), draws // 4)  # in each half of a chain
    length = draws // (2 * batches)
    values = values[:, draws - 2 * batches * length :]
    continuous = values.dtype.kind == "f"
    # NumPy reduces quickly only along a long axis that is contiguous in memory.
    values = values.astype(float, order="C") if count >= 16 else _series_major(values)

    # Clipping stands in for ranks: a heavy tail would hide chains that disagree.
    sample = values.reshape(-1, count)
    sample = np.sort(sample[:: max(1, len(sample) // 31) | 1].T)
    low, middle, high = sample[:, [sample.shape[1] * tenth // 10 for tenth in (1, 5, 9)]].T
    clip = continuous & (low < high)
    scale = np.where(clip, high - low, 1)
    unit = values - middle
    finite = np.isfinite(unit.sum(axis=(0, 1)))
    unit /= scale
    np.maximum(unit, np.where(clip, (low - middle) / scale, -np.inf), out=unit)
    np.minimum(unit, np.where(clip, (high - middle) / scale, np.inf), out=unit)

    score = np.zeros(count)
    for series in (unit, np.abs(unit)):
        means = np.einsum("hbdi->hbi", series.reshape(2 * chains, batches, length, count)) / length
        total = np.einsum("cdi,cdi->i", series, series) / (means[..., 0].size * length)
        total -= means.mean(axis=(0, 1)) ** 2
        between = means.mean(axis=1).var(axis=0, ddof=1)
        excess = between / total - 1 / (batches * length)  # about R-hat squared, less 1
        ess = 2 * chains * batches * total / means.var(axis=(0, 1))
        score = np.fmax(score, np.fmax(2 * excess / (limit**2 - 1), 3 * MIN_ESS / ess))
    if continuous:
        # Among many chains, one that is frozen or far away hardly moves R-hat. Clipped, either
        # is flat. Values with an atom, such as a spike at zero, are flat by right.
        flat = (unit == unit[:, :1]).all(axis=1).any(axis=0)
        atom = (np.diff(sample) == 0).sum(axis=1) > sample.shape[1] // 4
        score = np.where(flat & clip & ~atom, score + 2, score)
        # A constant that is computed, such as a correlation's diagonal, wobbles by rounding.
        rounding = 4 * np.spacing(np.abs(middle))
        level = np.flatnonzero(high - low <= rounding)
        score[level[np.ptp(values[..., level], axis=(0, 1)) <= 2 * rounding[level]]] = 0
    return np.where(finite, score, np.inf)


def _series_major(values: np.ndarray) -> np.ndarray:
    return np.moveaxis(np.moveaxis(values, 2, 0).astype(float, order="C"), 0, 2)


def _verdict(series: np.ndarray, limit: float, continuous: bool) -> str | None:
    """What is wrong with one element's (chain, draw) series, as the predicate of a sentence."""
    if not np.isfinite(series).all():
        return "has draws that are not finite"
    if np.ptp(series) == 0:
        return None
    frozen = np.ptp(series, axis=1) == 0
    if frozen.all():
        return "is stuck at different values in different chains"
    if continuous:
        revisited = series[~frozen, series.shape[1] // 2 :]
        for chain in np.flatnonzero(frozen)[:SUSPECTS]:
            if series[chain, 0] not in revisited:
                return f"never moved in chain {chain}"

    mixing = Mixing(series[None])
    rhat, bulk, tail = mixing.rhat()[0], mixing.ess_bulk()[0], mixing.ess_tail()[0]
    if rhat > limit or np.fmin(bulk, tail) < MIN_ESS:
        sizes = f"bulk ESS {bulk:.0f}" + (f", tail ESS {tail:.0f}" if tail > 0 else "")
        return f"has not mixed (R-hat {rhat:.3f}, {sizes})"

    centres = np.abs(mixing.scores.reshape(len(series), -1).mean(axis=1))
    if continuous and centres.max() > max(1.5, 10 * np.median(centres)):
        return f"lies apart from the other chains in chain {centres.argmax()}"
    return None
