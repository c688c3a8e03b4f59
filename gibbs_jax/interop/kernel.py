"""The derived sampler as a kernel for `numpyro.infer.MCMC`."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from numpyro.infer.mcmc import MCMCKernel

from gibbs_jax import random
from gibbs_jax.derive.plan import Plan
from gibbs_jax.derive.programs import as_threefry
from gibbs_jax.derive.sampler import DerivedSampler, derive, derive_or_reuse
from gibbs_jax.engine.folding import fold
from gibbs_jax.engine.program import Program
from gibbs_jax.engine.state import is_key
from gibbs_jax.engine.step import State, Step, looped, prepare, report
from gibbs_jax.interop.init_params import check_names, check_possible, constrained
from gibbs_jax.interop.kernel_state import Edition, KernelState, Latent

_editions = itertools.count()


class Kernel(MCMCKernel):
    """Gibbs sampling in `numpyro.infer.MCMC`: write `Kernel(model)` in place of `NUTS(model)`.

    `steps`, `init` and `textbook` are those of `derive`. It works in JAX's current float width.
    """

    def __init__(
        self,
        model: Callable[..., Any],
        *,
        steps: Mapping[str, Step] | None = None,
        init: Mapping[str, Any] | None = None,
        textbook: bool = False,
    ) -> None:
        if not callable(model):
            raise TypeError(f"Kernel needs a NumPyro model, not a {type(model).__name__}.")
        self.model = model
        self._options: dict[str, Any] = {"steps": steps, "init": init, "textbook": textbook}
        self._chains: _Chains | None = None
        self._arguments: Any = None

    @property
    def sample_field(self) -> str:
        return "z"

    @property
    def default_fields(self) -> tuple[str, ...]:
        return ("z", "diverging")

    @property
    def plan(self) -> Plan:
        """How each site was updated in the last run."""
        if self._chains is None:
            raise ValueError("The plan depends on the data. Run the kernel first, or use `derive`.")
        return self._chains.sampler.plan

    def postprocess_fn(self, model_args: Any, model_kwargs: Any) -> Callable[[Latent], dict]:
        return lambda z: {**z, **z.deterministic}

    def init(
        self,
        rng_key: jax.Array,
        num_warmup: int,
        init_params: Mapping[str, Any] | None = None,
        model_args: tuple = (),
        model_kwargs: Mapping[str, Any] | None = None,
    ) -> KernelState:
        """Derive the sampler and start one chain for each key. `MCMC` calls this in every run."""
        self._arguments = tuple(model_args), dict(model_kwargs or {})
        sampler = self._derive(*self._arguments)
        if self._chains is None or self._chains.sweep is not sampler.sweep:
            self._chains = _Chains(sampler)
        Edition.latest.number = self._chains.edition
        return self._chains.start(rng_key, num_warmup, init_params)

    def sample(
        self, state: KernelState, model_args: tuple, model_kwargs: Mapping[str, Any] | None
    ) -> KernelState:
        """One sweep, which also tunes during the first `num_warmup`."""
        arguments = tuple(model_args), dict(model_kwargs or {})
        same = self._chains is not None and _same(arguments, self._arguments)
        chains = _Chains(self._derive(*arguments)) if same is False else self._chains
        assert chains is not None
        state = chains.advance(state)
        if isinstance(same, bool):
            return state
        # The plan was made for the data that `init` saw, and `MCMC` passes no others.
        z = jax.tree.map(
            lambda x: jnp.where(same, x, np.nan if x.dtype.kind == "f" else x), state.z
        )
        return state._replace(z=z, diverging=state.diverging | ~same)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_chains": None, "_arguments": None}

    def _derive(self, args: tuple, kwargs: dict[str, Any]) -> DerivedSampler:
        model, data = _by_keyword(self.model, args, kwargs)
        if any(self._options.values()):
            return derive(model, data, **self._options)
        return derive_or_reuse(model, data)


class _Chains:
    """Starts and advances the chains of one derived sampler."""

    def __init__(self, sampler: DerivedSampler) -> None:
        self.sampler, self.sweep, self.edition = sampler, sampler.sweep, next(_editions)
        self._starts: dict[Any, Program] = {}

    def start(self, rng_key: jax.Array, num_warmup: int, params: Any) -> KernelState:
        if params is not None:
            check_names(self.sampler, params)
        shape = _chain_shape(rng_key)
        raw = _mapped(_raw_key, shape)(rng_key)
        inputs = raw, dict(params or {})
        signature = str(jax.tree.map(jax.typeof, inputs))
        if signature not in self._starts:
            self._starts[signature] = Program.trace(_mapped(self._begin, shape), *inputs)
        program = self._starts[signature]
        if _is_concrete((program, inputs)):
            state, z, given = _in_numpy(program, inputs)
            self._check(state, z | given, list(given), shape)
        else:
            state, z, _ = program(*inputs)
            if _is_concrete(program):  # As under `pmap`: another key will fail just the same.
                self._check_any_start()
        count = np.zeros(shape, np.int32)
        memory = {name: value for name, value in state.items() if name not in z}
        return KernelState(
            count, z, np.zeros(shape, bool), memory, count + num_warmup, rng_key, Edition()
        )

    def _begin(self, raw: jax.Array, params: dict[str, jax.Array]) -> tuple[State, Latent, dict]:
        key = jax.random.wrap_key_data(raw, impl="threefry2x32")
        state, given = self.sampler.init(random.fold_in(key, 0)), {}
        if params:
            given = constrained(self.sampler, params, self.sampler.values(state))
            state = self.sampler.with_values(state, given)
        return state, self._values(state), given

    def _check(self, state: State, values: dict, given: list[str], shape: tuple[int, ...]) -> None:
        chains = [
            jax.tree.map(lambda x, at=at: np.asarray(x)[at], (state, values))
            for at in np.ndindex(shape)
        ]
        if given:
            check_possible(self.sampler, [values for _, values in chains], given)
        for own, _ in chains:
            self.sampler.check_start(own)

    def _check_any_start(self) -> None:
        with jax.core.eval_context():
            key = jax.random.key(0, impl="threefry2x32")
            self.sampler.check_start(_in_numpy(self.sampler.init, key))  # type: ignore[arg-type]

    def advance(self, state: KernelState) -> KernelState:
        shape = _chain_shape(state.rng_key)
        expected = self.sampler.init.code.outputs  # type: ignore[attr-defined]
        inner = {name: x for name, x in state.z.items() if name in expected} | state.memory
        reported = self.sampler.values.code.outputs  # type: ignore[attr-defined]
        _check_fits((inner, {**state.z, **state.z.deterministic}), (expected, reported), shape)
        # One flag for all chains: under `vmap`, a flag for each would run both sides of a branch.
        tunes = jnp.ravel(state.i < state.num_warmup)[0]
        sweep = _mapped(partial(self._sweep, tunes), shape)
        inner, z, diverging = sweep(state.rng_key, state.i + 1, inner)
        memory = {name: inner[name] for name in state.memory}
        return state._replace(i=state.i + 1, z=z, diverging=diverging, memory=memory)

    def _sweep(
        self, tunes: jax.Array, key: jax.Array, number: jax.Array, state: State
    ) -> tuple[State, Latent, jax.Array]:
        key = random.fold_in(as_threefry(key), number)
        # Nothing tells a kernel that a state comes from a run on other data, so trust no cache.
        prepared = prepare(self.sweep, state)
        new = _either(tunes, looped(self.sampler.warmup), looped(self.sweep), key, prepared)
        before, after = (report(self.sweep, x) for x in (state, new))
        faults = [name for name in after if name.endswith(("divergences", "failures"))]
        diverging = jnp.array([jnp.any(after[name] > before[name]) for name in faults]).any()
        return new, self._values(new), diverging

    def _values(self, state: State) -> Latent:
        values = dict(self.sampler.values(state))
        return Latent({name: values.pop(name) for name in self.sampler.latent_sites}, values)


def _either(flag: jax.Array, first: Any, second: Any, *args: Any) -> Any:
    """Programs that differ only in a flag among their data are compiled once."""
    if first.code != second.code:
        return lax.cond(flag, lambda: first(*args), lambda: second(*args))
    return jax.tree.map(lambda a, b: a if a is b else jnp.where(flag, a, b), first, second)(*args)


def _check_fits(state: State, expected: State, chains: tuple[int, ...]) -> None:
    given = jax.tree.map(lambda x: (np.shape(x)[len(chains) :], x.dtype), state)
    if given != jax.tree.map(lambda node: (node.shape, node.dtype), expected):
        raise ValueError(
            "The warmed-up state does not fit these data, which need other sites, shapes or "
            "updates. Set `mcmc.post_warmup_state = None` to warm up again."
        )


def _by_keyword(model: Any, args: tuple, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The model and its arguments in the form that `derive` takes."""
    signature = inspect.signature(model)
    signature.bind_partial(*args)  # Raises if there are too many.
    leading = list(signature.parameters.values())[: len(args)]
    if all(p.kind == p.POSITIONAL_OR_KEYWORD for p in leading):
        return model, dict(**{p.name: x for p, x in zip(leading, args, strict=True)}, **kwargs)
    names = [f"argument {number}" for number in range(len(args))]

    def positional(**data: Any) -> Any:
        return model(*[data.pop(name) for name in names], **data)

    return positional, dict(zip(names, args, strict=True)) | kwargs


def _same(arguments: Any, known: Any) -> bool | jax.Array:
    """Whether two sets of arguments are the same: a traced answer, if they are traced."""
    (leaves, tree), (known_leaves, known_tree) = map(jax.tree.flatten, (arguments, known))
    if tree != known_tree:
        return False
    pairs = [(x, y) for x, y in zip(leaves, known_leaves, strict=True) if x is not y]
    if not all(isinstance(x, jax.core.Tracer) and x.shape == np.shape(y) for x, y in pairs):
        return False
    equal = [jnp.array_equal(x, jnp.asarray(y, x.dtype), equal_nan=True) for x, y in pairs]
    return jnp.array(equal).all() if pairs else True


def _raw_key(key: jax.Array) -> jax.Array:
    return jax.random.key_data(as_threefry(key))


def _chain_shape(key: jax.Array) -> tuple[int, ...]:
    return key.shape if is_key(key) else key.shape[:-1]


def _mapped(function: Callable[..., Any], chains: tuple[int, ...]) -> Callable[..., Any]:
    return jax.vmap(function) if chains else function


def _is_concrete(tree: Any) -> bool:
    return not any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(tree))


def _in_numpy(program: Program, args: Any) -> Any:
    """A start is made once, which would not repay compiling it."""
    code = program.code
    variables = [*code.parameters, *jax.tree.leaves(code.inputs)]
    arrays = [x if is_key(x) else np.asarray(x) for x in jax.tree.leaves((program.data, args))]
    return fold(code.outputs, dict(zip(variables, arrays, strict=True)))
