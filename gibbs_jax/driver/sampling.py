"""`sample`: everything in one call."""

import time
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from gibbs_jax.engine import Sampler, run
from gibbs_jax.engine.step import report
from gibbs_jax.fit import Fit, Seconds


def sample(
    key: jax.Array | int,
    model: Any,
    data: Any = None,
    *,
    num_samples: int = 1000,
    num_warmup: int | None = None,
    num_chains: int = 4,
    thinning: int = 1,
    keep: Sequence[str] | None = None,
    init: Any = None,
    progress: bool = True,
) -> Fit:
    """Draw from the posterior of a NumPyro model, or run a `Sampler`, in float64."""
    began = time.perf_counter()
    with jax.enable_x64(True):
        key = jax.random.key(key) if isinstance(key, int) else key
        if not isinstance(model, Sampler):
            from gibbs_jax.derive import derive

            model = derive(model, data, init=init)
        sampler = model.in_float64()
        num_warmup = sampler.default_warmup if num_warmup is None else num_warmup
        draws, last = run(
            key,
            sampler.sweep,
            sampler.init,
            num_samples,
            num_warmup=num_warmup,
            num_chains=num_chains,
            thinning=thinning,
            warmup=sampler.warmup,
            keep=sampler.select(None if keep is None else tuple(keep)),
        )
        stats = jax.vmap(lambda state: report(sampler.sweep, state))(last)
        keys = [jax.random.split(jax.random.fold_in(key, i))[1] for i in range(num_chains)]
        return Fit(
            jax.tree.map(np.asarray, draws),
            jax.tree.map(np.asarray, stats),
            sampler,
            last,
            np.stack([jax.random.key_data(key) for key in keys]),
            num_warmup + num_samples * thinning,
            num_warmup,
            thinning,
            Seconds(0.0, 0.0, time.perf_counter() - began),
        )
