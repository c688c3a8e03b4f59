"""A fit's recipe: giving it its model back, and putting its chains where they start or stopped."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from types import FunctionType, MethodType
from typing import TYPE_CHECKING, Any, Protocol, runtime_checkable

import jax
import numpy as np

from gibbs_jax.driver.identity import difference, has_same_software, take_fingerprint
from gibbs_jax.driver.programs import as_sampler, derived, precision, trace_chain
from gibbs_jax.driver.runner import Runner
from gibbs_jax.engine import Sampler, State
from gibbs_jax.engine.program import Program
from gibbs_jax.engine.state import is_float, is_key, named_leaves, with_keys, without_keys
from gibbs_jax.engine.step import without_bookkeeping
from gibbs_jax.engine.tracing import MAX_ITERATIONS, Chain
from gibbs_jax.errors import Message, MismatchError, ModelError, UnknownSiteError
from gibbs_jax.labels import Labels
from gibbs_jax.partials import bound_arguments, innermost
from gibbs_jax.random import fold_in
from gibbs_jax.storage.record import AnyRecord, Recipe, Record, flat_state
from gibbs_jax.storage.values import ColumnArray, DeviceArray, Unsaved

if TYPE_CHECKING:
    from gibbs_jax.derive.sampler import DerivedSampler


@runtime_checkable
class Revised(Protocol):
    """A model whose defaults may not be those of the release that made a fit."""

    def as_saved(self, labels: Labels) -> Callable[..., Any]: ...


def recipe_for(key: Any, sampler: Sampler, chain: Chain) -> Recipe:
    name, init = None, {}
    if own := derived(sampler):
        function = innermost(own.model)
        named = function if isinstance(function, FunctionType | MethodType) else type(function)
        name, init = f"{named.__module__}:{named.__qualname__}", own.options["init"]
    return Recipe(
        key=np.array(without_keys(key)),
        key_impl=str(jax.random.key_impl(key)) if is_key(key) else None,
        model_name=name,
        overriding=[name for name in bound_arguments(sampler.model) if name in sampler.data],
        init={site: np.array(value, float) for site, value in init.items()},
        fingerprint=take_fingerprint(sampler, chain),
        **planning(sampler),
    )


def planning(sampler: Sampler) -> dict[str, Any]:
    """The options that steer the planner, as a recipe holds them."""
    options = own.options if (own := derived(sampler)) else {}
    rules = options.get("rules")
    ids = None if rules is None else [rule.id for rule in rules]
    return {"textbook": bool(options.get("textbook")), "rules": ids} | {
        name: {
            site: [x] if isinstance(x, str) else [*x] for site, x in options.get(name, {}).items()
        }
        for name in ("force", "forbid")
    }


def recipe_of(fit: Record) -> Recipe:
    if fit.recipe is None:
        raise ValueError("This fit does not come from `sample`, so it has no chains to continue.")
    return fit.recipe


def traced(fit: Record, sampler: Sampler, warms_up: bool) -> Chain:
    """The programs of a chain that yields the fit's sites."""
    try:
        return trace_chain(_key(fit), sampler, warms_up, sorted({*fit.draws, *(fit.running or ())}))
    except UnknownSiteError as error:
        raise MismatchError(
            Message("The fit was made with another sampler: its {}", error)
        ) from None


def with_model(
    fit: AnyRecord, model: Callable[..., Any] | Sampler, data: Mapping[str, Any] | None, source: str
) -> AnyRecord:
    """A loaded fit with the model that made it, or an error if this is another."""
    recipe = recipe_of(fit)
    was_derived = "model" in recipe.fingerprint.outlines
    cause: str | None = "it was made with a hand-written Sampler, which `model` must be"
    with precision(fit.dtype):
        if isinstance(model, Sampler) or was_derived:
            if isinstance(model, Sampler):
                sampler = as_sampler(model, data)
            else:
                model = model.as_saved(fit.labels) if isinstance(model, Revised) else model
                arguments = _arguments(fit, model, data or {})
                sampler = as_sampler(model, arguments, recipe.init or None, **_options(recipe))
            is_written = not (was_derived or derived(sampler))
            chain = traced(fit, sampler, fit.num_warmup > 0) if is_written else None
            cause = difference(fit, sampler, chain, take_fingerprint(sampler, chain))
    if cause:
        raise MismatchError(
            Message(
                "{} was not made with this model: {}. Give the model as it was, or sample the "
                "changed one afresh. To read the draws alone, leave {`model`} out.",
                *(source, cause),
            )
        )
    return replace(fit, sampler=sampler, model=sampler.model, data=sampler.data)


def missing_code(recipe: Recipe, sampler: Sampler) -> str | None:
    """In words, which of the user's steps or rules the fit was made with, but the sampler lacks."""
    if not (own := derived(sampler)):
        return None
    if "sweep" in recipe.fingerprint.outlines and not own.options["steps"]:
        lacking, option = f"its plan was {'; '.join(recipe.fingerprint.plan)}", "steps=..."
    elif own.options["rules"] is None and _foreign_rules(recipe):
        lacking = f"it was made with the rules {_foreign_rules(recipe)}, which are not built in"
        option = "rules=[...]"
    else:
        return None
    return (
        f"{lacking}, and a file holds no code. Load it with model=gj.derive(model, data, {option})"
    )


def _built_in_rules() -> dict[str, Any]:
    from gibbs_jax import rules

    return {rule.id: rule for rule in rules.DEFAULT}


def _foreign_rules(recipe: Recipe) -> list[str]:
    named = recipe.rules or (), *recipe.force.values(), *recipe.forbid.values()
    return sorted({name for ids in named for name in ids} - _built_in_rules().keys())


def _options(recipe: Recipe) -> dict[str, Any]:
    """For `derive`. Without the user's own rules, the model is still good for predictions."""
    if _foreign_rules(recipe):
        return {}
    rules = [_built_in_rules()[name] for name in recipe.rules or ()]
    options = {name: getattr(recipe, name) for name in ("textbook", "force", "forbid")}
    return {name: value for name, value in (options | {"rules": rules}).items() if value}


def _arguments(fit: Record, model: Any, given: Mapping[str, Any]) -> dict[str, Any]:
    """The stored data, less what the model binds itself: a change there must not be hidden."""
    bound = bound_arguments(model).keys() - set(recipe_of(fit).overriding)
    stored = {name: x for name, x in fit.data.items() if name not in bound and name not in given}
    return {name: _as_it_was(value, name) for name, value in stored.items()} | dict(given)


def _as_it_was(value: Any, argument: str) -> Any:
    """A model's code and its graph both depend on which kind of array it is handed."""
    if type(value) is dict:
        return {name: _as_it_was(item, argument) for name, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_as_it_was(item, argument) for item in value)
    if isinstance(value, Unsaved):
        raise MismatchError(
            f"The file cannot give the model's argument {argument!r}, which holds a {value.type}. "
            f"Give it again: gj.load(path, model=model, data={{{argument!r}: ...}})."
        )
    if isinstance(value, DeviceArray):
        with jax.enable_x64(True):
            return jax.device_put(np.asarray(value))
    if isinstance(value, ColumnArray):
        from gibbs_jax.reading.data import Column

        return value.view(Column)
    return value


def _key(fit: Record) -> Any:
    key, impl = recipe_of(fit).key, recipe_of(fit).key_impl
    return key if impl is None else jax.random.wrap_key_data(key, impl=impl)  # type: ignore[arg-type]


def with_shared_starts(chain: Chain, members: int) -> Chain:
    """Each run of `members` chains starts where its first would, and keeps its own keys."""

    def seed(key: Any, number: jax.Array) -> tuple[Any, Any]:
        return chain.seed(key, number)[0], chain.seed(key, number - number % members)[1]

    return chain._replace(seed=Program.trace(seed, *chain.seed.code.inputs))


def start_chains(runner: Runner, sampler: Sampler, chain: Chain, fit: Record) -> State:
    """Returns the starts, which have been checked."""
    runner.start(_key(fit))
    state, code = runner.stacked(lambda group: group.state), chain.init.code
    members = fit.num_chains // (fit.superchains or fit.num_chains)
    differ = any(node.variables & {*code.inputs} for node in jax.tree.leaves(code.outputs))
    for number in range(0, fit.num_chains if differ else 1, members):
        sampler.check_start(_of_chain(number, state))
    sites = jax.tree.leaves(without_bookkeeping(state))
    if fit.superchains and not fit.iterations and sites and all((x == x[:1]).all() for x in sites):
        raise ValueError(
            "Every superchain has the same start, so nested R-hat could not tell whether the "
            "chains have left it. For a model, leave `init` out; for a Sampler, make `init` a "
            "function of the key that spreads the starts."
        )
    return state


def resume_chains(runner: Runner, sampler: Sampler, chain: Chain, fit: Record) -> None:
    """Put the chains where they stopped, under the plan that they had."""
    like, held = chain.sampling.step.code.inputs[1], flat_state(fit.last_state)
    leaves = [
        held[name] if is_key(node) else held[name].astype(node.dtype, copy=False)
        for name, node in named_leaves(like).items()
    ]
    state = jax.tree.unflatten(jax.tree.structure(like), leaves)
    # A cache that `prepare` made afresh would differ by rounding from the one the sweeps carried.
    # But other software may leave other constants out of a cached density.
    is_trusted = not derived(sampler) or has_same_software(recipe_of(fit).fingerprint)
    prepared = is_trusted or _is_prepared(chain.sampling.prepare, _of_chain(0, state))
    runner.resume(fit.chain_keys, state, fit.iterations, prepared)


def _is_prepared(prepare: Program, state: State) -> bool:
    again = prepare.in_numpy(with_keys(state, prepare.code.inputs[0]))
    pairs = zip(jax.tree.leaves(state), jax.tree.leaves(without_keys(again)), strict=True)
    return all(np.allclose(old, new, 1e-9, 1e-9, equal_nan=True) for old, new in pairs)


def transfer_chains(runner: Runner, sampler: "DerivedSampler", chain: Chain, fit: Record) -> None:
    """Put the chains at the values where another plan left them, with this plan's first tuning.

    They get keys of their own for the warm-up that must follow.
    """
    starts, keys = start_chains(runner, sampler, chain, fit), fit.chain_keys ^ fit.iterations
    last = {name: x[:, -1] for name, x in fit.draws.items() if fit.num_samples}
    last |= flat_state(fit.last_state)
    values, draws = {}, []
    for site in (site for site in sampler.reading.sites if site.name in last):
        values[site.name] = value = last[site.name]
        if site.logs and is_float(value):  # It may have been rounded to the edge of its support.
            size = np.finfo(value.dtype)
            values[site.name] = value.clip(
                size.tiny, 1 - size.epsneg if site.logs[1:] else size.max
            )
    # A site that was integrated out must follow the others before it can pull them away.
    for site in sampler.reading.sites:
        if site.name not in last and site.name in starts:
            with suppress(ModelError):
                draws.append(sampler.conditional(site.name))
    everything = sampler.select(tuple(site.name for site in sampler.reading.sites))

    def transferred(key: jax.Array, start: State, values: dict[str, jax.Array]) -> State:
        values = (everything(start) if draws else {}) | values
        for number, draw in enumerate(draws):
            values = draw(fold_in(key, MAX_ITERATIONS + number), values)
        return sampler.with_values(start, values)

    like = chain.sampling.step.code.inputs[0], chain.init.code.outputs
    state = jax.jit(jax.vmap(transferred))(*with_keys((keys, starts), like), values)
    runner.resume(keys, jax.device_get(without_keys(state)), 0)


def _of_chain(number: int, state: State) -> State:
    return jax.tree.map(lambda leaf: leaf[number, ...], state)
