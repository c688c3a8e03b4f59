"""The joint-distribution test catches a fault in each of the methods for many latents."""

from dataclasses import replace
from functools import partial

import pytest

import gibbs_jax as gj
from gibbs_jax.problem.frames import Frames
from gibbs_jax.rules import (
    counts,
    gaussian,
    hamiltonian,
    noncentring,
    paths,
    rolling,
    scatter,
    shrinkage,
    whitening,
)
from gibbs_jax.rules.selection import Indicators
from gibbs_jax.steps.sparse import Sparse

pytestmark = [pytest.mark.x64, pytest.mark.exhaustive]


def scaled(share):
    return lambda right: lambda *arguments: share * right(*arguments)


def without_its_kinetic_energy(right):
    def wrong(*arguments):
        before, after, _ = right(*arguments)
        return before, after, after[2] - before[2]

    return wrong


def with_a_term_twice(right):
    def wrong(*arguments):
        found = right(*arguments)
        if found is None:
            return None
        terms = found[0].terms
        return replace(found[0], terms=[*terms, terms[0]]), found[1]

    return wrong


def without_half_its_jacobian(right):
    def wrong(*arguments):
        env, jacobian = right(*arguments)
        return env, jacobian / 2

    return wrong


def too_high(right):
    return lambda series, u: right(series, u**0.7)


def with_sharper_odds(right):
    def wrong(*arguments):
        setting = right(*arguments)
        return setting._replace(weights=2 * setting.weights)

    return wrong


def with_all_twice(right):
    return lambda graphs, alike, place: right(graphs, [*alike, *alike], place)


FAULTS = {
    "a count's draw": (counts, 0, counts.counts, "quantile", too_high),
    "a frame's Jacobian": (hamiltonian, 1, Frames, "at", without_half_its_jacobian),
    "indicators' odds": (shrinkage, 1, Indicators, "_setting", with_sharper_odds),
    "a loop's terms": (rolling, 0, rolling, "_term", with_all_twice),
    "whitening's Jacobian": (whitening, 0, Sparse, "half_log_determinant", scaled(0.5)),
    "a unit's Jacobian": (whitening, 2, Sparse, "pivots", lambda right: lambda x: right(x) ** 0.5),
    "whitening's test": (
        whitening,
        0,
        whitening.Whitened,
        "_trajectory",
        without_its_kinetic_energy,
    ),
    "sparse solve": (gaussian, 2, Sparse, "upper", scaled(1.2)),
    "non-centring's Jacobian": (noncentring, 0, noncentring, "dimension", scaled(0.5)),
    "a path's terms": (paths, 0, paths, "_restated", with_a_term_twice),
    "scatter matrix": (scatter, 0, scatter, "_with_same_moments", scaled(0.8)),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_planted_fault_is_caught(name, monkeypatch):
    module, example, owner, attribute, spoil = FAULTS[name]
    monkeypatch.setattr(owner, attribute, spoil(getattr(owner, attribute)))
    model, data, site = module.RULE.examples[example]
    rules = [rule for rule in gj.rules.DEFAULT if rule.id not in ("mode-jumps", "fitted-proposal")]
    sampler = partial(gj.derive, model, rules=rules, force={site: module.RULE.id})
    settings = {"num_replicates": 2000, "num_sweeps": 4, "num_warmup": 8}
    assert gj.check_joint(0, model, data, sampler, **settings).verdict == "failed"
