"""The derived sampler as a kernel for `numpyro.infer.MCMC`."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.infer.mcmc import MCMCKernel

from gibbs_jax.derive.sampler import DerivedSampler, derive_or_reuse
from gibbs_jax.driver.verdict import warn
from gibbs_jax.engine.step import Step
from gibbs_jax.interop.kernel_chains import Chains, untransformed
from gibbs_jax.interop.kernel_state import Collected, Edition, KernelState, Latent, is_traced
from gibbs_jax.problem.plan import Plan


class Kernel(MCMCKernel):
    """Gibbs sampling in `numpyro.infer.MCMC`: write `Kernel(model)` in place of `NUTS(model)`.

    `steps`, `init` and `textbook` are those of `derive`. It works in JAX's current float width,
    and a run ends with the `ConvergenceWarning` that `sample` would give.

    Each `chain_method`, thinning, `warmup` followed by `run`, `post_warmup_state`, pickling and
    `az.from_numpyro` work as with NUTS. Prefer "vectorized": without a progress bar, NumPyro
    compiles sequential chains once each. Bad data and a failed start raise the errors of `sample`,
    unless the data are traced. Under `jit` or `vmap` there is no warning.

    - `init_params` are unconstrained, for some or all sites. `init` takes plain values.
    - Other data in a later run are derived and compiled again, even with `jit_model_args=True`, as
      the plan depends on them. A warmed-up state then warms up again from one shared start, or is
      an error if sites or shapes differ.
    - Of `extra_fields`, `diverging` marks a sweep in which a step diverged or failed. There is no
      `potential_energy` or `num_steps`.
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
        self._chains: Chains | None = None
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
        return lambda z: Collected(z | z.deterministic, z.progress, self._warn)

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
        with nullcontext() if is_traced(self._arguments) else untransformed():
            sampler = self._derive(*self._arguments)
            if self._chains is None or self._chains.sweep is not sampler.sweep:
                sampler.check_draws({}, {})  # There are none yet, so at made-up points.
                self._chains = Chains(sampler)
        Edition.latest.number = self._chains.edition
        return self._chains.start(rng_key, num_warmup, init_params)

    def sample(
        self, state: KernelState, model_args: tuple, model_kwargs: Mapping[str, Any] | None
    ) -> KernelState:
        """One sweep, which also tunes during the first `num_warmup`."""
        arguments = tuple(model_args), dict(model_kwargs or {})
        same = self._chains is not None and _same(arguments, self._arguments)
        chains = Chains(self._derive(*arguments)) if same is False else self._chains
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

    def _warn(self, draws: dict[str, np.ndarray], doubts: dict[str, np.ndarray]) -> None:
        if self._chains is not None:
            warn(self._chains.problems(draws, doubts), stacklevel=1)

    def _derive(self, args: tuple, kwargs: dict[str, Any]) -> DerivedSampler:
        return derive_or_reuse(*_by_keyword(self.model, args, kwargs), **self._options)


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
    if tree != known_tree:  # type: ignore[operator]
        return False
    pairs = [(x, y) for x, y in zip(leaves, known_leaves, strict=True) if x is not y]
    if not all(isinstance(x, jax.core.Tracer) and x.shape == np.shape(y) for x, y in pairs):
        return False
    equal = [jnp.array_equal(x, jnp.asarray(y, x.dtype), equal_nan=True) for x, y in pairs]
    return jnp.array(equal).all() if pairs else True
