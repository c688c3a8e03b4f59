"""Taking a fingerprint, and saying in words how two differ."""

import hashlib
from collections.abc import Callable
from functools import cache, partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import jax
import numpy as np

from gibbs_jax.driver.fingerprint.outlines import Outline, agree, among, outline, program_outline
from gibbs_jax.driver.fingerprint.probes import Probes, probe_model, probe_sweep
from gibbs_jax.driver.session import precision
from gibbs_jax.engine import Sampler, graph
from gibbs_jax.engine.state import named_leaves
from gibbs_jax.engine.tracing import Chain
from gibbs_jax.fit import Fingerprint, Fit
from gibbs_jax.storage.fits import flat_state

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
    if is_derived := sampler.model is not None:
        derived: Any = sampler
        outlines["model"] = _model_outline(derived.reading)
        init = {k: graph.constant(np.asarray(x, float)) for k, x in derived.options["init"].items()}
        outlines["start"] = outline(dict(sorted(init.items())))
        plan = [f"{', '.join(block.sites)}: {block.method}" for block in derived.plan]
    if chain is not None:
        key, state = chain.sampling.step.code.inputs
        nodes = named_leaves(state) | {"(the key)": key}
        layout = {name: f"{node.dtype}{list(node.shape)}" for name, node in nodes.items()}
        if not is_derived or derived.options["steps"]:
            outlines["sweep"] = program_outline(chain.sampling.step)
            if chain.warmup is not None and chain.warmup is not chain.sampling:
                outlines["warm-up"] = program_outline(chain.warmup.step)
        if not is_derived:
            outlines |= {
                "values": program_outline(chain.keep),
                "start": program_outline(chain.init),
            }
    return Fingerprint(plan, layout, outlines, software=_software, probes=None)


def prober(sampler: Sampler, chain: Chain | None, fit: Fit) -> Callable[[], Probes | None]:
    """The function that probes a sampler at a fit's last states. None means that it could not."""
    return cache(partial(_probe, sampler, chain, fit.chain_keys, fit.last_state, fit.dtype))


def difference(
    saved: Fingerprint, now: Fingerprint, probe: Callable[[], Probes | None], parts: list[str]
) -> str | None:
    """In words, how the named parts differ, if they do."""
    if ("model" in saved.outlines) != ("model" in now.outlines):
        made_by = "a NumPyro model" if "model" in saved.outlines else "a hand-written Sampler"
        return f"it was made with {made_by}"
    if "plan" in parts and saved.plan != now.plan:
        return f"its plan was {'; '.join(saved.plan)}, but is now {'; '.join(now.plan)}"
    if "plan" in parts and saved.layout != now.layout:
        name = min(name for name, _ in saved.layout.items() ^ now.layout.items())
        old, new = (layout.get(name, "absent") for layout in (saved.layout, now.layout))
        return f"the state's entry {name!r} was {old}, but is now {new}"
    for part in parts:
        old_outline, new_outline = saved.outlines.get(part), now.outlines.get(part)
        if old_outline is None and new_outline is None:
            continue
        if old_outline is None or new_outline is None:
            return _WORDS[part]
        same_form = old_outline["digest"] == new_outline["digest"]
        if same_form and agree(old_outline["numbers"], new_outline["numbers"]):
            continue
        saved = saved.settled()
        place = _changed_probe(saved.probes, probe()) if part != "start" else None
        if place or same_form or saved.software == _software():
            return _WORDS[part] + (f" (seen at {place})" if place else "")
        if saved.probes is None or probe() is None:
            return f"it was made with other software ({saved.software}), and cannot be compared"
        # A step that accepts or rejects can hide a changed constant from a probe.
        if part != "model" and not among(old_outline["numbers"], new_outline["numbers"]):
            return f"{_WORDS[part]}, or else the software does (it was {saved.software})"
    return None


def model_has_changed(fit: Fit) -> bool:
    """Whether a fit's model now reads otherwise, as when a global that it uses has changed."""
    sampler: Any = fit.sampler
    if fit.recipe is None or sampler is None or sampler.model is None:
        return False
    from gibbs_jax.reading.reader import read_model

    saved = fit.recipe.fingerprint
    with precision(fit.dtype):
        # Under other software, `load` has compared the sampler's reading by probes.
        is_comparable = callable(saved.software) or saved.software == _software()
        old = saved.outlines["model"] if is_comparable else _model_outline(sampler.reading)
        new = _model_outline(read_model(sampler.model, sampler.data, sampler.options["steps"]))
    return old["digest"] != new["digest"] or not agree(old["numbers"], new["numbers"])


def _changed_probe(saved: Probes | None, now: Probes | None) -> str | None:
    if saved is None or now is None:
        return None
    for name in {**saved, **now}:
        if name not in saved or name not in now or not agree(saved[name], now[name]):
            return name
    return None


def _model_outline(model: Any) -> Outline:
    nodes = {f"{term.place.name} term {k}": term.log for k, term in enumerate(model.terms)}
    for site in model.sites:
        nodes |= {f"{site.name} low": site.low, f"{site.name} high": site.high}
    nodes |= {f"{site.name} draw": draw for site, draw in model.childless}
    nodes |= model.reported | model.completed
    return outline({name: node for name, node in nodes.items() if node is not None})


def _probe(
    sampler: Any, chain: Chain | None, chain_keys: np.ndarray, state: Any, dtype: np.dtype
) -> Probes | None:
    try:
        with precision(dtype):
            if sampler.model is not None:
                return probe_model(sampler.reading, flat_state(state))
            return probe_sweep(chain, chain_keys, flat_state(state)) if chain else None
    except Exception:  # Draws must be saved, whatever a user's code does at a point of ours.
        return None


@cache
def _software() -> str:
    """What an outline depends on. Our own version number may stay while the code changes."""
    package, source = Path(__file__).parents[2], hashlib.sha256()
    folders = (f"{folder}/**/*.py" for folder in ("derive", "engine", "random", "steps"))
    for pattern in (*folders, "driver/fingerprint/comparison.py", "driver/fingerprint/outlines.py"):
        for path in sorted(package.glob(pattern)):
            source.update(path.read_bytes())
    return (
        f"jax {jax.__version__}, numpyro {version('numpyro')}, gibbs_jax {source.hexdigest()[:12]}"
    )
