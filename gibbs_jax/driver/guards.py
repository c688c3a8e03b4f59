"""What `sample` refuses before it starts."""

import sys
from pathlib import Path
from typing import Any

import jax
import numpy as np

from gibbs_jax.diagnostics.sums import most_batches
from gibbs_jax.engine import graph
from gibbs_jax.engine.graph import Node
from gibbs_jax.engine.state import is_float, nbytes
from gibbs_jax.engine.tracing import Chain
from gibbs_jax.fit import Fit

_ALWAYS_FITS = 2**26  # bytes
# Operations whose result is not finite wherever an input is not.
_SPREADING = frozenset(
    {"add", "sub", "mul", "neg", "abs", "square", "sqrt", "log", "log1p", "reduce_sum"}
    | {"dot_general", "broadcast_in_dim", "reshape", "squeeze", "transpose"}
)


def check_data(state: Any) -> None:
    """Refuse data that are empty or not finite, if the graph of a sweep sums over all of them.

    An infinite bound, or a NaN that the sweep masks, does not reach a sum in that way.
    """
    origins: dict[Node, Node] = {}
    outputs = set(jax.tree.leaves(state))
    for node in graph.ancestors(state):
        if node.op == "constant" and node.known and node.shape:
            if not node.size or (is_float(node) and not np.isfinite(node.value).all()):
                origins[node] = node
        elif origins and (sources := [n for n in _spreading_inputs(node) if n in origins]):
            origin = origins[node] = origins[sources[0]]
            if not node.shape or (node in outputs and origin.size):
                raise ValueError(_bad_data(np.asarray(origin.value)))


def _spreading_inputs(node: Node) -> tuple[Node, ...]:
    if node.op in _SPREADING or (node.op == "integer_pow" and node.params["y"] > 0):
        return node.inputs
    keeps_first = node.op == "div" or (node.op == "convert_element_type" and is_float(node))
    return node.inputs[:1] if keeps_first else ()


def _bad_data(array: np.ndarray) -> str:
    if not array.size:
        return (
            f"The sweep's data are empty: it sums over an array of shape {array.shape}. "
            "Give it at least one observation."
        )
    where = np.argwhere(~np.isfinite(array))[0]
    return (
        f"The sweep's data are not finite: element {where.tolist()} of an array of shape "
        f"{array.shape} is {array[tuple(where)]}. Correct it, or drop that observation."
    )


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
            f"{num_chains:,} chains of {num_samples:,} draws need {needed / 1e9:,.1f} GB of "
            f"memory, but {free / 1e9:,.1f} GB are free. Name fewer sites in `keep` (the largest: "
            f"{', '.join(largest)}) and summarise the others with `running`, lower num_samples "
            "and raise `thinning`, or run fewer chains."
        )
    return {
        name: np.empty((num_chains, num_samples, *node.shape), node.dtype)
        for name, node in sites.items()
    }


def available_memory() -> int:
    """Free bytes on the machine, or within this container's limit if that is less."""
    if sys.platform != "linux":
        import psutil

        return psutil.virtual_memory().available
    free = _proc_bytes("/proc/meminfo", "MemAvailable")
    for path in ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"):
        if Path(path).exists() and (limit := Path(path).read_text().strip()).isdigit():
            free = min(free, int(limit) - _proc_bytes("/proc/self/status", "VmRSS"))
    return free


def _proc_bytes(path: str, name: str) -> int:
    return 1024 * int(Path(path).read_bytes().split(f"{name}:".encode())[1].split()[0])
