"""Putting a runner's chains at their starts, or where a fit left them."""

from typing import Any

import jax
import numpy as np

from gibbs_jax.driver.runner import Runner
from gibbs_jax.engine.program import Program
from gibbs_jax.engine.state import is_key, named_leaves
from gibbs_jax.engine.step import without_bookkeeping
from gibbs_jax.engine.tracing import Chain
from gibbs_jax.fit import Fit, Recipe
from gibbs_jax.storage.fits import flat_state


def plain_key(key: Any) -> tuple[np.ndarray, str | None]:
    """A seed or a key as a recipe holds it."""
    if is_key(key):
        return np.array(jax.random.key_data(key)), str(jax.random.key_impl(key))
    return np.array(key), None


def key_of(recipe: Recipe) -> Any:
    key: Any = recipe.key
    return key if recipe.key_impl is None else jax.random.wrap_key_data(key, impl=recipe.key_impl)


def with_shared_starts(chain: Chain, members: int) -> Chain:
    """Each run of `members` chains starts where its first would, and keeps its own keys."""

    def seed(key: Any, number: jax.Array) -> tuple[Any, Any]:
        return chain.seed(key, number)[0], chain.seed(key, number - number % members)[1]

    return chain._replace(seed=Program.trace(seed, *chain.seed.code.inputs))


def start_chains(runner: Runner, chain: Chain, fit: Fit) -> None:
    assert fit.sampler is not None and fit.recipe is not None
    runner.start(key_of(fit.recipe))
    state, code = runner.stacked(lambda group: group.state), chain.init.code
    members = fit.num_chains // (fit.superchains or fit.num_chains)
    differ = any(node.variables & {*code.inputs} for node in jax.tree.leaves(code.outputs))
    leaves, tree = jax.tree.flatten(state)
    for number in range(0, fit.num_chains if differ else 1, members):
        fit.sampler.check_start(jax.tree.unflatten(tree, [leaf[number, ...] for leaf in leaves]))
    if fit.superchains:
        _check_dispersed(state)


def resume_chains(runner: Runner, chain: Chain, fit: Fit) -> None:
    like, held = chain.sampling.step.code.inputs[1], flat_state(fit.last_state)
    leaves = [
        held[name] if is_key(node) else held[name].astype(node.dtype, copy=False)
        for name, node in named_leaves(like).items()
    ]
    state = jax.tree.unflatten(jax.tree.structure(like), leaves)
    # A cache that `prepare` made afresh would differ by rounding from the one the sweeps carried.
    runner.resume(fit.chain_keys, state, fit.iterations, prepared=True)


def _check_dispersed(state: Any) -> None:
    sites = jax.tree.leaves(without_bookkeeping(state))
    if sites and all((values == values[:1]).all() for values in sites):
        raise ValueError(
            "Every superchain has the same start, so nested R-hat could not tell whether the "
            "chains have left it. For a model, leave `init` out; for a Sampler, make `init` a "
            "function of the key that spreads the starts."
        )
