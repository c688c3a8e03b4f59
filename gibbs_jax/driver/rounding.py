"""Refusing a float32 run whose rounding matters, by repeating a little of it in float64.

There are three trials. The first makes the same sweeps with the same random numbers in both widths,
which shows what the arithmetic loses. The second weighs those sweeps' draws under the model's data
as given and as rounded, which shows what was lost before any arithmetic. The third, for chains that
creep, asks whether the sampler that is derived for float64 would stride from the same points.
"""

import operator
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise
from typing import Any

import jax
import numpy as np

from gibbs_jax.driver.programs import derived
from gibbs_jax.driver.runner import Runner
from gibbs_jax.engine import Sampler, graph
from gibbs_jax.engine.compiling import Recent, compiled, settings
from gibbs_jax.engine.program import Program
from gibbs_jax.engine.state import is_key, named_leaves, with_keys
from gibbs_jax.engine.step import Key, State, is_bookkeeping
from gibbs_jax.engine.tracing import MAX_ITERATIONS, Chain, Phase
from gibbs_jax.engine.widening import in_float64
from gibbs_jax.errors import PrecisionError
from gibbs_jax.problem.density import densities, environment
from gibbs_jax.problem.model import Model
from gibbs_jax.random import fold_in

SWEEPS = 64
# Errors are measured in an element's mean move, which is 1.13 sd for independent normal draws.
MAX_USUAL_ERROR = 0.02
MAX_MEAN_ERROR = 0.15  # About the share of accept-reject decisions that rounding may reverse.
MAX_LOG_DENSITY_ERROR = 0.05  # Its sd over draws. A shift of that many sds in a mean gives this.
# Between equal kernels, one normal move is 4 times another in 16% of sweeps. In 60%, the slower
# kernel needs 30 times the sweeps.
STRIDE, MAX_OUTSTRIDDEN = 4, 0.6
_CREEPING = 0.6  # The autocorrelation from which the third trial is worth its compilation.
_MAX_ELEMENTS = 2**14  # compared in one site
_CONSTANT = 1e-6  # float64 has 2e-9 of the rounding of float32.
_POINTS = 8  # at which the log density is compared
_ITERATIONS = np.arange(SWEEPS + 1, dtype=np.int32) + MAX_ITERATIONS  # No chain gets so far.
_recent = Recent(16)
_REMEDY = (
    "Leave `dtype` at float64, or centre and scale the data, so that every parameter is within "
    "about 10,000 posterior standard deviations of zero."
)


def check_rounding(sampler: Sampler, chain: Chain, runner: Runner) -> None:
    """Raise `PrecisionError` if float32 is too narrow where chain 0 stands. It is not moved."""
    if jax.config.jax_enable_x64:
        return
    first = jax.tree.map(lambda leaf: leaf[0], runner.stacked(lambda x: (x.key, x.state)))
    key, start = with_keys(jax.device_put(first), chain.sampling.step.code.inputs)
    narrow, wide = _sweeps(chain)
    programs = jax.device_put((chain.sampling, chain.keep))
    state, moving, rounded, exact, points = start, _sites(start), [], [], []
    for sweep, iteration in enumerate(_ITERATIONS):
        with jax.enable_x64(True):
            exact.append(_sites(*wide(*programs, key, iteration, state)))
        state, kept = narrow(*programs, key, iteration, state)
        rounded.append(_sites(state, kept))
        points += [state] if (sweep + 1) % (SWEEPS // _POINTS) == 0 else []
    if derived(sampler):
        _compare_data(sampler, points)
    for name in rounded[0]:
        paths = (np.stack([sites[name] for sites in run]) for run in (rounded, exact))
        _compare_sweeps(name, name in moving, *paths)
    if derived(sampler) and any(_creeps(np.stack([x[name] for x in rounded])) for name in moving):
        _compare_strides(sampler, _path(partial(narrow, *programs, key), start))


def _path(sweep: Callable[..., Any], state: State) -> Iterator[State]:
    for iteration in _ITERATIONS:
        state = sweep(iteration, state)[0]
        yield state


def _sweeps(chain: Chain) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """One sweep from any state and the values kept from it, compiled in each width."""
    key, state = graph.examples(chain.sampling.step.code.inputs)
    examples = chain.sampling, chain.keep, key, jax.ShapeDtypeStruct((), np.int32), state

    def sweep(
        call: Any, phase: Phase, keep: Program, key: Key, iteration: Any, state: State
    ) -> Any:
        state = call(phase.step, fold_in(key, iteration), call(phase.prepare, state))
        return state, call(keep, state)

    def build() -> tuple[Any, Any]:
        narrow = compiled(partial(sweep, operator.call), *examples)
        with jax.enable_x64(True):
            return narrow, compiled(partial(sweep, in_float64), *examples)

    return _recent.get((jax.tree.structure(examples[:2]), settings()), build)


def _sites(state: State, kept: Any = None) -> dict[str, np.ndarray]:
    """Sites and kept values, flat, with evenly spaced elements standing for a large one."""
    found = {}
    for name, leaf in (named_leaves(state) | (kept or {})).items():
        if not is_bookkeeping(name) and not is_key(leaf):
            flat = np.ravel(jax.device_get(leaf))
            found[name] = flat[:: flat.size // _MAX_ELEMENTS + 1].astype(np.float64)
    return found


def _compare_sweeps(name: str, moves_itself: bool, path: np.ndarray, exact: np.ndarray) -> None:
    """`path` is a float32 chain, and `exact` is where float64 goes from each of its points."""
    before, after = path[:-1] if moves_itself else exact[:-1], path[1:]
    exact = exact[1:]
    with np.errstate(all="ignore"):
        # Beyond float32's range, a derived sweep goes by the logs that it keeps.
        size = np.finfo(np.float32)
        agree = (after == exact) | (np.isinf(after) & (np.abs(exact) > size.max))
        agree |= np.isnan(after) & np.isnan(exact)
        moves = np.nan_to_num(np.abs(exact - before), nan=0, posinf=0).mean(axis=0)
        gaps = np.where(agree, 0, np.abs(after - exact))
        if not moves_itself:
            # Nothing depends on a kept value, so it may be constant, as a sum of shares is, or be
            # a probability that rounds to 0 or 1.
            agree |= moves <= _CONSTANT * gaps.mean(axis=0)
            agree |= (np.abs(exact) < size.tiny) | (
                (np.abs(exact - 0.995) <= 0.005) & (gaps < 1e-6)
            )
        errors = np.where(agree, 0, np.fmin(gaps / moves, 1))
    usual, mean = np.median(errors, axis=0), errors.mean(axis=0)
    if not errors.size or (usual.max() <= MAX_USUAL_ERROR and mean.max() <= MAX_MEAN_ERROR):
        return
    worst = np.argmax(usual / MAX_USUAL_ERROR + mean / MAX_MEAN_ERROR)
    if usual[worst] > MAX_USUAL_ERROR:
        finding = (
            f"near {np.median(before[:, worst]):.6g}, a sweep moves it by {moves[worst]:.2g}, "
            f"and rounding changes that by {usual[worst]:.0%} or more"
        )
    else:
        finding = f"rounding changes the outcome of {np.mean(errors[:, worst] > 0.1):.0%} of sweeps"
    raise PrecisionError(
        f"Site {name!r} (chain 0) cannot be sampled in float32: {finding}.\n{_REMEDY} "
        "A log density that sums over very many rows needs float64 too."
    )


def _compare_data(sampler: Any, states: list[State]) -> None:
    """The model's log density must vary among the states as it does with the data unrounded."""
    rounded = sampler.first_reading
    with jax.enable_x64(True):
        given = sampler.first_reading
    points = [_latents(sampler, state) for state in states]
    narrow = [*map(partial(_log_densities, rounded), points)]
    with jax.enable_x64(True):
        wide = [*map(partial(_log_densities, given), points)]
    for name in wide[0]:
        pairs = [(a.get(name, 0.0), b[name]) for a, b in zip(narrow, wide, strict=True)]
        # A site that has underflowed makes both infinite, and says nothing about the data.
        gaps = [a - b for a, b in pairs if np.isfinite(a) or np.isfinite(b)]
        with np.errstate(invalid="ignore"):
            error = np.std(gaps) if gaps else 0.0
        if not error <= MAX_LOG_DENSITY_ERROR:
            raise PrecisionError(
                f"Site {name!r}: its data do not fit in 32 bits, which hold 7 digits of a real "
                "number and integers up to 2,147,483,647. Rounding them changes the log density "
                f"from draw to draw by {error:.2g}.\n{_REMEDY}"
            )


def _creeps(path: np.ndarray) -> bool:
    with np.errstate(all="ignore"):
        centred = path - path.mean(axis=0)
        lagged = (centred[1:] * centred[:-1]).sum(axis=0)
        return bool(np.any(lagged > _CREEPING * (centred**2).sum(axis=0)))


def _compare_strides(sampler: Any, states: Iterator[State]) -> None:
    """An update may stay exact in float32 by taking steps too short to cross the posterior."""
    with jax.enable_x64(True):
        key = jax.random.key(0)
        start = _called(sampler.init, key)
    outstridden: dict[str, Any] = defaultdict(int)
    points = map(partial(_latents, sampler), states)
    for sweep, (before, after) in enumerate(pairwise(points)):
        with jax.enable_x64(True):
            wide = _called(sampler.sweep, fold_in(key, sweep), sampler.with_values(start, before))
            further = _sites(_latents(sampler, wide))
        origin = _sites(before)
        for name, reached in _sites(after).items():
            with np.errstate(invalid="ignore"):
                short, long = np.abs(reached - origin[name]), np.abs(further[name] - origin[name])
            outstridden[name] += (short > 0) & (long > STRIDE * short)
    for name, counts in outstridden.items():
        if counts.max(initial=0) > MAX_OUTSTRIDDEN * SWEEPS:
            raise PrecisionError(
                f"Site {name!r} (chain 0) cannot be sampled in float32: it creeps where "
                "float64 strides, because the posterior is too long and thin for 7 digits.\n"
                "Leave `dtype` at float64, or centre the predictors and drop any that others "
                "nearly determine."
            )


def _latents(sampler: Any, state: State) -> dict[str, np.ndarray]:
    """The sites that the log density reads, even those that the state does not hold."""
    values = sampler.select(tuple(site.name for site in sampler.reading.sites))
    return jax.device_get(_called(values, state))


@jax.jit
def _called(function: Callable[..., Any], *arguments: Any) -> Any:
    return function(*arguments)


def _log_densities(model: Model, point: dict[str, np.ndarray]) -> dict[str, float]:
    found = densities(model.terms, environment(model.sites, point))
    return {name: -np.inf if own.broken else own.finite for name, own in found.items()}
