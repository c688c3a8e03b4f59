"""What surrounds a run on the host: its float width, devices and threads."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

import jax
import numpy as np

from gibbs_jax.driver.kernels import kernels_for
from gibbs_jax.driver.processes import in_step
from gibbs_jax.driver.runner import Runner
from gibbs_jax.driver.threads import Pool
from gibbs_jax.engine.devices import checked_devices, default_devices
from gibbs_jax.engine.tracing import Chain
from gibbs_jax.host import available_cores


@contextmanager
def runner_for(
    chain: Chain, num_chains: int, thinning: int, devices: Sequence[jax.Device] | None = None
) -> Iterator[Runner]:
    """A runner with its programs compiled. It has no chains until `start` or `resume`."""
    _keep_scratch_memory()
    cores = available_cores()
    with ExitStack() as stack:
        team, local = stack.enter_context(in_step(devices)), default_devices()
        if devices is not None:
            own = tuple(
                d for d in checked_devices(devices) if d.process_index == jax.process_index()
            )
            if own[0] != local[0]:
                stack.enter_context(jax.default_device(own[0]))
            local = own
        share = team.shares(num_chains)[team.rank]
        pool = Pool(cores)
        stack.callback(pool.shutdown, wait=False)  # Ctrl-C does not wait for a slow sweep.
        kernels = kernels_for(chain, len(share), thinning, local, cores, pool)
        runner = Runner(chain, kernels, num_chains, pool, cores, team)
        is_parallel = runner.platform == "cpu" and max(runner.workers, len(local)) > 1
        if kernels.uses_lapack and is_parallel and (blas := _blas_threads()):
            stack.enter_context(blas.limit(limits=1, user_api="blas"))
        yield runner


def _keep_scratch_memory() -> None:
    """Free one large block, after which glibc keeps freed blocks up to that size for reuse.

    XLA's kernels allocate scratch space at every call. Taking it from the system each time made a
    sweep up to four times as slow. The block is never touched, so it costs no memory.
    """
    np.empty(2**25 - 2**16, np.uint8)


@cache
def _blas_threads() -> Any:
    """BLAS starts threads of its own for each call, which would fight the chains for the cores."""
    try:
        from threadpoolctl import ThreadpoolController
    except ImportError:  # A GPU machine may have only JAX and NumPyro. No draw depends on this.
        return None
    return ThreadpoolController()
