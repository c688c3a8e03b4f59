"""One measurement of `gpu.py`. It prepares, says so, and measures when it is sent a line."""

import json
import sys
import time
import warnings
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import numpyro
from numpyro.infer import NUTS, init_to_uniform, init_to_value
from numpyro.infer.util import constrain_fn
from peers.numpyro_forms import TUNED, Form
from workloads import WORKLOADS

import gibbs_jax as gj
from gibbs_jax.diagnostics import ess_bulk, rhat

WARMUP, PILOT, MOST_DRAWS = 300, 20, 500
THINNING = 1000  # Storing 1e9 draws a second would measure the bus to the host.
Measure = Callable[[], Any]


def mixing(draws: dict[str, np.ndarray], seconds: float) -> dict[str, float]:
    return {
        "rate": float(np.min([np.min(ess_bulk(x)) for x in draws.values()])) / seconds,
        "rhat": float(np.max([np.max(rhat(x)) for x in draws.values()])),
    }


def extended(fit: gj.Fit, seconds: float, most: int) -> tuple[gj.Fit, float]:
    """The fit after about `seconds` more, and the time that its sampling took."""
    pilot = fit.extend(fit.num_samples, progress=False)
    each = (pilot.seconds.sampling - fit.seconds.sampling) / fit.num_samples
    longer = fit.extend(int(np.clip(seconds / each, fit.num_samples, most)), progress=False)
    return longer, longer.seconds.sampling - fit.seconds.sampling


def throughput(model: Any, data: Any, sites: list[str], chains: int, seconds: float) -> Measure:
    options = {"num_warmup": 0, "num_chains": chains, "thinning": THINNING, "progress": False}
    fit = gj.sample(0, model, data, num_samples=1, **options)

    def measure() -> float:
        longer, spent = extended(fit, seconds, max(2**22 // chains, 1))
        return chains * (longer.iterations - fit.iterations) / spent

    return measure


def ours(model: Any, data: Any, sites: list[str], chains: int, seconds: float) -> Measure:
    options = {"num_warmup": WARMUP, "num_chains": chains, "keep": sites, "progress": False}
    fit = gj.sample(0, model, data, num_samples=PILOT, **options)

    def measure() -> dict[str, float]:
        longer, spent = extended(fit, seconds, MOST_DRAWS)
        return mixing({site: x[:, PILOT:] for site, x in longer.draws.items()}, spent)

    return measure


def nuts(model: Any, data: Any, sites: list[str], chains: int, seconds: float) -> Measure:
    """What `MCMC(chain_method="vectorized")` runs, in pieces so that it can be stopped."""
    numpyro.enable_x64()
    numpyro.enable_validation(False)
    form = model if isinstance(model, Form) else Form(model, data, dense=False)
    strategy = init_to_value(values=form.start) if form.start else init_to_uniform
    kernel = NUTS(form.model, dense_mass=form.dense, init_strategy=strategy)
    state = kernel.init(jax.random.split(jax.random.key(0), chains), WARMUP, model_kwargs=form.data)

    def values(z: Any) -> dict[str, jax.Array]:
        found = constrain_fn(form.model, (), form.data, z, return_deterministic=True)
        return {site: found[site] for site in sites}

    def step(state: Any, _: None) -> tuple[Any, Any]:
        state = kernel.sample(state, (), form.data)
        return state, jax.vmap(values)(state.z)

    piece = jax.jit(lambda state: jax.lax.scan(step, state, length=PILOT))
    for _ in range(WARMUP // PILOT + 1):
        state = jax.block_until_ready(piece(state)[0])

    def measure() -> dict[str, float]:
        began, current, pieces = time.perf_counter(), state, []
        while time.perf_counter() - began < seconds and len(pieces) < MOST_DRAWS // PILOT:
            current, draws = piece(current)
            pieces.append(jax.device_get(draws))
        spent = time.perf_counter() - began
        return mixing(jax.tree.map(lambda *x: np.concatenate(x).swapaxes(0, 1), *pieces), spent)

    return measure


def main(kind: str, name: str, scale: float, chains: int, seconds: float) -> None:
    warnings.simplefilter("ignore", gj.ConvergenceWarning)
    model, data, sites = WORKLOADS[name](np.random.default_rng(0), scale)
    if kind == "nuts" and name in ("mixture", "hmm"):  # NumPyro would need Funsor for the labels.
        model = TUNED[name](**data)
    prepare = {"throughput": throughput, "ours": ours, "nuts": nuts}[kind]
    measure = prepare(model, data, sites, chains, seconds)
    print(json.dumps("ready"), flush=True)
    if sys.stdin.readline():
        print(json.dumps(measure()), flush=True)


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
