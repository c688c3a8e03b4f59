"""What `sample` warns about when a run has ended."""

import warnings
from typing import NamedTuple

import numpy as np

from gibbs_jax.diagnostics.convergence import convergence_problems
from gibbs_jax.diagnostics.nested import nested_problems
from gibbs_jax.engine.state import is_float
from gibbs_jax.engine.step import Doubt
from gibbs_jax.errors import Message
from gibbs_jax.fit import ConvergenceWarning, Fit

_MAX_LINES = 8


class Findings(NamedTuple):
    """What a run knows that its fit does not. Only `moving` sites should mix."""

    moving: list[str]
    not_finite: set[str]
    doubts: dict[str, Doubt]


def is_finite(draws: np.ndarray) -> bool:
    return not is_float(draws) or bool(
        np.isfinite([draws.min(initial=0), draws.max(initial=0)]).all()
    )


def warn_about(fit: Fit, findings: Findings, stacklevel: int) -> None:
    """Warn of an interruption, and once about everything that puts the draws in doubt."""
    if fit.interrupted:
        message = f"Interrupted: returning the first {fit.num_samples:,} draws of each chain."
        warnings.warn(message, stacklevel=stacklevel + 1)
    not_finite = sorted(findings.not_finite & fit.draws.keys())
    problems = [_not_finite(name, fit.draws[name]) for name in not_finite]
    for name, doubt in findings.doubts.items():
        if (count := doubt.count.sum()) > 0:
            problems.append(doubt.message or f"{name}: {count:,.0f}. The draws may be biased.")
    exempt = {*not_finite, *fit.labels.hidden}
    unmixed = _unmixed(fit, [name for name in findings.moving if name not in exempt])
    problems = [problem for problem in problems if problem] + unmixed
    if len(problems) > _MAX_LINES:
        table = Message("{fit.summary()}") if fit.draws else "fit.running"
        problems[_MAX_LINES:] = [Message("And {} more: see {}.", len(problems) - _MAX_LINES, table)]
    if unmixed and fit.superchains:
        problems.append("Raise num_warmup to forget the starts, and num_chains for more draws.")
    elif unmixed:
        look = Message("{fit.plot()}") if fit.draws else "fit.running"
        problems.append(Message("Raise {num_warmup} and {num_samples}, and look at {}.", look))
    if problems:
        warnings.warn(Message.lines(problems), ConvergenceWarning, stacklevel=stacklevel + 1)


def _unmixed(fit: Fit, sites: list[str]) -> list[str]:
    problems = []
    if stored := {name: fit.draws[name] for name in sites if name in fit.draws}:
        if fit.superchains:
            problems = nested_problems(stored, fit.superchains, fit.labels)
        else:
            problems = convergence_problems(stored, fit.labels)
    if fit.running:
        problems += fit.running.problems([name for name in sites if name not in stored])
    return problems


def _not_finite(name: str, draws: np.ndarray) -> str:
    if count := sum(np.count_nonzero(np.isnan(chain)) for chain in draws):
        return (
            f"Site {name!r}: {count:,} values are NaN, though the state that they come from is not."
        )
    count = sum(np.count_nonzero(np.isinf(chain)) for chain in draws)
    cause = "A very vague prior can overflow like this; otherwise the chain has diverged."
    return f"Site {name!r}: {count:,} values are infinite. {cause}" if count else ""
