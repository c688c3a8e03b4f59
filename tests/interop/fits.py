"""A fit of chosen draws, which needs no sampling."""

import numpy as np

from gibbs_jax.fit import Fit
from gibbs_jax.storage.record import Seconds


def fit_of(draws, model=None, data=None, *, num_warmup=0, thinning=1, stats=None, **fields):
    chains, samples = next(iter(draws.values())).shape[:2]
    return Fit(
        draws=draws,
        stats=stats or {},
        sampler=None,
        last_state=None,
        chain_keys=np.zeros((chains, 2), np.uint32),
        iterations=num_warmup + samples * thinning,
        num_warmup=num_warmup,
        thinning=thinning,
        seconds=Seconds(0, 0, 0),
        model=model,
        data=data or {},
        **fields,
    )
