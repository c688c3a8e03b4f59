"""Published posteriors, from `../shared/cases`, on default settings."""

import json
import runpy
from pathlib import Path

import numpy as np
import pytest

import gibbs_jax as gj

CASES = Path(__file__).parents[3] / "shared" / "cases"
HEAVY_TAILED = {"dyes", "eyes", "line"}  # Their sds differ much between runs.

GAMMA, FITTED, SLICE = "conjugate gamma", "fitted proposal", "slice"
ROTATED, SPARSE = "Gaussian block, diagonalised once", "Gaussian block, sparse"
HALF_CAUCHY, FILTER = "half-Cauchy scale mixture", "forward filtering, backward sampling"
PLANS = {
    "arK": {"alpha": ROTATED, "beta": ROTATED, "sigma": HALF_CAUCHY},
    "birats": {"beta": SPARSE, "mu_beta": SPARSE, "Omega": "conjugate Wishart", "tau_c": GAMMA},
    "dyes": {"mu": SPARSE, "tau_within": GAMMA, "tau_between": GAMMA},
    "eight_schools": {"eta": SPARSE, "tau": "interweaving"},
    "epil": {"tau_b": GAMMA, "tau_b1": GAMMA, "b": SLICE, "alpha0": "joint shift"},
    "eyes": {"T_latent": "enumeration", "P": "conjugate Dirichlet", "tau": GAMMA},
    "garch11": {"beta1": FITTED},
    "gp_pois_regr": {"f_tilde": FITTED},
    "hmm_example": {"z": FILTER, "mu": "conjugate normal", "theta1": "conjugate Dirichlet"},
    "kidiq": {"beta": ROTATED, "sigma": HALF_CAUCHY},
    "kilpisjarvi": {"alpha": ROTATED, "beta": ROTATED, "sigma": "conjugate generalised gamma"},
    "line": {"alpha": ROTATED, "tau": GAMMA},
    "litters": {"a": FITTED, "p": "conjugate beta"},
    "low_dim_gauss_mix": {"loc": FITTED, "z": "enumeration"},
    "lsat": {"theta": SLICE},
    "mesquite": {
        "beta": "Gaussian block, truncated",
        "sigma": "conjugate truncated generalised gamma",
    },
    "mice": {"r": FITTED},
    "pump": {"alpha": FITTED, "theta": GAMMA},
    "rats": {"alpha": SPARSE, "beta_c": SPARSE, "tau_c": GAMMA, "tau_alpha": GAMMA},
    "sblrc": {"beta": ROTATED, "sigma": SLICE},
    "seeds": {"tau": GAMMA, "b": SLICE, "alpha0": "joint shift"},
    "surgical": {"mu": "conjugate normal", "tau": GAMMA, "b": SLICE},
}

pytestmark = pytest.mark.skipif(not CASES.is_dir(), reason=f"the cases are not at {CASES}")


def load(name):
    data = json.loads((CASES / name / "data.json").read_text())
    return runpy.run_path(str(CASES / name / "model.py"))["model"], data


@pytest.mark.parametrize("name", PLANS)
def test_plan(name):
    plan = gj.derive(*load(name)).plan
    for site, method in PLANS[name].items():
        assert method in plan.methods(site), plan


@pytest.mark.slow
@pytest.mark.parametrize("name", PLANS)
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
