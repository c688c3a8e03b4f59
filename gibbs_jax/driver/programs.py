"""A sampler traced for the driver, and what its programs say about sites."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.tree_util import Partial

from gibbs_jax.driver.guards import check_data
from gibbs_jax.engine import Sampler, Sweep, graph
from gibbs_jax.engine.folding import fold
from gibbs_jax.engine.program import Program
from gibbs_jax.engine.state import is_key, named_leaves, with_keys, without_keys
from gibbs_jax.engine.step import State, Step, as_pytree, report
from gibbs_jax.engine.tracing import Chain, Tracer


def as_sampler(
    model: Any, data: Mapping[str, Any] | None, init: Any = None, textbook: bool = False
) -> Sampler:
    """A sampler in JAX's current float width."""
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
    from gibbs_jax.derive.sampler import derive, derive_or_reuse

    if init is None and not textbook:
        return derive_or_reuse(model, data)
    return derive(model, data, init=init, textbook=textbook)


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


def moving_sites(chain: Chain, moves: Sequence[bool]) -> list[str]:
    """The kept sites that depend on something that the sweep changes."""
    code = chain.keep.code
    moving = {
        node for node, moved in zip(jax.tree.leaves(code.inputs), moves, strict=True) if moved
    }
    return [name for name, node in code.outputs.items() if node.variables & moving]


def step_stats(sweep: Step, state: State, last_state: State, num_chains: int) -> dict[str, Any]:
    """What the steps report about each chain, worked out in NumPy to spare a compilation."""
    if getattr(sweep, "report", None) is None:
        return {}

    def one_chain(raw: State) -> dict[str, jax.Array]:
        return report(sweep, with_keys(raw, state))

    inputs = jax.tree.map(graph.variable, last_state)
    figures = graph.trace(jax.vmap(one_chain, axis_size=num_chains), inputs)
    env = dict(zip(jax.tree.leaves(inputs), jax.tree.leaves(last_state), strict=True))
    return jax.tree.map(np.array, fold(figures, env))
