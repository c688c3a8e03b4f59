"""Ready models. Each is a plain NumPyro model, and none has a sampler of its own."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from gibbs_jax.models.catalogue import READY, example_path

if TYPE_CHECKING:
    from gibbs_jax.models._change_point import change_point as change_point
    from gibbs_jax.models._components import hmm as hmm
    from gibbs_jax.models._components import mixture as mixture
    from gibbs_jax.models._formula import columns as columns
    from gibbs_jax.models._local_level import local_level as local_level
    from gibbs_jax.models._normal import normal as normal
    from gibbs_jax.models._normal import variance_prior as variance_prior
    from gibbs_jax.models._ready import ReadyModel as ReadyModel
    from gibbs_jax.models._regression import censored as censored
    from gibbs_jax.models._regression import horseshoe as horseshoe
    from gibbs_jax.models._regression import linear as linear
    from gibbs_jax.models._regression import logistic as logistic
    from gibbs_jax.models._regression import poisson as poisson
    from gibbs_jax.models._regression import probit as probit
    from gibbs_jax.models._regression import robust as robust
    from gibbs_jax.models._regression import spike_slab as spike_slab

# Names load on first use: the catalogue needs no JAX, and only regressions need formulas.
_HOME = {
    "ReadyModel": "_ready",
    "censored": "_regression",
    "change_point": "_change_point",
    "columns": "_formula",
    "hmm": "_components",
    "horseshoe": "_regression",
    "linear": "_regression",
    "local_level": "_local_level",
    "logistic": "_regression",
    "mixture": "_components",
    "normal": "_normal",
    "poisson": "_regression",
    "probit": "_regression",
    "robust": "_regression",
    "spike_slab": "_regression",
    "variance_prior": "_normal",
}

__all__ = ["READY", "example_path", *_HOME]


def __getattr__(name: str) -> Any:
    if name in _HOME:
        return getattr(import_module(f"{__name__}.{_HOME[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted(__all__)
