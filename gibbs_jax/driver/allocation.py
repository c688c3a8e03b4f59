"""The host memory for a run's draws."""

import numpy as np

from gibbs_jax.diagnostics.sums import most_batches
from gibbs_jax.engine.state import nbytes
from gibbs_jax.engine.tracing import Chain
from gibbs_jax.errors import Message
from gibbs_jax.fit import Fit
from gibbs_jax.host import available_memory

_ALWAYS_FITS = 2**26  # bytes


def allocate_draws(fit: Fit, chain: Chain) -> dict[str, np.ndarray]:
    """Room for all the draws that a fit asks for, or an error if its run cannot fit in memory."""
    num_chains, num_samples, outputs = fit.num_chains, fit.num_requested, chain.keep.code.outputs
    sites = {name: outputs[name] for name in fit.draws}
    # A round holds the old states and sums and the new, and the fit holds a copy.
    sums = 8 * (most_batches(num_chains) + 2) * sum(outputs[n].size for n in fit.running or ())
    working = 3 * nbytes(chain.sampling.step.code.inputs[1]) + 2 * sums
    needed = num_chains * (num_samples * nbytes(list(sites.values())) + working)
    if needed > _ALWAYS_FITS and needed > (free := available_memory()):
        largest = sorted(outputs, key=lambda name: -nbytes(outputs[name]))[:3]
        raise MemoryError(
            Message(
                "{:,} chains of {:,} draws need {:,.1f} GB of memory, but {:,.1f} GB are free. "
                "Name fewer sites in {`keep`} (the largest: {}) and summarise the others with "
                "`running`, lower {num_samples} and raise {`thinning`}, or run fewer chains.",
                num_chains,
                num_samples,
                needed / 1e9,
                free / 1e9,
                ", ".join(largest),
            )
        )
    return {
        name: np.empty((num_chains, num_samples, *node.shape), node.dtype)
        for name, node in sites.items()
    }
