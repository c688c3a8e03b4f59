"""The two measurements, the same for every sampler: the warm rate, and the time to an answer."""

import math
from typing import Any, NamedTuple

import numpy as np

from gibbs_jax.diagnostics import ess_bulk, ess_mean, rhat
from harness.process import OutOfTime, Process

ANSWER_ESS, ANSWER_RHAT, ANSWER_CHAINS, ANSWER_DRAWS = 1000, 1.01, 4, 500
# A run is lengthened until it has the wanted ESS. Short of the trusted one, it is not converged.
WANTED_ESS, TRUSTED_ESS, TRUSTED_RHAT = 300, 100, 1.05
PILOT_DRAWS = 100
# The fastest samplers stop early, or ranking their draws would take longer than making them.
MOST_NUMBERS = 4_000_000


class Effort(NamedTuple):
    """Seconds to sample for, the most to lengthen that to, and the most for any one request."""

    seconds: float
    longest: float
    limit: float
    chains: int


def _mixing(draws: np.ndarray) -> tuple[float, float]:
    """The least ESS and the largest R-hat. An element that never moved has mixed not at all."""
    ess, largest = float(np.min(ess_bulk(draws))), float(np.max(rhat(draws)))
    return (ess, largest) if math.isfinite(ess + largest) else (0.0, math.inf)


def rate(process: Process, seed: int, effort: Effort) -> dict[str, Any]:
    """Least bulk ESS per second of sampling. The first request, which compiles, is never timed."""
    count = PILOT_DRAWS
    pilot = reply = process.draw(seed, effort.chains, count, effort.limit)
    megabytes = process.peak_megabytes()
    most = max(count, MOST_NUMBERS // pilot.draws[:, 0].size)
    wanted = effort.seconds
    while True:
        count = int(np.clip(count * wanted / max(reply.sampling, 1e-6), PILOT_DRAWS, most))
        reply = process.draw(seed, effort.chains, count, effort.limit)
        if count < most and reply.sampling < 0.6 * wanted:
            continue
        ess, largest = _mixing(reply.draws)
        if ess >= WANTED_ESS or count == most or reply.sampling >= 0.6 * effort.longest:
            break
        wanted = min(effort.longest, reply.sampling * max(2, 1.5 * WANTED_ESS / max(ess, 1)))
    return {
        "rate": ess / reply.sampling,
        "whole_rate": ess / reply.whole,
        "ess": ess,
        "rhat": largest,
        "converged": ess >= TRUSTED_ESS and largest < TRUSTED_RHAT,
        "draws": count * effort.chains,
        "sampling": reply.sampling,
        "warmup": reply.warmup / effort.chains,
        "setup": pilot.elapsed - pilot.sampling - pilot.warmup,
        "divergent": reply.divergent,
        "cpu_share": reply.cpu_share if reply.elapsed > 0.2 else pilot.cpu_share,
        "megabytes": megabytes,
        "mean": reply.draws.mean(axis=(0, 1)).tolist(),
        "mcse": (reply.draws.std(axis=(0, 1)) / np.sqrt(ess_mean(reply.draws))).tolist(),
    }


def extrapolated_start(first: dict[str, Any]) -> dict[str, Any]:
    """The time to an answer, from the first `rate` that a process measured."""
    sampling = max(
        ANSWER_ESS / first["rate"],
        ANSWER_CHAINS * ANSWER_DRAWS * first["sampling"] / first["draws"],
    )
    seconds = first["setup"] + ANSWER_CHAINS * first["warmup"] + sampling
    return {"seconds": seconds, "how": "extrapolated", "megabytes": first["megabytes"]}


def start(process: Process, seed: int, effort: Effort) -> dict[str, Any]:
    """Seconds from the start of the process to four chains with ESS 1,000 and R-hat under 1.01.

    Runs that fall short are not charged: the time is that of starting, compiling and warming up,
    plus the sampling of the first run that is long enough.
    """
    count = ANSWER_DRAWS
    try:
        reply = process.draw(seed, ANSWER_CHAINS, count, effort.limit)
    except OutOfTime:
        return {"seconds": effort.limit, "how": "more than"}
    ready, megabytes = reply.elapsed - reply.sampling, process.peak_megabytes()
    cpu_share = reply.cpu_share
    while True:
        ess, largest = _mixing(reply.draws)
        if ess >= ANSWER_ESS and largest < ANSWER_RHAT:
            how, sampling = "measured", reply.sampling
            break
        shortfall = max(ANSWER_ESS / max(ess, 1), 1.0)
        growth = math.ceil(min(1.2 * shortfall, 8))
        if growth * reply.sampling > effort.longest or growth * reply.draws.size > MOST_NUMBERS:
            trusted = TRUSTED_ESS <= ess < ANSWER_ESS and largest < TRUSTED_RHAT
            how = "extrapolated" if trusted else "more than"
            sampling = reply.sampling * (shortfall if trusted else 1)
            break
        count *= growth
        reply = process.draw(seed, ANSWER_CHAINS, count, effort.limit)
    return {
        "seconds": ready + sampling,
        "how": how,
        "cpu_share": cpu_share,
        "megabytes": megabytes,
        "ess": ess,
        "rhat": largest,
    }
