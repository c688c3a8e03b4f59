import numpy as np
import pytest
from derive.traps import TRAPS
from monte_carlo import assert_moments

import gibbs_jax as gj

METHODS = {
    "all_weights_underflow": "enumeration",
    "exponentially_many_paths": "conjugate normal",
    "factor_term": "conjugate normal",
    "far_tail_truncation": "forward draw",
    "first_covariate_is_one": "conjugate normal",
    "masked_and_scaled": "conjugate normal",
    "rare_event": "fitted proposal",
    "repeated_element": "Gaussian block, diagonalised once",
    "rescaled_probability": "fitted proposal",
    "support_depends_on_a_parent": "forward draw",
    "support_does_not_start_at_zero": "forward draw",
    "truncated_likelihood": "fitted proposal",
    "unbounded_count_needs_a_valid_start": "discrete slice",
    "used_as_an_index": "fitted proposal",
}


@pytest.mark.parametrize("name", TRAPS)
def test_trap_agrees_with_its_exact_posterior(name):
    model, exact = TRAPS[name]
    fit = gj.sample(0, model, num_samples=5000, progress=False)
    assert {block.method for block in fit.sampler.plan} == {METHODS[name]}
    for site, (mean, sd) in exact.items():
        rounding = 0.002 * np.asarray(sd)  # The figures have three or four digits.
        assert_moments(fit.draws[site], mean, sd, known_to=rounding, label=site)
        assert gj.diagnostics.ess_bulk(fit.draws[site]).min() > 200
