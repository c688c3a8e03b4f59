"""Sites as one vector, for methods that move in it."""

from collections.abc import Iterable

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from jax.flatten_util import ravel_pytree
from numpyro import handlers
from numpyro.distributions import biject_to
from numpyro.infer.util import potential_energy

from gibbs_jax.checks.density import JointDensity, Values
from gibbs_jax.checks.support import log_support
from gibbs_jax.diagnostics.elements import element_name


class Coordinates:
    """Some of the unknowns as one vector: continuous ones unconstrained, discrete ones whole."""

    def __init__(self, joint: JointDensity, names: Iterable[str], example: Values) -> None:
        self.joint = joint
        self.names = sorted(names)
        parts = jax.eval_shape(self._parts, example)
        self._shapes = {name: part.shape for name, part in parts.items()}
        self._unravel = ravel_pytree({n: np.zeros(s) for n, s in self._shapes.items()})[1]
        sizes = [parts[name].size for name in self.names]
        self.site_of = np.repeat(np.arange(len(sizes)), sizes)
        self.discrete = np.repeat([joint.unknowns[name].discrete for name in self.names], sizes)

    def label(self, coordinate: int) -> tuple[str, str]:
        """The site of a coordinate, and the name of its element."""
        name = self.names[self.site_of[coordinate]]
        index = int(coordinate - np.searchsorted(self.site_of, self.site_of[coordinate]))
        unknown = self.joint.unknowns[name]
        if unknown.shape != self._shapes[name]:
            return name, f"coordinate {index} of {name}"
        return name, element_name(name, unknown.shape, index)

    def position(self, values: Values) -> jax.Array:
        return ravel_pytree(self._parts(values))[0]

    def _parts(self, values: Values) -> Values:
        sites = self.joint.sample_sites(
            handlers.substitute(self.joint.model, self.joint.completed(values))
        )
        parts = {}
        for name in self.names:
            unknown, value = self.joint.unknowns[name], jnp.asarray(values[name], float)
            if unknown.gaps:
                value = unknown.gaps.to_support.inv(value)
            elif not unknown.discrete:
                value = biject_to(sites[name]["fn"].support).inv(value)
            parts[name] = value
        return parts

    def evaluate(self, position: jax.Array, values: Values) -> tuple[jax.Array, Values]:
        """The log density at `position`, Jacobian included, and all values there.

        `values` supplies the other unknowns. Deterministic sites are returned too.
        """
        values, log_jacobian = dict(values), jnp.zeros(())
        unconstrained: Values = {}
        for name, part in self._unravel(position).items():
            unknown, old = self.joint.unknowns[name], jnp.asarray(values.pop(name))
            if unknown.discrete:
                values[name] = jnp.round(part).astype(int if old.dtype == bool else old.dtype)
            elif unknown.gaps:
                to_support = unknown.gaps.to_support
                values[name] = to_support(part)
                log_jacobian += jnp.sum(to_support.log_abs_det_jacobian(part, values[name]))
            else:
                unconstrained[name] = part

        values = self.joint.completed(values)
        model = handlers.substitute(self.joint.model, values)
        with numpyro.validation_enabled(False), handlers.trace() as sites:
            energy = potential_energy(model, (), self.joint.data, unconstrained)
        computed = {
            name: site["value"]
            for name, site in sites.items()
            if name in unconstrained or site["type"] == "deterministic"
        }
        bounds = sum(
            log_support(site)
            for name, site in sites.items()
            if site["type"] == "sample" and name not in unconstrained
        )
        return log_jacobian + bounds - energy, values | computed
