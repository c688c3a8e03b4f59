"""What `Kernel` hands to NumPyro's `MCMC` from one iteration to the next."""

from __future__ import annotations

import threading
from typing import Any, NamedTuple

import jax
from jax.tree_util import register_pytree_node_class


@register_pytree_node_class
class Latent(dict):
    """The latent sites' values, which bring the deterministic ones along.

    `MCMC` shows only this to `postprocess_fn`, and takes its keys for the sites to summarise.
    """

    def __init__(self, latent: dict[str, Any], deterministic: dict[str, Any]) -> None:
        super().__init__(latent)
        self.deterministic = deterministic

    def tree_flatten(self) -> tuple[tuple[dict, dict], None]:
        return (dict(self), self.deterministic), None

    @classmethod
    def tree_unflatten(cls, _: None, parts: tuple[dict, dict]) -> Latent:
        return cls(*parts)


@register_pytree_node_class
class Edition:
    """An empty pytree whose structure names the sampler that this thread last started.

    `MCMC` keeps its compiled loop while the arguments have the same ids, or with `jit_model_args`
    the same shapes, though their contents or the model's globals may have changed. A new
    structure makes JAX trace the loop again, even for a state that an earlier run left.
    """

    latest = threading.local()

    def tree_flatten(self) -> tuple[tuple[()], int | None]:
        return (), getattr(self.latest, "number", None)

    @classmethod
    def tree_unflatten(cls, *_: Any) -> Edition:
        return cls()


class KernelState(NamedTuple):
    """With vectorised chains, every array has a leading chain axis."""

    i: Any  # The number of sweeps made.
    z: Latent  # Values as the model sees them, not unconstrained ones. They are only a report.
    diverging: Any  # Whether a step of the last sweep diverged or failed.
    memory: dict[str, Any]  # The sampler's own state, tuning included.
    digest: Any  # Of the model and data that `memory` is for.
    num_warmup: Any
    rng_key: jax.Array
    edition: Edition
