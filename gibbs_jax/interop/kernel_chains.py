"""Starting and advancing a derived sampler's chains, a sweep at a time, for `Kernel`."""

from __future__ import annotations

import hashlib
import itertools
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from numpyro.distributions.transforms import biject_to

from gibbs_jax import random
from gibbs_jax.derive.programs import as_threefry
from gibbs_jax.derive.sampler import DerivedSampler
from gibbs_jax.derive.starts import check_given
from gibbs_jax.diagnostics.causes import Problem
from gibbs_jax.driver.identity import model_outline
from gibbs_jax.driver.verdict import Judge, in_words
from gibbs_jax.engine import graph
from gibbs_jax.engine.chains import repeat
from gibbs_jax.engine.program import Program
from gibbs_jax.engine.state import is_key
from gibbs_jax.engine.step import Doubt, State, counts, doubts, looped, prepare, report
from gibbs_jax.interop.kernel_state import Edition, KernelState, Latent, Progress, is_traced
from gibbs_jax.labels import Labels, labels_of
from gibbs_jax.predictive.replay import Replay
from gibbs_jax.problem.density import densities, environment
from gibbs_jax.problem.model import touching

_editions = itertools.count()


class Chains:
    def __init__(self, sampler: DerivedSampler) -> None:
        self.sampler, self.sweep, self.edition = sampler, sampler.sweep, next(_editions)
        self._digest = _digest(sampler)
        self._messages: dict[str, str] = {}
        self._programs: dict[str, Program] = {}
        self._spare: State = None  # A valid start, for a state that comes from other data.

    def start(self, rng_key: jax.Array, num_warmup: int, params: Any) -> KernelState:
        if params is not None:
            _check_names(self.sampler, params)
        shape = _chain_shape(rng_key)
        state, z = self._started(_mapped(_raw_key, shape)(rng_key), dict(params or {}))
        self._keep_spare()
        zeros = np.zeros(shape, np.int32)
        return KernelState(
            i=zeros,
            z=z,
            diverging=np.zeros(shape, bool),
            memory=state,
            digest=zeros + np.int32(self._digest or 0),
            num_warmup=zeros + np.int32(num_warmup),
            rng_key=rng_key,
            edition=Edition(),
        )

    def advance(self, state: KernelState) -> KernelState:
        """One sweep. If the state was tuned to other data, the chains first warm up afresh.

        A proposal that was fitted to other data would leave a chain all but frozen.
        """
        shape = _chain_shape(state.rng_key)
        self._check_fits(state, shape)
        self._keep_spare()
        # Flags are shared by the chains: under `vmap`, each one's own would run both branches.
        made, num_warmup = (jnp.ravel(x)[0] for x in (state.i, state.num_warmup))
        warming = made < num_warmup
        if self._digest is None:
            foreign, memory = (
                jnp.array(False),
                _mapped(partial(prepare, self.sweep), shape)(state.memory),
            )
        else:
            foreign = jnp.any(state.digest != self._digest)
            memory = jax.tree.map(partial(jnp.where, foreign), self._spare, state.memory)

        def sweep(keys: jax.Array, number: jax.Array, memory: State) -> State:
            return _mapped(partial(self._sweep, warming | (number <= made)), shape)(keys, memory)

        def keys(number: jax.Array) -> jax.Array:
            return _mapped(lambda key: random.fold_in(as_threefry(key), number), shape)(
                state.rng_key
            )

        extra = jnp.where(foreign, num_warmup, 0)
        new = repeat(sweep, keys, memory, made + 1 - extra, extra + 1)
        return state._replace(
            i=state.i + 1,
            z=_mapped(self._values, shape)(new, state.i + 1 - state.num_warmup),
            diverging=_mapped(self._diverged, shape)(memory, new),
            memory=new,
            digest=jnp.full_like(state.digest, self._digest or 0),
        )

    def problems(self, draws: dict[str, np.ndarray], last: dict[str, np.ndarray]) -> list[Problem]:
        """`sample`'s verdict on draws, given the counts of the steps' doubts at the last one."""
        sampler, judge = self.sampler, Judge(draws, None, (), Labels())
        if self._digest is not None:
            labels = labels_of(sampler.model, sampler.data)
            judge = Judge(draws, sampler.reading, sampler.options["init"], labels)
        doubted = in_words({name: Doubt(x, self._messages[name]) for name, x in last.items()})
        return judge.problems(draws, doubted, report="mcmc.print_summary()")

    def _started(self, raw: jax.Array, params: dict[str, Any]) -> tuple[State, Latent]:
        """Starts from raw keys. They are checked, unless they are traced."""
        inputs, shape = (raw, params), raw.shape[:-1]
        if self._digest is None or is_traced(inputs):
            return _mapped(self._begin, shape)(*inputs)[:2]
        signature = str(jax.tree.map(jax.typeof, inputs))
        if signature not in self._programs:
            self._programs[signature] = Program.trace(_mapped(self._begin, shape), *inputs)
        state, z, given = self._programs[signature].in_numpy(*inputs)
        for chain in np.ndindex(shape):
            own, values = jax.tree.map(lambda x, at=chain: x[(*at, ...)], (state, z | given))
            if given:
                _check_possible(self.sampler, values, given)
            self.sampler.check_start(own)
            self._spare = own if self._spare is None else self._spare
        return state, z

    def _keep_spare(self) -> None:
        """Under `pmap` this also finds a failed start, which traced keys would hide."""
        if self._spare is None and self._digest is not None:
            with untransformed():
                self._started(np.zeros(2, np.uint32), {})  # type: ignore[arg-type]

    def _begin(self, raw: jax.Array, params: dict[str, jax.Array]) -> tuple[State, Latent, dict]:
        key = jax.random.wrap_key_data(raw, impl="threefry2x32")
        state, given = self.sampler.init(random.fold_in(key, 0)), {}
        if params:
            given = _constrained(self.sampler, params, self.sampler.values(state))
            state = self.sampler.with_values(state, given)
        return prepare(self.sweep, state), self._values(state, jnp.int32(0)), given

    def _sweep(self, tunes: jax.Array, key: jax.Array, state: State) -> State:
        return _either(tunes, looped(self.sampler.warmup), looped(self.sweep), key, state)

    def _values(self, state: State, number: jax.Array) -> Latent:
        values = dict(self.sampler.values(state))
        latent = {name: values.pop(name) for name in self.sampler.latent_sites}
        with np.errstate(all="ignore"):  # At the start, a rate is 0 / 0.
            found = doubts(report(self.sweep, state))
        self._messages = {name: doubt.message for name, doubt in found.items()}
        return Latent(latent, values, Progress(number, counts(found)))

    def _diverged(self, old: State, new: State) -> jax.Array:
        before, after = doubts(report(self.sweep, old)), doubts(report(self.sweep, new))
        return jnp.array([jnp.any(after[k].count > before[k].count) for k in after]).any()

    def _check_fits(self, state: KernelState, chains: tuple[int, ...]) -> None:
        if not isinstance(state.z, Latent):
            raise TypeError("A state's `z` cannot be replaced. Start elsewhere with `init_params`.")
        parts = state.memory, state.z | state.z.deterministic
        given = jax.tree.map(lambda x: (np.shape(x)[len(chains) :], x.dtype), parts)
        programs: Any = self.sampler.init, self.sampler.values
        outputs = tuple(program.code.outputs for program in programs)
        if given != jax.tree.map(lambda node: (node.shape, node.dtype), outputs):
            raise ValueError(
                "The warmed-up state does not fit these data, which need other sites, shapes or "
                "updates. Set `mcmc.post_warmup_state = None` to warm up again."
            )


@contextmanager
def untransformed() -> Iterator[None]:
    """Step outside a `pmap`, whose mesh would stick to graphs that outlive it."""
    with jax.core.eval_context(), jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
        yield


def _digest(sampler: DerivedSampler) -> int | None:
    """A number for the posterior, the same in every process; None if the data are traced."""
    # Asking for the programs traces them, which is then not done under a later `pmap`.
    if is_traced((sampler.init, sampler.warmup, sampler.sweep, sampler.values)):
        return None
    with jax.core.eval_context():
        mark = model_outline(sampler.reading)
    parts = mark["digest"].encode(), mark["numbers"].tobytes(), mark["fine"].tobytes()
    return int.from_bytes(hashlib.blake2s(b"".join(parts), digest_size=4).digest(), signed=True)


def _either(flag: jax.Array, first: Any, second: Any, *args: Any) -> Any:
    """Programs that differ only in a flag among their data are compiled once."""
    if first.code != second.code:
        return lax.cond(flag, lambda: first(*args), lambda: second(*args))
    return jax.tree.map(lambda a, b: a if a is b else jnp.where(flag, a, b), first, second)(*args)


def _raw_key(key: jax.Array) -> jax.Array:
    return jax.random.key_data(as_threefry(key))


def _chain_shape(key: jax.Array) -> tuple[int, ...]:
    return key.shape if is_key(key) else key.shape[:-1]


def _mapped(function: Callable[..., Any], chains: tuple[int, ...]) -> Callable[..., Any]:
    return jax.vmap(function) if chains else function


def _check_names(sampler: DerivedSampler, params: Any) -> None:
    if not isinstance(params, Mapping):
        raise TypeError(f"init_params must be a dict of sites, not a {type(params).__name__}.")
    if unknown := [name for name in params if name not in sampler.latent_sites]:
        raise ValueError(
            f"init_params names {unknown[0]!r}, which is no latent site. "
            f"Choose among: {', '.join(sampler.latent_sites)}."
        )


def _constrained(
    sampler: DerivedSampler, params: Mapping[str, jax.Array], others: Mapping[str, jax.Array]
) -> dict[str, jax.Array]:
    """The values that `params` stand for. `others` has every site, as a support may need them."""
    replay = Replay(sampler.model, sampler.data)
    variables = {node.params["name"]: node for node in replay.reader.variables.values()}
    env = {node: others[name] for name, node in variables.items()}
    for name, node in variables.items():
        if name in params:
            free = graph.variable(jnp.asarray(params[name]))
            value = replay.trace(partial(_constrain, name), free)
            if value.shape not in ((), node.shape):
                raise ValueError(
                    f"init_params[{name!r}] gives a value of shape {value.shape}, but the site has "
                    f"{node.shape}. As for NUTS, give unconstrained values, a row for each chain."
                )
            env[node] = jnp.broadcast_to(
                graph.evaluate(value, env | {free: params[name]}), node.shape
            )
    return {name: env[variables[name]] for name in params}


def _constrain(name: str, trace: dict[str, Any], free: jax.Array) -> jax.Array:
    if name not in trace or trace[name]["fn"].support.is_discrete:  # Imputed values, or labels.
        return free
    return biject_to(trace[name]["fn"].support)(free.astype(float))


def _check_possible(
    sampler: DerivedSampler, start: Mapping[str, np.ndarray], given: Collection[str]
) -> None:
    """Raise unless a start, of which the sites `given` are the user's, has a finite density."""
    model = sampler.reading
    check_given(model, {name: start[name] for name in given})
    terms = touching(model.terms, *(site for site in model.sites if site.name in given))
    found = densities(terms, environment(model.sites, start))
    for place in (term.place for term in terms if found[term.place.name].broken):
        raise place.error(
            "its density is zero or undefined at `init_params`.",
            "Correct them (as for NUTS, they are unconstrained), or leave them out.",
        )
