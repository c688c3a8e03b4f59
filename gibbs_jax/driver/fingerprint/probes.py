"""What a model or a sweep computes at a fit's last states.

Unlike outlines, these figures mean the same under every version of JAX and of this package. They
are part of the file format: the points and the names must stay as they are.
"""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from gibbs_jax.driver.fingerprint.outlines import sketch
from gibbs_jax.engine.folding import fold
from gibbs_jax.engine.program import Program
from gibbs_jax.engine.state import fixed_key, named_leaves, with_keys
from gibbs_jax.engine.tracing import Chain

if TYPE_CHECKING:
    from gibbs_jax.problem.model import Model, Site

Probes = dict[str, np.ndarray]  # A table of sketches, by the words for what they describe.
State = Mapping[str, np.ndarray]  # Each array has the chain as its first axis.


def probe_model(model: "Model", state: State) -> Probes:
    """Each site's log density, bounds and value, at two chains' states and at an invented point."""
    from gibbs_jax.problem.model import Role

    terms = [term for term in model.terms if term.role in (Role.DENSITY, Role.GENERIC)]
    nodes = {name: [node] for name, node in (model.reported | model.completed).items()}
    nodes |= {site.name: site.bounds for site in model.sites}
    densities = [term.log for term in terms]
    rows: dict[str, list[Any]] = {}
    totals: dict[str, np.ndarray] = {term.place.name: np.zeros((3, 3)) for term in terms}
    for number, chain in enumerate((0, -1, None)):
        env: dict[Any, Any] = {model.key: fixed_key(number)}
        for site in model.sites:
            is_held = chain is not None and site.name in state
            env[site.variable] = state[site.name][chain] if is_held else _invented(site, number)
        for site, draw in model.childless:
            env[site.variable] = fold(draw, env)
        logs, values = fold((densities, nodes), env)
        for term, log in zip(terms, logs, strict=True):
            finite = np.asarray(log, float)[np.isfinite(log)]
            tolerance = _rounding(log) * np.abs(finite).sum()
            totals[term.place.name][number] += finite.sum(), finite.size < np.size(log), tolerance
        for name, arrays in values.items():
            rows.setdefault(name, []).extend(sketch(x, _rounding(x)) for x in arrays)
    for name, table in totals.items():
        # Differences, as a density is known only up to a constant.
        for total, broken, tolerance in table[1:]:
            is_finite = not (broken or table[0, 1])
            row = total - table[0, 0], 0, 0, tolerance + table[0, 2]
            rows.setdefault(name, []).append(row if is_finite else (0, 0, 1, 0))
    return {f"site {name!r}": np.array(table, float) for name, table in rows.items() if table}


def probe_sweep(chain: Chain, chain_keys: np.ndarray, state: State) -> Probes:
    """The state and the kept values after one sweep from the first chain, and from the last."""
    step = chain.sampling.step
    rows: dict[str, list[Any]] = {}
    tree: Any = jax.tree.structure(step.code.inputs[1])
    for number in (0, -1):
        leaves = (state[name][number] for name in named_leaves(step.code.inputs[1]))
        inputs = with_keys((chain_keys[number], tree.unflatten(leaves)), step.code.inputs)
        moved = _run(step, *inputs)
        for name, value in (named_leaves(moved) | _run(chain.keep, moved)).items():
            rows.setdefault(f"entry {name!r}", []).append(sketch(value, 100 * _rounding(value)))
    return {name: np.array(table) for name, table in rows.items()}


def _run(program: Program, *arguments: Any) -> Any:
    return fold(program.code.outputs, program.env(*arguments))


def _rounding(value: Any) -> float:
    return 1e-5 if value.dtype == np.float32 else 1e-10


def _invented(site: "Site", seed: int) -> np.ndarray:
    """A value within the site's bounds, as far as those are fixed."""
    x = np.asarray(np.random.RandomState(seed).uniform(0.3, 0.7, site.shape))
    low, high = (fold(b) if b is not None and b.known else np.nan for b in (site.low, site.high))
    if site.kind == "simplex":
        x = x / x.sum(axis=-1, keepdims=True)
    elif site.kind == "integer":
        x = np.fmin(np.where(np.isfinite(low), low, 0) + (x > 0.5), high)
    else:
        with np.errstate(invalid="ignore"):
            choices = [low + x * (high - low), low + x, high - x]
        x = np.select([np.isfinite(choice) for choice in choices], choices, x)
    return np.asarray(x, site.variable.dtype)
