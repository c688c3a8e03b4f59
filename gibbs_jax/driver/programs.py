"""A sampler traced for the driver, and what its programs say about its data and its sites."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, cast

import jax
import numpy as np
from jax.tree_util import Partial
from jax.typing import DTypeLike

from gibbs_jax.engine import Sampler, Sweep, graph
from gibbs_jax.engine.folding import in_numpy
from gibbs_jax.engine.graph import Node
from gibbs_jax.engine.program import Program
from gibbs_jax.engine.state import is_float, is_key, named_leaves, with_keys, without_keys
from gibbs_jax.engine.step import State, Step, as_pytree, report
from gibbs_jax.engine.tracing import Chain, Tracer

if TYPE_CHECKING:
    from gibbs_jax.derive.sampler import DerivedSampler

# Operations whose result is not finite wherever an input is not.
_SPREADING = frozenset(
    {"add", "sub", "mul", "neg", "abs", "square", "sqrt", "log", "log1p", "reduce_sum"}
    | {"dot_general", "broadcast_in_dim", "reshape", "squeeze", "transpose"}
)


def precision(dtype: DTypeLike) -> AbstractContextManager:
    """Makes `dtype` the default float of this thread, whatever JAX's global flag says."""
    if np.dtype(dtype) not in (np.float32, np.float64):
        raise ValueError(f"dtype must be float64 or float32, not {np.dtype(dtype)}.")
    return jax.enable_x64(np.dtype(dtype) == np.float64)


def check_untraced(*arguments: Any) -> None:
    """Under `jit`, even an array that is made from a constant is traced."""
    if any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves((jax.device_put(0), arguments))):
        raise TypeError(
            "`sample` and `extend` drive chains from Python, so they cannot run under jit, vmap or "
            "grad. There, use gj.run(key, sampler.sweep, sampler.init, num_samples) with a sampler "
            "from gj.derive. For many data sets, use gj.sample_batch."
        )


def derived(sampler: Sampler | None) -> "DerivedSampler | None":
    """The sampler, if it has a model. A hand-written one never makes us import NumPyro."""
    return cast("DerivedSampler", sampler) if sampler and sampler.model is not None else None


def as_sampler(
    model: Any, data: Mapping[str, Any] | None, init: Any = None, **options: Any
) -> Sampler:
    """A sampler in JAX's current float width. `options` are those of `derive`."""
    if isinstance(model, Sampler):
        if data is not None or init is not None:
            raise ValueError(
                "A Sampler holds its own data and start, so `data` and `init` cannot be given with "
                "one. Pass them where the sampler is made, to `Sampler` or `derive`."
            )
        return model.in_working_precision()
    if not callable(model):
        raise TypeError(f"sample needs a NumPyro model or a Sampler, not a {type(model).__name__}.")
    if isinstance(model, Sweep):
        raise TypeError("A sweep needs a start too: pass Sampler(init, sweep) to `sample`.")
    from gibbs_jax.derive.sampler import derive_or_reuse

    return derive_or_reuse(model, data, init=init, **options)


def names_in(sites: Sequence[str] | str | None, option: str = "keep") -> tuple[str, ...] | None:
    if sites is None:
        return None
    if callable(sites):
        raise TypeError(
            f"`{option}` takes site names here. To store a function of the state, "
            "pass it as Sampler(..., values=function)."
        )
    if not np.iterable(sites):
        raise TypeError(f"`{option}` takes a list of site names, not {sites!r}.")
    return (sites,) if isinstance(sites, str) else tuple(dict.fromkeys(sites))


def trace_chain(key: Any, sampler: Sampler, warms_up: bool, names: Sequence[str] | None) -> Chain:
    """The programs of a chain that yields the named sites, or by default all."""
    # A derived sampler has checked its data against the model, which knows what may be missing.
    tracer = Tracer(inspect=check_data if type(sampler) is Sampler else None)
    values = sampler.select(None if names is None else tuple(names))
    if not (isinstance(values, Program) and _is_flat(values.code.outputs)):
        values = Partial(_named_values, as_pytree(values))
    warmup = sampler.warmup if warms_up else None
    chain = tracer.chain(key, sampler.init, warmup, sampler.sweep, values)
    if not chain.keep.code.outputs:
        raise ValueError("There is nothing to store. Name at least one site in `keep`.")
    return chain


def _is_flat(outputs: Any) -> bool:
    return named_leaves(outputs) == outputs and not any(map(is_key, outputs.values()))


def _named_values(values: Callable[[State], Any], state: State) -> dict[str, jax.Array]:
    return named_leaves(without_keys(values(state)))


def moving_sites(chain: Chain) -> list[str]:
    """The kept sites that depend on something that the sweep changes."""
    code, step = chain.keep.code, chain.sampling.step.code
    entries = zip(*map(jax.tree.leaves, (code.inputs, step.inputs[1], step.outputs)), strict=True)
    moving = {node for node, old, new in entries if new is not old}
    return [name for name, node in code.outputs.items() if node.variables & moving]


def step_stats(sweep: Step, state: State, last_state: State, num_chains: int) -> dict[str, Any]:
    """What the steps report about each chain, worked out in NumPy to spare a compilation."""

    def one_chain(raw: State) -> dict[str, jax.Array]:
        return report(sweep, with_keys(raw, state))

    return jax.tree.map(np.array, in_numpy(jax.vmap(one_chain, axis_size=num_chains), last_state))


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
