"""A file that the first release wrote must open whole in every later one."""

import hashlib

import numpy as np
import pandas as pd
import pytest
from monte_carlo import assert_mean
from storage.format_1 import LABELS, PATH, PRIOR, TABLE, model

import gibbs_jax as gj
from gibbs_jax.storage import MismatchError


def test_the_file_is_the_original():
    assert hashlib.sha256(PATH.read_bytes()).hexdigest()[:16] == "88e586a186cd031c"


def test_it_opens_whole():
    fit = gj.load(PATH)
    assert (fit.num_chains, fit.num_samples, fit.num_warmup, fit.thinning) == (2, 100, 20, 2)
    assert (fit.interrupted, fit.dtype, fit.notes) == (False, np.float64, {"purpose": "a fixture"})
    assert (fit.labels, fit.model_name) == (LABELS, "__main__:model")
    sums = [values.sum() for values in fit.draws.values()]
    assert sums == pytest.approx([365.76077376659646, 163.2056131711243, 357.92747256426884], 1e-14)
    assert list(fit.summary().to_frame().index) == ["mu[l]", "mu[r]", "sd / σ", "tau"]  # noqa: RUF001
    assert (fit.data["prior"], fit.data["rate"]) == (PRIOR, 2)
    pd.testing.assert_frame_equal(fit.data["table"].astype(object), TABLE.astype(object))
    assert fit.chain_keys.tolist() == [[2705940334, 2639757084], [2215249346, 143550061]]
    np.testing.assert_array_equal(fit.last_state["mu"], fit.draws["mu"][:, -1])
    found = [fit.running["y_missing"][name][0] for name in ("mean", "sd", "mcse", "rhat")]
    assert found == pytest.approx([0.36635173, 1.21083723, 0.0748347, 1.00665984], 1e-6)


def test_it_still_knows_its_model():
    assert gj.load(PATH, model=model).model is model
    with pytest.raises(MismatchError, match="site 'tau'"):
        gj.load(PATH, model=model, data={"rate": np.array(2.01)})


@pytest.mark.slow
def test_it_can_be_extended():
    fit = gj.load(PATH, model=model)
    longer = fit.extend(8000, progress=False)
    np.testing.assert_array_equal(longer.draws["mu"][:, :100], fit.draws["mu"])
    # Given tau, the right side's mean is normal about a shrunken mean of its three values.
    tau = longer.draws["tau"]
    precision = 3 * tau + 2.5**-2
    scores = (longer.draws["mu"][..., 1] - 4.5 * tau / precision) * precision**0.5
    assert_mean(scores, 0)
    assert_mean(scores**2, 1)
