"""Telling whether a sampler draws from the posterior that a fit was drawn from.

An outline of a graph sees every change, but can be compared only under the same software. Under
other software, probes decide: what the model or the sweep computes at the fit's last states. They
mean the same however a model is read. Their points and names are part of the file format.
"""

import hashlib
from collections.abc import Callable, Mapping
from functools import cache, partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import jax
import numpy as np

from gibbs_jax.driver.outlines import (
    Outline,
    agree,
    among,
    array_outline,
    outline,
    program_outline,
    same_numbers,
    sketch,
)
from gibbs_jax.driver.programs import derived, precision
from gibbs_jax.engine import Sampler
from gibbs_jax.engine.folding import fold
from gibbs_jax.engine.graph import Node
from gibbs_jax.engine.state import fixed_key, named_leaves, with_keys
from gibbs_jax.engine.tracing import Chain
from gibbs_jax.partials import bound_arguments
from gibbs_jax.problem.density import densities, environment, fixed_bounds
from gibbs_jax.problem.model import Model, Role, Site
from gibbs_jax.storage.record import Fingerprint, Record, flat_state

Probes = dict[str, np.ndarray]  # A table of sketches, by the words for what they describe.

_BLIND = 0.0, 0.0, 1.0, 0.0  # A probe that met a density that was not finite.
_AWAY = ", away from the draws"  # The earliest files lack the probes that have this ending.
_WORDS = {
    "model": "the model's code, its constants or its data differ",
    "sweep": "the sweep's code, its constants or its data differ",
    "warm-up": "the warm-up step differs",
    "values": "the values to store differ",
    "start": "the start differs",
}


def take_fingerprint(sampler: Sampler, chain: Chain | None) -> Fingerprint:
    """It must be taken now, before the user can write to an array. The probes can wait.

    Without a `chain`, it tells only about a derived sampler's model.
    """
    outlines, plan, layout = {}, [], {}
    if own := derived(sampler):
        outlines = {
            "model": model_outline(own.first_reading),
            "start": array_outline(own.options["init"]),
        }
        plan = [f"{', '.join(block.sites)}: {block.method}" for block in own.plan]
    if chain is not None:
        key, state = chain.sampling.step.code.inputs
        nodes = named_leaves(state) | {"(the key)": key}
        layout = {name: f"{node.dtype}{list(node.shape)}" for name, node in nodes.items()}
        if not own or own.options["steps"]:
            outlines["sweep"] = program_outline(chain.sampling.step)
            if chain.warmup is not None and chain.warmup is not chain.sampling:
                outlines["warm-up"] = program_outline(chain.warmup.step)
        if not own:
            outlines["values"], outlines["start"] = map(program_outline, (chain.keep, chain.init))
    return Fingerprint(plan, layout, outlines, software=_software, probes=None)


def model_outline(model: Model) -> Outline:
    nodes: dict[str, Node | None] = {
        f"{x.place.name} term {k}": x.log for k, x in enumerate(model.terms)
    }
    for site in model.sites:
        nodes |= {f"{site.name} low": site.low, f"{site.name} high": site.high}
    nodes |= {f"{site.name} draw": draw for site, draw in model.childless}
    nodes |= model.reported | model.completed
    return outline({name: node for name, node in nodes.items() if node is not None})


def prober(sampler: Sampler, chain: Chain | None, fit: Record) -> Callable[[], Probes | None]:
    """The function that probes a sampler at a fit's last states. None means that it could not."""
    return cache(partial(_probe, sampler, chain, fit.chain_keys, fit.last_state, fit.dtype))


def difference(
    fit: Record, sampler: Sampler, chain: Chain | None, now: Fingerprint, with_start: bool = False
) -> str | None:
    """In words, how a sampler, whose fingerprint is `now`, differs from the one that made a fit.

    A derived sampler's plan may differ, as it does not change the posterior.
    """
    assert fit.recipe is not None
    saved, probe = fit.recipe.fingerprint, prober(sampler, chain, fit)
    is_derived = "model" in saved.outlines
    if is_derived != ("model" in now.outlines):
        return f"it was made with {'a NumPyro model' if is_derived else 'a hand-written Sampler'}"
    if not is_derived and saved.layout != now.layout:
        name = min(name for name, _ in saved.layout.items() ^ now.layout.items())
        old, new = (layout.get(name, "absent") for layout in (saved.layout, now.layout))
        return f"the state's entry {name!r} was {old}, but is now {new}"
    parts = ["model", "values", *["start"] * with_start]
    # A user's steps are traced together with ours, so only an equal plan lets them be compared.
    if not is_derived or (has_same_plan(saved, now) and has_same_software(saved)):
        parts[1:1] = "sweep", "warm-up"
    for part in parts:
        before, after = saved.outlines.get(part), now.outlines.get(part)
        if before is None or after is None:
            if before is not after:
                return _WORDS[part]
            continue
        same_form = before["digest"] == after["digest"]
        if same_form and same_numbers(before, after):
            continue
        saved = saved.settled()
        place = _changed_probe(saved.probes, probe(), _slack(fit)) if part != "start" else None
        if place or same_form or has_same_software(saved):
            return _WORDS[part] + (f" (seen at {place})" if place else "")
        if saved.probes is None or probe() is None:
            return f"it was made with other software ({saved.software}), and cannot be compared"
        # A step that accepts or rejects can hide a changed constant from a probe, and so can a draw
        # that has underflowed.
        pair = before["numbers"], after["numbers"]
        if part == "model":
            is_vouched_for = not _is_blind(saved.probes) or (among(*pair) and among(*pair[::-1]))
        else:
            is_vouched_for = among(*pair)
        if not is_vouched_for:
            return f"{_WORDS[part]}, or else the software does (it was {saved.software})"
    if not has_same_software(saved) and (argument := _changed_argument(fit, sampler)):
        return f"{_WORDS['model']} (seen at the argument {argument!r})"
    return None


def has_same_plan(saved: Fingerprint, now: Fingerprint) -> bool:
    """Whether the same blocks of sites have the same tuning, whatever their methods are called."""
    old, new = ([line.partition(": ")[0] for line in each.plan] for each in (saved, now))
    return old == new and saved.layout == now.layout


def has_same_software(saved: Fingerprint) -> bool:
    return callable(saved.software) or saved.software == _software()


def model_has_changed(fit: Record) -> bool:
    """Whether a fit's model now reads otherwise, as when a global that it uses has changed."""
    if fit.recipe is None or not (sampler := derived(fit.sampler)):
        return False
    from gibbs_jax.reading.reader import read_model

    saved = fit.recipe.fingerprint
    with precision(fit.dtype):
        # Under other software, `load` has compared the sampler's reading by probes.
        old = (
            saved.outlines["model"]
            if has_same_software(saved)
            else model_outline(sampler.first_reading)
        )
        new = model_outline(read_model(sampler.model, sampler.data, sampler.options["steps"]))
    return old["digest"] != new["digest"] or not same_numbers(old, new)


def _changed_argument(fit: Record, sampler: Sampler) -> str | None:
    """A file holds the data, in which a change shows that is too small for a sum of densities."""
    for name, new in (bound_arguments(sampler.model) | sampler.data).items():
        pair = fit.data.get(name), new
        if all(_is_numeric(x) and not isinstance(x, np.ma.MaskedArray) for x in pair):
            before, after = (array_outline({name: x}) for x in pair)
            if not same_numbers(before, after):
                return name
    return None


def _is_numeric(value: Any) -> bool:
    return isinstance(value, np.ndarray | jax.Array) and jax.dtypes.issubdtype(
        value.dtype, np.number
    )


def _is_blind(probes: Probes) -> bool:
    """Whether some statement had no finite density to show."""
    return any(
        (probes.get(name + _AWAY, table)[-2:] == _BLIND).all() and (table[-2:] == _BLIND).all()
        for name, table in probes.items()
        if not name.endswith(_AWAY)
    )


def _slack(fit: Record) -> float:
    """Whether work on float32 arguments is done in float32 depends on the software."""
    arrays = filter(_is_numeric, fit.data.values())
    is_narrow = any(x.dtype == np.float32 for x in arrays)
    return _rounding(np.dtype(np.float32)) / _rounding(fit.dtype) if is_narrow else 1


def _changed_probe(saved: Probes | None, now: Probes | None, slack: float) -> str | None:
    if saved is None or now is None:
        return None
    flat = np.array([(0, 0, 0, np.inf)] * 2)  # One reading may leave out a constant density.
    for name in saved | {name: None for name in now if not name.endswith(_AWAY)}:
        short, long = sorted(
            (x.get(name, flat[:0]) * [1, 1, 1, slack] for x in (saved, now)), key=len
        )
        if not agree(
            np.vstack([short, flat])[: len(long)] if len(short) < len(long) else short, long
        ):
            return name
    return None


def _probe(
    sampler: Sampler, chain: Chain | None, chain_keys: np.ndarray, state: Any, dtype: np.dtype
) -> Probes | None:
    try:
        with precision(dtype):
            if own := derived(sampler):
                return _probe_model(own.first_reading, flat_state(state), dtype)
            return _probe_sweep(chain, chain_keys, flat_state(state)) if chain else None
    except Exception:  # Draws must be saved, whatever a user's code does at a point of ours.
        return None


def _probe_model(model: Model, state: Mapping[str, np.ndarray], dtype: np.dtype) -> Probes:
    """Each site's log density, bounds and value, at two chains' states and at invented points."""
    terms = [term for term in model.terms if term.role in (Role.DENSITY, Role.GENERIC)]
    nodes = {name: [node] for name, node in (model.reported | model.completed).items()}
    nodes |= {site.name: site.bounds for site in model.sites}
    rows: dict[str, list[Any]] = {}
    heights = []
    for number, chain in enumerate((0, -1, None)):
        held = {} if chain is None else {name: x[chain] for name, x in state.items()}
        env = _point(model, held, number)
        heights.append(densities(terms, env))
        for name, arrays in fold(nodes, env).items():
            rows.setdefault(name, []).extend(sketch(x, _rounding(x.dtype)) for x in arrays)

    def rise(name: str, start: int, end: int) -> tuple[float, ...]:
        """A difference, as a density is known only up to a constant."""
        first, last = heights[start][name], heights[end][name]
        row = last.finite - first.finite, 0, 0, _rounding(dtype) * (last.size + first.size)
        return _BLIND if first.broken or last.broken else row

    heights.append(densities(terms, _point(model, {}, 3)))
    for name in heights[0]:
        rows.setdefault(name, []).extend([rise(name, 0, 1), rise(name, 0, 2)])
    probes = {f"site {name!r}": np.array(table, float) for name, table in rows.items() if table}
    return probes | {f"site {name!r}{_AWAY}": np.array([rise(name, 2, 3)]) for name in heights[0]}


def _point(model: Model, held: Mapping[str, np.ndarray], seed: int) -> dict[Node, Any]:
    invented = {site.name: _invented(site, seed) for site in model.sites if site.name not in held}
    env = environment(model.sites, {**held, **invented}) | {model.key: fixed_key(seed)}
    for site, draw in model.childless:
        env[site.variable] = fold(draw, env)
    return env


def _probe_sweep(chain: Chain, chain_keys: np.ndarray, state: Mapping[str, np.ndarray]) -> Probes:
    """The state and the kept values after one sweep from the first chain, and from the last."""
    step = chain.sampling.step
    rows: dict[str, list[Any]] = {}
    tree: Any = jax.tree.structure(step.code.inputs[1])
    for number in (0, -1):
        leaves = (state[name][number] for name in named_leaves(step.code.inputs[1]))
        inputs = with_keys((chain_keys[number], tree.unflatten(leaves)), step.code.inputs)
        moved = step.in_numpy(*inputs)
        for name, value in (named_leaves(moved) | chain.keep.in_numpy(moved)).items():
            row = sketch(value, 100 * _rounding(value.dtype))
            rows.setdefault(f"entry {name!r}", []).append(row)
    return {name: np.array(table) for name, table in rows.items()}


def _rounding(dtype: np.dtype) -> float:
    return 1e-5 if dtype == np.float32 else 1e-10


def _invented(site: Site, seed: int) -> np.ndarray:
    """A value within the site's bounds, as far as those are fixed."""
    x = np.asarray(np.random.RandomState(seed).uniform(0.3, 0.7, site.shape))
    low, high = fixed_bounds(site)
    if site.kind == "simplex":
        x = x / x.sum(axis=-1, keepdims=True)
    elif site.kind == "integer":
        x = np.fmin(np.where(np.isfinite(low), low, 0) + (x > 0.5), high)
    else:
        with np.errstate(invalid="ignore"):
            choices = [low + x * (high - low), low + x, high - x]
        x = np.select([np.isfinite(choice) for choice in choices], choices, x)
    return np.asarray(x, site.variable.dtype)


@cache
def _software() -> str:
    """What an outline depends on. Our own version number may stay while the code changes."""
    source = hashlib.sha256()
    for path in sorted(Path(__file__).parents[1].rglob("*.py")):
        source.update(path.read_bytes())
    return (
        f"jax {jax.__version__}, numpyro {version('numpyro')}, gibbs_jax {source.hexdigest()[:12]}"
    )
