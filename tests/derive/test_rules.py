"""Each rule is chosen where it should be, and leaves the joint distribution unchanged."""

import jax
import jax.numpy as jnp
import pytest
from derive.rule_models import RULES

import gibbs_jax as gj
from gibbs_jax.rules import augmentation, interweaving

pytestmark = pytest.mark.x64

SETTINGS = {"num_replicates": 2000, "num_sweeps": 4, "num_warmup": 8}


def joint_test(name, **options):
    """Without the search for modes, which every replicate would run for itself."""
    model, data, _ = RULES[name]
    rules = [rule for rule in gj.rules.DEFAULT if rule.id != "mode-jumps"]
    return gj.check_joint(
        0, model, data, gj.derive(model, data, rules=rules, **options), **SETTINGS
    )


@pytest.mark.parametrize("name", RULES)
def test_plan_holds_for_concrete_and_traced_data(name):
    model, data, methods = RULES[name]
    sampler, plans = gj.derive(model, data), []
    jax.eval_shape(lambda y: plans.append(sampler.with_data({"y": y}).plan), data["y"])
    for plan in (sampler.plan, *plans):
        for site, method in methods.items():
            assert method in plan.rules(site), plan


@pytest.mark.slow
@pytest.mark.parametrize("rule", gj.rules.DEFAULT, ids=lambda rule: rule.id)
@pytest.mark.long
def test_examples_keep_the_joint_distribution(rule):
    plans = [gj.derive(m, data, force={site: rule.id}).plan for m, data, site in rule.examples]
    # Every replicate fits a proposal of its own, which costs as much as hundreds of sweeps.
    fitting = "fitted-proposal", "mode-jumps", "relaxed-bounds"
    fits = any(block.rule in fitting for plan in plans for block in plan)
    report = gj.check_rule(0, rule, **SETTINGS | ({"num_replicates": 400} if fits else {}))
    assert report.passed, report


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "force"),
    [
        ("correlated_effects", {"s": "slice"}),
        ("mixture", {}),
        ("mixture", {"z": "integrate-out", "mu": "hamiltonian", "s": "slice"}),
        ("markov_chain", {"z": "integrate-out", "move": "coordinate-slice"}),
        ("rates_integrated_out", {"alpha": "slice"}),
        ("varying_slopes_not_centred", {"a": "integrate-out", "s": "slice", "t": "slice"}),
        ("lasso", {}),
    ],
    ids=str,
)
@pytest.mark.long
def test_rules_compose(name, force):
    report = joint_test(name, force=force)
    assert report.passed, report


@pytest.mark.slow
def test_interweaving_with_a_stray_jacobian_is_caught(monkeypatch):
    right = interweaving.one_by_one

    def wrong(key, density, x, width):
        return right(key, lambda v: density(v) + jnp.sum(v), x, width)

    monkeypatch.setattr(interweaving, "one_by_one", wrong)
    assert joint_test("nested").verdict == "failed"


@pytest.mark.slow
def test_a_wrong_auxiliary_is_caught(monkeypatch):
    scheme = augmentation.SCALE_MIXTURES["log1p"]
    wrong = scheme._replace(draw=lambda *args: 1.3 * scheme.draw(*args))
    monkeypatch.setitem(augmentation.SCALE_MIXTURES, "log1p", wrong)
    assert joint_test("robust_mixed").verdict == "failed"
