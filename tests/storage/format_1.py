"""The model of fixtures/format_1.npz. As a script, this is what wrote that file.

The file must never be written again: it stands for every file that users have saved.
"""

from functools import partial
from pathlib import Path

import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd

import gibbs_jax as gj

PATH = Path(__file__).parent / "fixtures" / "format_1.npz"
TABLE = pd.DataFrame({"side": pd.Categorical(list("lrlrr")), "y": [0.5, 1.5, np.nan, 2.0, 1.0]})
PRIOR = {"mean": (0, 2.5), "shape": 3.0, "note": None}
LABELS = gj.Labels({"mu": ("side",)}, {"side": ("l", "r")}, {"tau": "Gamma(3, 2)"})


def model(table, prior, rate):
    mu = numpyro.sample("mu", dist.Normal(*prior["mean"]).expand([2]))
    tau = numpyro.sample("tau", dist.Gamma(prior["shape"], rate))
    sd = numpyro.deterministic("sd / σ", tau**-0.5)  # noqa: RUF001
    side = table["side"].cat.codes.to_numpy()
    numpyro.sample("y", dist.Normal(mu[side], sd), obs=table["y"].to_numpy())


if __name__ == "__main__" and not PATH.exists():
    bound = partial(model, rate=np.array(2.0))
    bound.labels = lambda **_: LABELS
    options = {"num_warmup": 20, "num_samples": 100, "num_chains": 2, "thinning": 2}
    data, notes = {"table": TABLE, "prior": PRIOR}, {"purpose": "a fixture"}
    gj.sample(1, bound, data, running="y_missing", notes=notes, **options).save(PATH)
