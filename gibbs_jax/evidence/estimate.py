"""`log_evidence`: the log of the marginal likelihood, with its error."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from gibbs_jax.diagnostics import ess_mean
from gibbs_jax.diagnostics.tables import Parts, Printed
from gibbs_jax.engine import Sampler
from gibbs_jax.engine.step import Key
from gibbs_jax.errors import ConvergenceWarning, Message
from gibbs_jax.evidence.bridge import Gaussian, Mass, bridge, find_regions
from gibbs_jax.evidence.reduced import Reduced
from gibbs_jax.evidence.symmetry import Points, Symmetry, some_of, symmetries
from gibbs_jax.labels import listed
from gibbs_jax.predictive.replay import Replay, replay_of, spaced
from gibbs_jax.predictive.scores import WORK
from gibbs_jax.predictive.variates import generator
from gibbs_jax.reading.arguments import arguments_for
from gibbs_jax.sampling import sample
from gibbs_jax.storage.record import Record

PURPOSE = "the evidence"
LEAST_DRAWS, MOST_DRAWS = 200, 20_000  # In each half.
DRAWS_PER_DIMENSION = 8
MAX_ERROR = 0.3  # Beyond it, too few draws overlap for the error itself to be known.
NEGLIGIBLE = 0.01  # The share of a mode in the mass.


@dataclass(frozen=True, repr=False)
class Evidence(Printed):
    """The result of `log_evidence`. The difference of two values is a log Bayes factor.

    Attributes:
        value: The log of the density of the data under the model, with all its constants.
        error: The standard error of `value`, from the draws and from quadrature.
        integrated: The sites that were integrated out first.
        notes: The symmetries that were counted, and any doubts.
    """

    value: float
    error: float
    integrated: tuple[str, ...]
    notes: tuple[str, ...]

    def _parts(self) -> Parts:
        lines = [f"Log evidence = {self.value:.3f} (SE {self.error:.2g})"]
        lines += [f"Integrated out: {', '.join(self.integrated)}"] if self.integrated else []
        return [Message.lines([*lines, *self.notes])]


def log_evidence(
    key: Key | int,
    model: Callable[..., Any] | Sampler | Record,
    data: Mapping[str, Any] | None = None,
    **options: Any,
) -> Evidence:
    """The log marginal likelihood, by bridge sampling after integrating out what can be.

    Discrete sites are summed out. A Gaussian block or the effects of single units are integrated.
    Modes are weighed by their mass, and those that differ only in the numbering of components or in
    signs are counted whether or not a chain visited them. Factors count as likelihood.

    Args:
        key: A random key, or an integer seed.
        model: A NumPyro model or a derived sampler, which is sampled; or a fit, whose draws serve.
        data: The model's keyword arguments.
        **options: For `sample`, such as `num_samples`. Four times the draws halve the error.

    Raises:
        ModelError: A prior is improper, the discrete sites cannot be summed out, or over 500
            dimensions are left.
        ValueError: The draws are too few, or are seen to lack a mode.
    """
    rng = generator(key)
    if isinstance(model, Record):
        if data is not None or options:
            raise ValueError("A fit has its data and its draws, so pass nothing else with it.")
        with replay_of(model, PURPOSE, whole=True) as replay:
            return _estimate(rng, Reduced(replay), replay.draws)
    function, given = (model.model, model.data) if isinstance(model, Sampler) else (model, data)
    if function is None:
        raise ValueError("The evidence needs a model, which a hand-written sampler does not have.")
    with jax.enable_x64(True):
        reduced = Reduced(Replay(function, arguments_for(function, given), PURPOSE, whole=True))
    length = max(1000, 3 * DRAWS_PER_DIMENSION * sum(site.size for site in reduced.sites))
    keep = [site.name for site in reduced.sites]
    settings: dict[str, Any] = {"keep": keep, "num_samples": length, "progress": False, **options}
    draws = sample(key, model, data, **settings).draws if reduced.sites else {}
    with jax.enable_x64(True):
        return _estimate(rng, reduced, draws)


def _estimate(
    rng: np.random.Generator, reduced: Reduced, draws: Mapping[str, np.ndarray]
) -> Evidence:
    integrated, names = reduced.integrated, [site.name for site in reduced.sites]
    if not names:
        marginal = reduced.tune({}, 1)
        return Evidence(float(reduced.log_density({})[0]), marginal.error, integrated, ())
    if lacking := [name for name in names if name not in draws]:
        template = "The draws of {} are needed for the evidence, but were not in {`keep`}."
        raise ValueError(Message(template, listed(lacking)))

    def at(rows: np.ndarray) -> Points:
        places = np.divmod(rows.ravel(), draws[names[0]].shape[1])
        return {name: draws[name][places].astype(float) for name in names}

    pilot = spaced(draws, 16)
    marginal, size = reduced.tune(at(pilot), pilot.size), sum(x.size for x in reduced.sites)
    least = max(LEAST_DRAWS, DRAWS_PER_DIMENSION * size)
    if spaced(draws).size < 2 * least:
        template = "The evidence needs {:,} draws here. Raise {num_samples}."
        raise ValueError(Message(template, 2 * least))
    rows = spaced(draws, 2 * MOST_DRAWS)
    signed = [x.name for x in reduced.sites if x.kind == "real" and not x.bounds]
    points = at(rows)
    exact, others = symmetries(reduced.trial_density, points, signed)
    points, folds = _folded(points, exact)
    vectors = reduced.free(points).reshape(*rows.shape, -1)
    if not np.isfinite(vectors).all():
        raise ValueError("Some draws lie on the edge of their support, so no evidence is known.")

    def log_density(vectors: np.ndarray) -> np.ndarray:
        points, jacobian = reduced.constrained(vectors)
        found = reduced.log_density(points) + jacobian
        for symmetry, pivot in folds:
            found[~symmetry.folded(points, pivot)[1]] = -np.inf
        return np.where(found < np.inf, found, -np.inf)

    first, second = np.array_split(vectors, 2, axis=1)
    second = second[:, :: max(1, second[..., 0].size // max(WORK // 2 // marginal.work, 2 * least))]
    regions = find_regions(first)
    heights = log_density(second.reshape(-1, second.shape[-1]))
    mass = (
        bridge(rng, log_density, regions, second, heights) if np.isfinite(heights).all() else None
    )
    if mass is None or not mass.error <= MAX_ERROR:
        raise ValueError(
            Message(
                "The draws are too few, or mix too poorly, for the evidence in {} dimensions. "
                "Raise {num_warmup} and {num_samples}, or compare the models by leave-one-out.",
                second.shape[-1],
            )
        )
    lowest = np.quantile(heights, 0.5) + np.log(NEGLIGIBLE)
    _check_images(reduced, regions, vectors, others, folds, lowest)
    notes = [f"It counts {symmetry.describe()}." for symmetry in exact]
    for doubt in _doubts(mass, second):
        notes.append(doubt)
        warnings.warn(doubt, ConvergenceWarning, stacklevel=3)
    value = mass.value + sum(symmetry.log_count for symmetry in exact)
    return Evidence(value, float(np.hypot(mass.error, marginal.error)), integrated, tuple(notes))


def _folded(points: Points, exact: list[Symmetry]) -> tuple[Points, list[tuple[Symmetry, Points]]]:
    """The draws in one part of space, and for each symmetry the draws that define that part."""
    folds = []
    for symmetry in exact:
        some, pivot = some_of(points, 256), {name: x[:8] for name, x in points.items()}
        for _ in range(3):
            pivot = symmetry.folded(some, pivot)[0]
        points = symmetry.folded(points, pivot)[0]
        folds.append((symmetry, pivot))
    return points, folds


def _check_images(
    reduced: Reduced,
    regions: list[Gaussian],
    vectors: np.ndarray,
    others: list[tuple[Symmetry, Points, np.ndarray]],
    folds: list[tuple[Symmetry, Points]],
    lowest: float,
) -> None:
    """Raise if draws have images of a like density where no draw has been."""
    if not others:
        return
    points = {name: np.concatenate([x[name] for _, x, _ in others]) for name in others[0][1]}
    logs = np.array([log for *_, log in others])
    for symmetry, pivot in folds:
        points = symmetry.folded(points, pivot)[0]
    images = np.nan_to_num(reduced.free(points), posinf=1e30, neginf=-1e30)
    is_high = logs.ravel() + reduced.constrained(images)[1] > lowest
    flat = vectors.reshape(-1, vectors.shape[-1])
    near, far = (
        np.min([region.distances(x) for region in regions], axis=0) for x in (flat, images)
    )
    is_missed = (is_high & (far > 2 * near.max() + 20)).reshape(logs.shape).mean(axis=1) >= 0.5
    if is_missed.any():
        raise ValueError(
            Message(
                "The posterior has modes that no chain visited, among {}, and they are not all "
                "alike. Order the components or fix the sign in the prior, or raise {num_chains}.",
                others[int(is_missed.argmax())][0].describe(),
            )
        )


def _doubts(mass: Mass, points: np.ndarray) -> list[str]:
    lone = mass.shares[mass.chains == 1].sum()
    if len(points) > 1 and lone > NEGLIGIBLE:
        template = (
            "One chain alone found {:.0%} of the mass, so modes may be missing. Raise {num_chains}."
        )
        return [Message(template, lone)]
    if len(mass.shares) == 1 and (least := np.nanmin(ess_mean(points))) < 50:
        template = (
            "The draws count for only {:.0f}, so the error may be larger. Raise {num_samples}."
        )
        return [Message(template, least)]
    return []
