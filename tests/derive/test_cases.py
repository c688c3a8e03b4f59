"""Published posteriors, from `../shared/cases`, on default settings."""

import json
import runpy
from pathlib import Path

import numpy as np
import pytest

import gibbs_jax as gj

CASES = Path(__file__).parents[3] / "shared" / "cases"
HEAVY_TAILED = {"dyes", "eyes", "line"}  # Their sds differ much between runs.

GAMMA, FITTED, SLICE, GAUSSIAN = "conjugate-gamma", "fitted-proposal", "slice", "gaussian"
HALF_CAUCHY = "half-cauchy"
PLANS = {
    "arK": {"alpha": GAUSSIAN, "beta": GAUSSIAN, "sigma": HALF_CAUCHY},
    "birats": {"beta": GAUSSIAN, "mu_beta": GAUSSIAN, "Omega": "conjugate-wishart", "tau_c": GAMMA},
    "dyes": {"mu": GAUSSIAN, "tau_within": GAMMA, "tau_between": GAMMA},
    "eight_schools": {"eta": GAUSSIAN, "tau": "interweaving"},
    "epil": {"tau_b": GAMMA, "tau_b1": GAMMA, "b": "hamiltonian"},
    "eyes": {"T_latent": "enumeration", "P": "conjugate-dirichlet", "tau": GAMMA},
    "garch11": {"beta1": FITTED},
    "gp_pois_regr": {"f_tilde": FITTED},
    "hmm_example": {"z": "markov-chain", "mu": FITTED},
    "kidiq": {"beta": GAUSSIAN, "sigma": HALF_CAUCHY},
    "kilpisjarvi": {"alpha": GAUSSIAN, "beta": GAUSSIAN, "sigma": GAMMA},
    "line": {"alpha": GAUSSIAN, "tau": GAMMA},
    "litters": {"a": FITTED, "p": "conjugate-beta"},
    "low_dim_gauss_mix": {"loc": FITTED, "z": "enumeration"},
    "lsat": {"theta": "hamiltonian"},
    "mesquite": {
        "beta": GAUSSIAN,
        "sigma": GAMMA,
    },
    "mice": {"r": FITTED},
    "pump": {"alpha": FITTED, "theta": GAMMA},
    "rats": {"alpha": GAUSSIAN, "beta_c": GAUSSIAN, "tau_c": GAMMA, "tau_alpha": GAMMA},
    "sblrc": {"beta": GAUSSIAN, "sigma": SLICE},
    "seeds": {"tau": GAMMA, "b": "hamiltonian"},
    "surgical": {"mu": GAUSSIAN, "tau": GAMMA, "b": "hamiltonian"},
}

pytestmark = pytest.mark.skipif(not CASES.is_dir(), reason=f"the cases are not at {CASES}")


def load(name):
    data = json.loads((CASES / name / "data.json").read_text())
    return runpy.run_path(str(CASES / name / "model.py"))["model"], data


@pytest.mark.parametrize("name", PLANS)
@pytest.mark.long
def test_plan(name):
    plan = gj.derive(*load(name)).plan
    for site, rule in PLANS[name].items():
        assert rule in plan.rules(site), plan


@pytest.mark.slow
@pytest.mark.parametrize("name", PLANS)
@pytest.mark.exhaustive
def test_posterior_agrees_with_the_reference(name):
    reference = json.loads((CASES / name / "reference.json").read_text())["parameters"]
    draws = gj.sample(0, *load(name), num_samples=5000, progress=False).draws
    for label, expected in reference.items():
        site, _, index = label.partition("[")
        x = draws[site][(..., *json.loads(f"[{index or ']'}"))]
        error = np.hypot(expected["mcse"], x.std() / np.sqrt(gj.diagnostics.ess_mean(x)))
        assert gj.diagnostics.ess_bulk(x) > 200, label
        assert abs(x.mean() - expected["mean"]) < 4.5 * error, label
        assert name in HEAVY_TAILED or abs(x.std() / expected["sd"] - 1) < 0.2, label
