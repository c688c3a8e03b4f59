"""NumPyro's `init_params`, which are unconstrained, as values of a model's sites."""

from collections.abc import Collection, Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.distributions.transforms import biject_to

from gibbs_jax.derive.sampler import DerivedSampler
from gibbs_jax.derive.starts import check_given
from gibbs_jax.engine import graph
from gibbs_jax.engine.folding import fold
from gibbs_jax.interop.replay import Replay
from gibbs_jax.problem.model import touching


def check_names(sampler: DerivedSampler, params: Any) -> None:
    if not isinstance(params, Mapping):
        raise TypeError(f"init_params must be a dict of sites, not a {type(params).__name__}.")
    if unknown := [name for name in params if name not in sampler.latent_sites]:
        raise ValueError(
            f"init_params names {unknown[0]!r}, which is no latent site. "
            f"Choose among: {', '.join(sampler.latent_sites)}."
        )


def constrained(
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


def check_possible(
    sampler: DerivedSampler, start: Mapping[str, np.ndarray], given: Collection[str]
) -> None:
    """Raise unless a start, of which the sites `given` are the user's, has a finite density."""
    model = sampler.reading
    check_given(model, {name: start[name] for name in given})
    env = {x.variable: np.asarray(start[x.name], x.variable.dtype) for x in model.sites}
    terms = touching(model.terms, *(site for site in model.sites if site.name in given))
    for term, log in zip(terms, fold([term.log for term in terms], env), strict=True):
        if not np.isfinite(log).all():
            raise term.place.error(
                "its density is zero or undefined at `init_params`.",
                "Correct them (as for NUTS, they are unconstrained), or leave them out.",
            )
