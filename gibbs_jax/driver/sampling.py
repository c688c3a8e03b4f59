"""`sample`: everything in one call."""

import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import jax
import numpy as np
from jax.tree_util import Partial
from jax.typing import DTypeLike

from gibbs_jax.driver.failure import NaNError, with_cause
from gibbs_jax.driver.guards import allocate_draws, check_data, warn_about
from gibbs_jax.driver.runner import Runner
from gibbs_jax.driver.session import precision, progress_bar, runner_for
from gibbs_jax.engine import Sampler, Sweep, graph
from gibbs_jax.engine.folding import fold
from gibbs_jax.engine.program import Program
from gibbs_jax.engine.state import is_key, named_leaves, with_keys, without_keys
from gibbs_jax.engine.step import Key, State, Step, as_pytree, report
from gibbs_jax.engine.tracing import Chain, Tracer, check_counts, check_length, checked_key
from gibbs_jax.fit import Fit, Seconds
from gibbs_jax.labels import labels_of


def sample(
    key: Key | int,
    model: Callable[..., Any] | Sampler,
    data: Mapping[str, Any] | None = None,
    *,
    num_samples: int = 1000,
    num_warmup: int | None = None,
    num_chains: int = 4,
    thinning: int = 1,
    keep: Sequence[str] | str | None = None,
    init: Any = None,
    dtype: DTypeLike = np.float64,
    devices: Sequence[jax.Device] | None = None,
    progress: bool = True,
) -> Fit:
    """Draw from the posterior of a NumPyro model, or run a `Sampler`, in float64 on all cores.

    Ctrl-C returns the draws so far. A `ConvergenceWarning` names the sites that have not mixed.

    Args:
        key: A random key, or an integer seed.
        model: A NumPyro model, or a `Sampler`.
        data: The model's keyword arguments.
        num_samples: The number of draws to keep from each chain.
        num_warmup: The number of sweeps that tune and are dropped; the sampler has a default.
        num_chains: The number of chains.
        thinning: Keep the last of every `thinning` sweeps.
        keep: The names of the sites to store; by default, all.
        init: Starting values for some or all of a model's sites.
        dtype: The width of floats, float64 or float32.
        devices: The devices to share the chains among.
        progress: Whether to show a progress bar on standard error.
    """
    began = time.perf_counter()
    check_counts(num_samples=num_samples, num_chains=num_chains, thinning=thinning)
    with precision(dtype), ExitStack() as stack:
        key = checked_key(key)
        sampler = _as_sampler(model, data, init).in_working_precision()
        num_warmup = sampler.default_warmup if num_warmup is None else num_warmup
        check_counts(num_warmup=num_warmup)
        num_warmup, num_samples, num_chains, thinning = map(
            int, (num_warmup, num_samples, num_chains, thinning)
        )
        chain = _trace(key, sampler, num_warmup > 0, _names(keep))
        state = chain.sampling.step.code.inputs[1]
        draws = allocate_draws(chain.keep.code.outputs, state, num_chains, num_samples)
        check_length(num_warmup + num_samples * thinning)

        runner = stack.enter_context(runner_for(chain, num_chains, thinning, devices))
        runner.start(key)
        _check_starts(sampler, chain, runner, num_chains)

        compiled = warmed = time.perf_counter()
        interrupted = False
        try:
            with progress_bar(num_warmup + num_samples * thinning, progress) as show:
                show("Warming up", runner.warm_up(num_warmup))
                warmed = time.perf_counter()
                show("Sampling", runner.sample(num_samples * thinning, draws))
        except NaNError as error:
            raise with_cause(error, sampler.sweep, chain.seed.code.outputs[0].aval) from None
        except KeyboardInterrupt:
            kept = (runner.position.iteration - num_warmup) // thinning
            if kept < 1:
                raise
            interrupted, draws = True, {name: value[:, :kept] for name, value in draws.items()}
        seconds = Seconds(compiled - began, warmed - compiled, time.perf_counter() - warmed)

        last_state = runner.stacked(lambda group: group.state)
        fit = Fit(
            draws=draws,
            stats=_stats(sampler.sweep, state, last_state, num_chains),
            sampler=sampler,
            last_state=last_state,
            chain_keys=runner.stacked(lambda group: group.key),
            iterations=runner.position.iteration,
            num_warmup=num_warmup,
            thinning=thinning,
            seconds=seconds,
            interrupted=interrupted,
            model=sampler.model,
            data=sampler.data,
            labels=labels_of(sampler.model, sampler.data),
        )
    if interrupted:
        message = f"Interrupted: returning the first {fit.num_samples:,} draws of each chain."
        warnings.warn(message, stacklevel=2)
    warn_about(fit, _moving_sites(chain, runner.moves), runner.not_finite)
    return fit


def _as_sampler(model: Any, data: Mapping[str, Any] | None, init: Any) -> Sampler:
    if isinstance(model, Sampler):
        if data is not None or init is not None:
            raise ValueError(
                "A Sampler holds its own data and start, so `data` and `init` cannot be given with "
                "one. Pass them where the sampler is made, to `Sampler` or `derive`."
            )
        return model
    if not callable(model):
        raise TypeError(f"sample needs a NumPyro model or a Sampler, not a {type(model).__name__}.")
    if isinstance(model, Sweep):
        raise TypeError("A sweep needs a start too: pass Sampler(init, sweep) to `sample`.")
    from gibbs_jax.derive.sampler import derive, derive_or_reuse

    return derive_or_reuse(model, data) if init is None else derive(model, data, init=init)


def _names(keep: Sequence[str] | str | None) -> tuple[str, ...] | None:
    if keep is None:
        return None
    if callable(keep):
        raise TypeError(
            "`keep` takes site names here. To store a function of the state, "
            "pass it as Sampler(..., values=function)."
        )
    return (keep,) if isinstance(keep, str) else tuple(dict.fromkeys(keep))


def _trace(key: Any, sampler: Sampler, warms_up: bool, names: tuple[str, ...] | None) -> Chain:
    # A derived sampler has checked its data against the model, which knows what may be missing.
    tracer = Tracer(inspect=check_data if type(sampler) is Sampler else None)
    values = sampler.select(names)
    if not (isinstance(values, Program) and _is_flat(values.code.outputs)):
        values = Partial(_named_values, as_pytree(values))
    warmup = sampler.warmup if warms_up else None
    chain = tracer.chain(key, sampler.init, warmup, sampler.sweep, values)
    if not chain.keep.code.outputs:
        raise ValueError("There is nothing to store. Name at least one site in `keep`.")
    return chain


def _check_starts(sampler: Sampler, chain: Chain, runner: Runner, num_chains: int) -> None:
    code = chain.init.code
    differ = any(node.variables & {*code.inputs} for node in jax.tree.leaves(code.outputs))
    leaves, tree = jax.tree.flatten(runner.stacked(lambda group: group.state))
    for number in range(num_chains if differ else 1):
        sampler.check_start(jax.tree.unflatten(tree, [leaf[number, ...] for leaf in leaves]))


def _is_flat(outputs: Any) -> bool:
    return named_leaves(outputs) == outputs and not any(map(is_key, outputs.values()))


def _named_values(values: Callable[[State], Any], state: State) -> dict[str, jax.Array]:
    return named_leaves(without_keys(values(state)))


def _moving_sites(chain: Chain, moves: Sequence[bool]) -> list[str]:
    """The kept sites that depend on something that the sweep changes."""
    code = chain.keep.code
    moving = {
        node for node, moved in zip(jax.tree.leaves(code.inputs), moves, strict=True) if moved
    }
    return [name for name, node in code.outputs.items() if node.variables & moving]


def _stats(sweep: Step, state: State, last_state: State, num_chains: int) -> dict[str, np.ndarray]:
    """What the steps report about each chain, worked out in NumPy to spare a compilation."""
    if getattr(sweep, "report", None) is None:
        return {}

    def one_chain(raw: State) -> dict[str, jax.Array]:
        return report(sweep, with_keys(raw, state))

    inputs = jax.tree.map(graph.variable, last_state)
    figures = graph.trace(jax.vmap(one_chain, axis_size=num_chains), inputs)
    env = dict(zip(jax.tree.leaves(inputs), jax.tree.leaves(last_state), strict=True))
    return {name: np.array(value) for name, value in fold(figures, env).items()}
