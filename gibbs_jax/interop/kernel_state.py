"""What `Kernel` hands to NumPyro's `MCMC` from one iteration to the next."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.tree_util import register_pytree_node_class


class Progress(NamedTuple):
    number: Any  # Of the sweeps made since warm-up ended.
    doubts: dict[str, Any]  # The count of each.


@register_pytree_node_class
class Latent(dict):
    """The latent sites' values, which bring the deterministic ones and the progress along.

    `MCMC` shows only this to `postprocess_fn`, and takes its keys for the sites to summarise.
    """

    def __init__(self, latent: dict[str, Any], deterministic: dict[str, Any], progress: Progress):
        super().__init__(latent)
        self.deterministic, self.progress = deterministic, progress

    def tree_flatten(self) -> tuple[tuple[dict, dict, Progress], None]:
        return (dict(self), self.deterministic, self.progress), None

    @classmethod
    def tree_unflatten(cls, _: None, parts: tuple[dict, dict, Progress]) -> Latent:
        return cls(*parts)


@register_pytree_node_class
class Collected(dict):
    """The values that `MCMC` collects, until they are complete.

    `MCMC` never tells a kernel that a run has ended, or shows it the other chains. But its last act
    is to put this pytree together from arrays shaped (chain, draw, ...). Those are handed to
    `finish`, and become the plain dict that the user gets.
    """

    def __init__(self, values: dict[str, Any], progress: Progress, finish: Callable[..., None]):
        super().__init__(values)
        self._progress, self._finish = progress, finish

    def copy(self) -> Collected:
        return Collected(self, self._progress, self._finish)

    def tree_flatten(self) -> tuple[tuple[dict, Progress], Callable[..., None]]:
        return (dict(self), self._progress), self._finish

    @classmethod
    def tree_unflatten(cls, finish: Callable[..., None], parts: tuple[dict, Progress]) -> dict:
        values, (number, counts) = parts
        is_table = isinstance(number, jax.Array) and not is_traced(number) and number.ndim == 2
        # While vectorised chains run, their draws lie along the first axis instead.
        if not (is_table and number.size and (np.diff(np.array(number), prepend=0) > 0).all()):
            return cls(*parts, finish)
        finish(jax.device_get(values), {name: np.asarray(x)[:, -1] for name, x in counts.items()})
        return values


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


def is_traced(tree: Any) -> bool:
    return any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(tree))
