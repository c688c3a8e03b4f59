"""NumPyro's NUTS: the bare kernel in a compiled loop for its rate, and `MCMC` for its start."""

import importlib
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from harness import problems
from numpyro.handlers import seed as seeded
from numpyro.infer import MCMC, NUTS, init_to_uniform, init_to_value
from numpyro.infer.util import constrain_fn

from peers.numpyro_field_forms import FIELD_FORMS
from peers.numpyro_forms import TUNED, Form
from peers.worker import Arrays, Batch, Job

WARMUP = 1000
CHUNK, CALL_SECONDS = 2000, 0.5


def Sampler(job: Job) -> "CompiledLoop | AsAUser":
    numpyro.enable_x64()
    if job.name != "numpyro-tuned" and job.problem in ("mixture", "hmm"):
        importlib.import_module("funsor")  # NumPyro enumerates discrete sites with it.
    return AsAUser(job) if job.mode == "start" else CompiledLoop(job)


def _form(job: Job, seed: int) -> tuple[Form, list[str]]:
    model, data, monitored = problems.load(job.problem, job.scale, seed)
    if job.name == "numpyro-tuned":
        return (TUNED | FIELD_FORMS)[job.problem](**data), monitored
    dense = job.name == "numpyro-dense"
    if problems.is_case(job.problem):  # Cases call NumPy on their data, which must stay concrete.
        return Form(lambda: model(**data), {}, dense), monitored
    return Form(model, data, dense), monitored


def _kernel(form: Form, start: Arrays | None) -> NUTS:
    strategy = init_to_value(values=start) if start else init_to_uniform
    return NUTS(form.model, dense_mass=form.dense, init_strategy=strategy)


def _joined(chains: list[list[Arrays]]) -> Arrays:
    joined = [jax.tree.map(lambda *parts: np.concatenate(parts), *chain) for chain in chains]
    return jax.tree.map(lambda *parts: np.stack(parts), *joined)


class CompiledLoop:
    """Compiles once for all data of one shape, and warms up once for each."""

    def __init__(self, job: Job) -> None:
        numpyro.enable_validation(False)
        self.job = job
        self.advance: Callable[..., Any] | None = None
        self.shapes: Any = None
        self.chunk = 1
        self.warmed_for: tuple[int, int] | None = None

    def _compile(self, form: Form, monitored: list[str]) -> None:
        def started(key: jax.Array, data: Arrays, start: Arrays | None) -> tuple[NUTS, Any]:
            kernel = _kernel(form, start)
            return kernel, kernel.init(key, WARMUP, model_kwargs=data)

        def advance(state: Any, data: Arrays, count: jax.Array) -> tuple[Any, Arrays]:
            kernel, _ = started(state.rng_key, data, None)  # A kernel exists once it has started.

            def row(state: Any) -> Arrays:
                model = seeded(form.model, state.rng_key)
                sites = constrain_fn(model, (), data, state.z, return_deterministic=True)
                return {name: sites[name] for name in monitored} | {"_diverged": state.diverging}

            def iterate(index: jax.Array, carry: tuple[Any, Arrays]) -> tuple[Any, Arrays]:
                state = kernel.sample(carry[0], (), data)
                return state, jax.tree.map(
                    lambda x, new: x.at[index].set(new), carry[1], row(state)
                )

            rows = jax.tree.map(lambda x: jnp.zeros((CHUNK, *x.shape), x.dtype), row(state))
            return jax.lax.fori_loop(0, count, iterate, (state, rows))

        self.start = jax.jit(lambda *arguments: started(*arguments)[1])
        state = self.start(jax.random.key(0), form.data, form.start)
        self.advance = jax.jit(advance).lower(state, form.data, WARMUP).compile()

    def _iterate(self, chain: int, count: int) -> list[Arrays]:
        """In calls of under a second, since XLA's memory can grow until a call ends."""
        assert self.advance is not None
        parts = []
        while size := min(self.chunk, count):
            began = time.perf_counter()
            self.states[chain], rows = self.advance(self.states[chain], self.data, size)
            parts.append({name: np.asarray(x)[:size] for name, x in rows.items()})
            fitting = int(size * CALL_SECONDS / (time.perf_counter() - began))
            self.chunk, count = min(max(fitting, 1), 2 * self.chunk, CHUNK), count - size
        return parts

    def draw(self, seed: int, chains: int, draws: int) -> Batch:
        if self.warmed_for != (seed, chains):
            form, monitored = _form(self.job, seed)
            if (shapes := jax.tree.map(np.shape, form.data)) != self.shapes:
                self._compile(form, monitored)
                self.shapes = shapes
            self.data = jax.device_put(form.data)
            keys = (jax.random.key(1000 * seed + chain) for chain in range(chains))
            self.states = [self.start(key, form.data, form.start) for key in keys]
            began = time.perf_counter()
            for chain in range(chains):
                self._iterate(chain, WARMUP)
            self.warmup, self.warmed_for = time.perf_counter() - began, (seed, chains)
        began = time.perf_counter()
        parts = [self._iterate(chain, draws) for chain in range(chains)]
        seconds = time.perf_counter() - began
        sites = _joined(parts)
        divergent = float(sites.pop("_diverged").mean())
        return Batch(sites, seconds, self.warmup, divergent)


class AsAUser:
    """`MCMC(NUTS(model))` with its defaults. With no progress bar it compiles for each chain."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self.mcmc: MCMC | None = None

    def draw(self, seed: int, chains: int, draws: int) -> Batch:
        if self.mcmc is None:
            self.form, self.monitored = _form(self.job, seed)
            kernel = _kernel(self.form, self.form.start)
            self.mcmc = MCMC(kernel, num_warmup=WARMUP, num_samples=draws, num_chains=chains)
            began = time.perf_counter()
            self.mcmc.warmup(jax.random.key(seed), **self.form.data)
            self.warmup = time.perf_counter() - began
        began, parts = time.perf_counter(), []
        for _ in range(-(-draws // self.mcmc.num_samples)):  # Another length would compile again.
            self.mcmc.run(self.mcmc.post_warmup_state.rng_key, **self.form.data)
            self.mcmc.post_warmup_state = self.mcmc.last_state
            parts.append(self.mcmc.get_samples(group_by_chain=True))
        sites = {name: np.hstack([part[name] for part in parts]) for name in self.monitored}
        divergent = float(np.mean(np.asarray(self.mcmc.get_extra_fields()["diverging"])))
        return Batch(sites, time.perf_counter() - began, self.warmup, divergent)
