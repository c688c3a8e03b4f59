"""nutpie on PyMC models compiled with Numba. The forms follow those in `numpyro_forms.py`."""

import time
from pathlib import Path
from typing import Any

import numpy as np
import nutpie
import pyarrow
import pymc as pm
import pytensor.tensor as pt

from peers.statistics import component_start, least_squares, signed_rows
from peers.worker import Batch, Job, read_arrays


def normal(y: np.ndarray) -> list[Any]:
    mu, sig2 = pm.Normal("mu", 0, 1), pm.InverseGamma("sig2", 1, 1)
    pm.Normal("y", mu, pt.sqrt(sig2), observed=y)
    return [mu, sig2]


def linear(X: np.ndarray, y: np.ndarray) -> list[Any]:
    gram, fitted, least = least_squares(X, y)
    beta = pm.Normal("beta", 0, 10, shape=len(fitted), initval=fitted)
    sig2 = pm.InverseGamma("sig2", 1, 1)
    squares = least + (beta - fitted) @ (gram @ (beta - fitted))
    pm.Potential("y", -0.5 * (len(y) * pt.log(sig2) + squares / sig2))
    return [beta, sig2]


def probit(X: np.ndarray, y: np.ndarray) -> list[Any]:
    beta = pm.Normal("beta", 0, 10, shape=X.shape[1])
    pm.Potential("y", pt.log(pt.erfc((-signed_rows(X, y) / np.sqrt(2)) @ beta)).sum())
    return [beta]


def logit(X: np.ndarray, y: np.ndarray) -> list[Any]:
    beta = pm.Normal("beta", 0, 10, shape=X.shape[1])
    pm.Potential("y", -pt.softplus(-signed_rows(X, y) @ beta).sum())
    return [beta]


def crossed(i: np.ndarray, j: np.ndarray, y: np.ndarray) -> list[Any]:
    rows, columns = int(i.max()) + 1, int(j.max()) + 1
    sa, sb, se = (pm.HalfCauchy(name, 1) for name in ("sa", "sb", "se"))
    a, b = pm.ZeroSumNormal("a", sa, shape=rows), pm.ZeroSumNormal("b", sb, shape=columns)
    spread = sa**2 / rows + sb**2 / columns
    level, share = pm.Normal("level", 0, pt.sqrt(100 + spread)), 100 / (100 + spread)
    mu = pm.Deterministic("mu", share * level + pt.sqrt(share * spread) * pm.Normal("e"))
    squares = pt.sum((y - level - a[i.astype(int)] - b[j.astype(int)]) ** 2)
    pm.Potential("y", -len(y) * pt.log(se) - 0.5 * squares / se**2)
    return [mu, sa, sb, se]


def mixture(y: np.ndarray) -> list[Any]:
    w = pm.Dirichlet("w", np.ones(3))
    sd = pt.sqrt(pm.InverseGamma("sig2", 2, 2, shape=3))
    mu = pm.Normal("mu", 0, 10 * sd, initval=component_start(y))
    terms = [w[k] / sd[k] * pt.exp(-0.5 * ((y - mu[k]) / sd[k]) ** 2) for k in range(3)]
    pm.Potential("y", pt.log(pt.add(*terms)).sum())
    return [pm.Deterministic("ordered", pt.stack([mu, sd, w])[:, pt.argsort(mu)])]


def horseshoe(X: np.ndarray, y: np.ndarray) -> list[Any]:
    tau, sig2 = pm.HalfCauchy("tau", 1), pm.InverseGamma("sig2", 1, 1)
    beta = tau * pm.HalfCauchy("lam", 1, shape=X.shape[1]) * pm.Normal("unit", shape=X.shape[1])
    pm.Normal("y", X @ beta, pt.sqrt(sig2), observed=y)
    return [tau, sig2, pm.Deterministic("signals", beta[:5])]


def pumps(hours: np.ndarray, y: np.ndarray) -> list[Any]:
    alpha, beta = pm.Exponential("alpha", 1), pm.Gamma("beta", 0.1, 1)
    theta = pm.Gamma("theta", alpha, beta, shape=len(y))
    pm.Poisson("y", theta * hours, observed=y.astype(int))
    return [alpha, beta, theta]


FORMS: dict[str, Any] = {
    form.__name__: form
    for form in (normal, linear, probit, logit, crossed, mixture, horseshoe, pumps)
}
OPTIONS = {"linear": {"adaptation": "low_rank", "mass_matrix_eigval_cutoff": 1.5}}


def _stacked(batches: list[Any], name: str) -> np.ndarray:
    """A column of each chain's Arrow table, shaped (chain, iteration, element)."""
    columns = [pyarrow.array(batch.column(name)) for batch in batches]
    flat = [column.flatten() if hasattr(column, "flatten") else column for column in columns]
    values = np.stack([column.to_numpy(zero_copy_only=False) for column in flat])
    return values.reshape(len(batches), batches[0].num_rows, -1)


class Sampler:
    """Compiles for each seed, because PyTensor makes faster code when the data are constants."""

    def __init__(self, job: Job) -> None:
        self.problem = job.problem
        self.seed: int | None = None

    def draw(self, seed: int, chains: int, draws: int) -> Batch:
        if seed != self.seed:
            with pm.Model(check_bounds=False) as model:
                sites = FORMS[self.problem](**read_arrays(Path("data", str(seed))))
            self.seed, self.names = seed, [site.name for site in sites]
            self.compiled = nutpie.compile_pymc_model(model, var_names=self.names)
        began = time.perf_counter()
        trace = nutpie.sample(
            self.compiled,
            draws=draws,
            chains=chains,
            cores=1,
            seed=seed + 1,
            progress_bar=False,
            return_raw_trace=True,
            **OPTIONS.get(self.problem, {}),
        )
        seconds = time.perf_counter() - began
        values, stats = trace.get_arrow_trace()
        # nutpie does not time its warm-up apart, so the time is shared out by gradients.
        steps = _stacked(stats, "n_steps")
        sampling = float(seconds * steps[:, -draws:].sum() / steps.sum())
        kept = {name: _stacked(values, name)[:, -draws:] for name in self.names}
        divergent = float(_stacked(stats, "diverging")[:, -draws:].mean())
        return Batch(kept, sampling, seconds - sampling, divergent)
