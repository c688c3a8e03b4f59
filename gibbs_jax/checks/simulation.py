"""What the checks start from: keys, valid states, and NumPyro's joint draws of sites and data."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from jax import lax
from jax.typing import DTypeLike
from numpyro import distributions, handlers

from gibbs_jax import random
from gibbs_jax.checks.density import WRAPPERS, JointDensity, Message, Values, quick_jit, unwrapped
from gibbs_jax.checks.report import Inconclusive
from gibbs_jax.derive.sampler import derive
from gibbs_jax.engine.state import is_float
from gibbs_jax.engine.step import Key, State, Step

MAX_OVERFLOW_SHARE = 1e-3
MAX_STORED_VALUES = 10**8
BATCH_VALUES = 2**14
NOT_GENERATIVE = {
    distributions.Unit: "is a factor",
    distributions.ImproperUniform: "has an improper prior",
    distributions.LeftCensoredDistribution: "is censored where the data say",
    distributions.RightCensoredDistribution: "is censored where the data say",
    distributions.IntervalCensoredDistribution: "is censored where the data say",
}


def new_keys(rng: np.random.Generator, *shape: int) -> jax.Array:
    """Keys in bulk, made on the host so that nothing has to be compiled for them."""
    words = rng.integers(2**32, size=(*shape, 2), dtype=np.uint32)
    return jax.random.wrap_key_data(jax.device_put(words), impl="threefry2x32")


def valid_states(
    rng: np.random.Generator, joint: JointDensity, sweeps: Sequence[int]
) -> list[Values]:
    """The derived sampler's dispersed starts, each after the given number of sweeps.

    No verdict rests on how they are distributed.
    """
    sampler = derive(joint.model, joint.data)

    @quick_jit
    def run(start_key: Key, sweep_key: Key, count: jax.Array) -> tuple[State, Values]:
        start = sampler.init(start_key)
        state = repeat(sweep_key, sampler.warmup, start, count) if any(sweeps) else start
        return start, joint.pick(sampler.values(state))

    runs = jax.tree.map(np.asarray, [run(new_keys(rng), new_keys(rng), n) for n in sweeps])
    for start, _ in runs:
        sampler.check_start(start)
    return [values for _, values in runs]


def repeat(key: Key, step: Step, state: State, count: jax.Array | int) -> State:
    return lax.fori_loop(0, count, lambda i, now: step(random.fold_in(key, i), now), state)


def in_batches(function: Callable[..., Any], joint: JointDensity, *rows: Any) -> Any:
    """`function` of each row of its arguments, a batch at a time so that memory stays bounded."""
    count = len(rows[0])
    batches = -(-count // max(1, BATCH_VALUES // joint.size))
    padded = np.resize(np.arange(count), (batches, -(-count // batches)))
    mapped = quick_jit(
        lambda rows: lax.map(
            lambda batch: jax.vmap(function)(*jax.tree.map(lambda x: x[batch], rows)), padded
        )
    )
    return jax.tree.map(lambda x: np.concatenate(np.asarray(x))[:count], mapped(rows))


def check_size(count: int, each: int) -> None:
    if count * each > MAX_STORED_VALUES:
        raise ValueError(
            f"{count:,} replicates of {each:,} values each are more than the limit of "
            f"{MAX_STORED_VALUES:,} values. Pass a few rows of the data, which tests the same "
            "updates, or lower num_replicates."
        )


def joint_draws(
    rng: np.random.Generator, joint: JointDensity, count: int, dtype: DTypeLike = np.float64
) -> tuple[Values, Values]:
    """Latent values and data from the model, less the very few that `dtype` cannot hold."""
    simulate = Simulator(joint)

    def rounded(x: jax.Array) -> jax.Array:
        return x.astype(dtype).astype(x.dtype) if is_float(x) else x

    def draw(key: jax.Array) -> tuple[Any, ...]:
        latent, simulated, masks, generative = simulate(key)
        latent, simulated = jax.tree.map(rounded, (latent, simulated))
        terms = joint.terms(latent, joint.data | simulated)
        return (latent, simulated), masks, generative, jnp.isfinite(sum(terms.values()))

    draws, masks, generative, usable = in_batches(draw, joint, new_keys(rng, count))
    if varying := [site for site, mask in masks.items() if (mask != mask[0]).any()]:
        raise Inconclusive(
            f"The mask of site '{varying[0]}' depends on latent values or on the observed data, "
            "so the model cannot be simulated. Pass the mask as an argument, or use cross_check."
        )
    if not generative.all():
        raise Inconclusive(
            "The observed data also serve as predictors or set a prior, so the model cannot be "
            "simulated. Pass those as arguments of their own, or use cross_check."
        )
    if 1 - usable.mean() > MAX_OVERFLOW_SHARE:
        raise Inconclusive(
            f"{1 - usable.mean():.1%} of the draws from the prior overflow or underflow. Check "
            "the model with narrower priors, which tests the same updates."
        )
    return jax.tree.map(lambda x: x[usable], draws)


class Simulator:
    """Draws (latent values, data arguments) from a model. Raises if it has no such law."""

    def __init__(self, joint: JointDensity) -> None:
        self.joint = joint
        self.dtypes: dict[str, Any] = {}
        jax.eval_shape(self._inspect)
        self.arguments = joint.bound | joint.data
        self.argument_of = {
            site: self._argument(site, value) for site, value in joint.observed.items()
        }
        names = list(self.argument_of.values())
        if twice := [name for name in names if names.count(name) > 1]:
            raise Inconclusive(
                f"Several sites observe the argument '{twice[0]}', so the model cannot be "
                "simulated. Give each of them an argument of its own."
            )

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
            for name, given in self.arguments.items()
            if isinstance(given, np.ndarray | np.generic | jax.Array | int | float)
            and np.asarray(given).dtype.kind in "biuf"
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

    def _run(self, key: jax.Array, data: Values) -> tuple[Values, Values, Values]:
        model = handlers.seed(handlers.substitute(self.joint.model, substitute_fn=_redraw), key)
        sites = self.joint.statements(model, self.joint.data | data)
        latent = {name: site["value"] for name, site in sites.items() if not site["is_observed"]}
        simulated = {
            name: sites[site]["value"].reshape(data[name].shape).astype(data[name].dtype)
            for site, name in self.argument_of.items()
        }
        masks = {site: unwrapped(sites[site]["fn"])[1] for site in self.argument_of}
        return latent, simulated, masks

    def __call__(self, key: jax.Array) -> tuple[Values, Values, Values, jax.Array]:
        """One draw, its masks, and whether it stays the same given the simulated data.

        It does not if the data also serve as predictors, or set the priors.
        """

        def again(data: Values, _: None) -> tuple[Values, tuple[Any, Values]]:
            latent, simulated, masks = self._run(key, data)
            return simulated, ((latent, simulated), masks)

        given = {
            name: jnp.asarray(self.arguments[name], self.dtypes[site])
            for site, name in self.argument_of.items()
        }
        try:
            twice, masks = lax.scan(again, given, length=2)[1]
        except (jax.errors.JAXTypeError, jax.errors.JAXIndexError) as error:
            raise Inconclusive(
                "The model needs the values of its observed data while it is traced, as NumPy "
                "calls do, so it cannot run on simulated data. Use jax.numpy on them."
            ) from error
        same = [jnp.allclose(both[0], both[1], equal_nan=True) for both in jax.tree.leaves(twice)]
        latent, simulated = jax.tree.map(lambda both: both[0], twice)
        return latent, simulated, jax.tree.map(lambda both: both[1], masks), jnp.array(same).all()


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
    laws = [site["fn"]]
    while isinstance(laws[-1], (*WRAPPERS, distributions.TransformedDistribution)):
        laws.append(laws[-1].base_dist)
    if (
        any(isinstance(x, distributions.MaskedDistribution) for x in laws)
        and not site["is_observed"]
    ):
        return "has an improper prior, as it is masked"
    return next((why for kind, why in NOT_GENERATIVE.items() if isinstance(laws[-1], kind)), None)
