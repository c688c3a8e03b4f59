"""Joint draws of a model's latent sites and data, made by NumPyro's own samplers."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from jax import lax
from numpyro import distributions, handlers

from gibbs_jax.checks.density import JointDensity, Message, Values
from gibbs_jax.checks.report import Inconclusive
from gibbs_jax.engine.state import is_float


class Simulator:
    """Draws (latent values, data arguments) from a model. Raises if it has no such law."""

    def __init__(self, joint: JointDensity) -> None:
        self.joint = joint
        self.dtypes: dict[str, Any] = {}
        jax.eval_shape(self._inspect)
        self.argument_of = {
            site: self._argument(site, value) for site, value in joint.observed.items()
        }

    def _inspect(self) -> None:
        sites = self.joint.placeholder_run()
        for name, site in sites.items():
            if fault := _not_generative(site):
                raise Inconclusive(
                    f"Site '{name}' {fault}, so the model cannot be simulated. Check a version "
                    "with proper priors and plain observations, or use cross_check."
                )
            # Whole numbers stay so only for a discrete site; real data may be whole by chance.
            whole = site["fn"].support.is_discrete and not is_float(site["value"])
            self.dtypes[name] = jnp.result_type(site["value"]) if whole else float

    def _argument(self, site: str, value: np.ndarray) -> str:
        """The argument of the model that a site observes."""
        matches = [
            name
            for name, given in self.joint.data.items()
            if np.asarray(given).dtype.kind in "biuf"
            and np.array_equal(np.ravel(given), value.ravel(), equal_nan=True)
        ]
        if site in matches:
            return site
        if len(matches) != 1:
            raise Inconclusive(
                f"Site '{site}' observes {'several' if matches else 'none'} of the model's "
                "arguments as they are, so simulated values have no place to go. Pass what it "
                f"observes as an argument named '{site}'."
            )
        return matches[0]

    def _run(self, key: jax.Array, data: Values) -> tuple[Values, Values]:
        model = handlers.seed(handlers.substitute(self.joint.model, substitute_fn=_redraw), key)
        sites = self.joint.sample_sites(model, self.joint.data | data)
        latent = {name: site["value"] for name, site in sites.items() if not site["is_observed"]}
        simulated = {
            name: sites[site]["value"].reshape(data[name].shape).astype(data[name].dtype)
            for site, name in self.argument_of.items()
        }
        return latent, simulated

    def __call__(self, key: jax.Array) -> tuple[Values, Values, jax.Array]:
        """One draw, and whether it stays the same when the model is given the simulated data.

        It does not if the data also serve as predictors, or set the priors.
        """

        def again(data: Values, _: None) -> tuple[Values, tuple[Values, Values]]:
            latent, simulated = self._run(key, data)
            return simulated, (latent, simulated)

        given = {
            name: jnp.asarray(self.joint.data[name], self.dtypes[site])
            for site, name in self.argument_of.items()
        }
        try:
            twice = lax.scan(again, given, length=2)[1]
        except (jax.errors.JAXTypeError, jax.errors.JAXIndexError) as error:
            raise Inconclusive(
                "The model needs the values of its observed data while it is traced, as NumPy "
                "calls do, so it cannot run on simulated data. Use jax.numpy on them."
            ) from error
        same = [jnp.allclose(both[0], both[1], equal_nan=True) for both in jax.tree.leaves(twice)]
        latent, simulated = jax.tree.map(lambda both: both[0], twice)
        return latent, simulated, jnp.array(same).all()


def _redraw(site: Message) -> jax.Array | None:
    """A new value for an observed site. Unlike `uncondition`, `substitute` reaches into `scan`."""
    if site["type"] != "sample" or not site["is_observed"]:
        return None
    law, shape = site["fn"], jnp.shape(site["value"])
    batch_shape = jnp.broadcast_shapes(law.batch_shape, shape[: len(shape) - law.event_dim])
    if (
        batch_shape + law.event_shape
        != (1,) * (law.event_dim + len(batch_shape) - len(shape)) + shape
    ):
        raise Inconclusive(
            f"Site '{site['name']}' counts each observation several times, because the data's "
            f"shape {shape} is broadcast to {law.shape()}. Make the two shapes agree."
        )
    value = law.expand(batch_shape).sample(numpyro.prng_key()).reshape(shape)
    return value.astype(jnp.result_type(value, site["value"]))


def _not_generative(site: Message) -> str | None:
    if site["scale"] is not None:
        return "has a scaled density"
    law = site["fn"]
    while law is not None:
        if isinstance(law, distributions.Unit):
            return "is a factor"
        masked = isinstance(law, distributions.MaskedDistribution) and not site["is_observed"]
        if masked or isinstance(law, distributions.ImproperUniform):
            return "has an improper prior"
        law = getattr(law, "base_dist", None)
    return None
