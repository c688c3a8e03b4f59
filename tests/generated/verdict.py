"""Whether default settings get a generated model right.

Quantities are compared as normal scores under the reference, cut off at 2.5. Means, squares and
products of those have light tails whatever the posterior's are, so their errors can be trusted.
"""

import itertools
import warnings
from contextlib import suppress
from typing import NamedTuple

import jax
import numpy as np
from generated.reference import EFFECTIVE_POINTS, Unsettled, weighted_draws
from monte_carlo import mean_and_error
from scipy import special

import gibbs_jax as gj

# A thousand models have some 40,000 statistics. Student's t on 63 degrees of freedom puts one of
# them beyond this once in 200 runs.
MAX_Z = 6.0
LEAST_ESS = 100  # Draws that came with no warning are not excused by a larger error than this.


class Verdict(NamedTuple):
    """`outcome` is right, warned, WRONG (with no warning), error, or unsettled (no reference)."""

    outcome: str
    detail: str
    ranks: tuple = ()


def judge(case, seed, rules=None):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            given = case.model, case.data
            given = given if rules is None else [gj.derive(*given, rules=rules)]
            draws = gj.sample(seed, *given, progress=False).draws
        except Exception as error:
            return Verdict("error", f"{type(error).__name__}: {error}")
    said = [str(w.message) for w in caught if issubclass(w.category, gj.ConvergenceWarning)]
    verdict = compare(case, draws)
    if said:
        agreement = "agrees" if verdict.outcome == "right" else verdict.outcome.lower()
        return Verdict("warned", f"{agreement}, {verdict.detail}; {said[0]}")
    return verdict


def random_rules(case, seed):
    """About half of the default rules. A subset that refuses the model is drawn again."""
    rng = np.random.default_rng([2, seed])
    for _ in range(50):
        rules = [rule for rule in gj.rules.DEFAULT if rng.random() < 0.5]
        with suppress(gj.ModelError), jax.enable_x64(True):
            gj.derive(case.model, case.data, rules=rules)
            break
    return rules


def compare(case, draws):
    """The verdict on draws shaped (chain, draw, ...)."""
    chains, length = next(iter(draws.values())).shape[:2]
    flat = {name: np.reshape(value, (chains * length, -1)) for name, value in draws.items()}
    if case.truth is not None:
        return _calibrate(case, flat)
    try:
        z, detail = _largest_gap(case, flat, chains, *weighted_draws(case))
        if z > MAX_Z:  # Blame the sampler only if a second, finer reference does too.
            again = weighted_draws(case, seed=1, effective=2 * EFFECTIVE_POINTS)
            z, detail = _largest_gap(case, flat, chains, *again)
    except Unsettled as error:
        return Verdict("unsettled", str(error))
    return Verdict("right" if z <= MAX_Z else "WRONG", detail)


def _largest_gap(case, flat, chains, exact, weights):
    ours = quantities(case, {name: flat[name] for name in exact})
    exact = quantities(case, exact)
    gaps = []
    both = zip(statistics(ours, exact, weights), statistics(exact, exact, weights), strict=True)
    for (label, name, drawn), (*_, reference) in both:
        expected, known_to, sd = weighted_moments(reference, weights)
        mean, error = mean_and_error(drawn.reshape(chains, -1))
        least, most = max(sd, 0.5) / len(drawn) ** 0.5, max(sd, 1) / LEAST_ESS**0.5
        z = abs(mean - expected) / np.hypot(np.clip(error, least, most), known_to)
        gaps.append((np.nan_to_num(z, nan=np.inf), label, name))
    z, label, name = max(gaps)
    means = f"mean of {name} {ours[name].mean():.5g} for {weights @ exact[name]:.5g}"
    return z, f"z = {z:.1f} in {label} ({means})"


def weighted_moments(values, weights):
    """The mean, its standard error and the sd."""
    mean = weights @ values
    squares = (values - mean) ** 2
    return mean, np.sqrt(weights**2 @ squares), np.sqrt(weights @ squares)


def quantities(case, draws):
    """The first, middle and last element of all that the case wants compared."""
    return {
        f"{name}[{index}]": value[:, index].astype(float)
        for name, value in case.view(draws).items()
        for index in sorted({0, value.shape[1] // 2, value.shape[1] - 1})
    }


def statistics(drawn, exact, weights):
    """Triples of a label, the name of a quantity, and a value for each draw."""
    scores = {}
    for name, values in drawn.items():
        order = np.argsort(exact[name])
        points, below = exact[name][order], np.r_[0, np.cumsum(weights[order])]
        rank = sum(below[np.searchsorted(points, values, side)] for side in ("left", "right")) / 2
        score = np.clip(special.ndtri(np.clip(rank, 0, 1)), -2.5, 2.5)
        scores[name] = np.where(np.isnan(values), np.nan, score)
        yield f"the location of {name}", name, scores[name]
        yield f"the spread of {name}", name, scores[name] ** 2
    for first, second in itertools.combinations(scores, 2):
        yield f"the dependence of {first} and {second}", first, scores[first] * scores[second]


def _calibrate(case, flat):
    """The truth is one more draw from the posterior, so nothing may tell it from ours.

    One model shows only gross faults. The `ranks` of many are uniform, which shows finer ones.
    """
    both = {n: np.vstack([np.reshape(value, (1, -1)), flat[n]]) for n, value in case.truth.items()}
    tests = {"the log likelihood": case.log_likelihood(both)}
    for name, values in both.items():
        tests[name] = values[:, 0]
        if values.shape[1] > 1:
            scores = special.ndtri((values.argsort(0).argsort(0) + 0.5) / len(values))
            tests[f"the spread of {name}"] = np.mean(scores**2, 1)
    excess = {}
    for label, values in tests.items():
        low, middle, high = np.quantile(values[1:], [0.001, 0.5, 0.999])
        reach = (values[0] - middle) / ((high if values[0] > middle else low) - middle)
        excess[label] = np.nan_to_num(reach, nan=np.inf)
    label = max(excess, key=excess.get)
    ranks = tuple(float(np.mean(values[1:] < values[0])) for values in tests.values())
    detail = f"the truth lies at {excess[label]:.2f} times the draws' range in {label}"
    # Even an exponential tail passes 2.2 times its one-in-1,000 point only once in two million.
    return Verdict("right" if excess[label] < 2.2 else "WRONG", detail, ranks[:4])
