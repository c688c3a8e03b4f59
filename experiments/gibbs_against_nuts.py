"""Do Gibbs and NUTS agree on the normal model, and what does a draw cost?

Both run one chain in float64 on the same NumPyro model, after 1,000 warm-up iterations. Times
include warm-up and leave out compilation. For tuned peers and other models, see benchmark.py.
"""

import time

import jax
import numpy as np
import pandas as pd
import study
from normal_by_hand import Prior
from normal_exact import Exact
from numpyro.infer import MCMC, NUTS
from workloads import WORKLOADS

import gibbs_jax as gj

WARMUP = 1000
LAGS = np.arange(9)


def gibbs(seed: int, model, data: dict, count: int) -> tuple[dict, float]:
    fit = gj.sample(
        seed, model, data, num_samples=count, num_warmup=WARMUP, num_chains=1, progress=False
    )
    return fit.draws, fit.seconds.warmup + fit.seconds.sampling


def nuts(seed: int, model, data: dict, count: int) -> tuple[dict, float]:
    def run(key: jax.Array) -> dict:
        mcmc = MCMC(NUTS(model), num_warmup=WARMUP, num_samples=count, progress_bar=False)
        mcmc.run(key, **data)
        return mcmc.get_samples(group_by_chain=True)

    with jax.enable_x64(True):
        key = jax.random.key(seed)
        compiled = jax.jit(run).lower(key).compile()
        began = time.perf_counter()
        draws = jax.tree.map(np.asarray, compiled(key))
        return draws, time.perf_counter() - began


def draw_figure(runs: dict[str, dict], exact: Exact):
    figure, (*marginals, lagged) = study.panels(3, width=3.3)
    for axes, site in zip(marginals, ("mu", "sig2"), strict=True):
        edges = np.linspace(*np.quantile(runs["Gibbs"][site], [0.0005, 0.997]), 50)
        axes.fill_between(edges, exact.density(site, edges), color="0.88", label="exact")
        for name, draws in runs.items():
            counts = np.histogram(draws[site], edges)[0]
            axes.stairs(counts / draws[site].size / np.diff(edges), edges, label=name)
        axes.set(title=f"Density of {site}", xlabel=site)
    marginals[1].legend(frameon=False)
    for name, draws in runs.items():
        x = draws["sig2"][0]
        correlations = [np.corrcoef(x[lag:], x[: len(x) - lag])[0, 1] for lag in LAGS]
        lagged.plot(LAGS, correlations, "o-", markersize=4, label=name)
    lagged.set(title="Autocorrelation of sig2", xlabel="Lag")
    return figure


def main(arguments: list[str] | None = None) -> pd.DataFrame:
    options = study.parse(arguments, __doc__, size=(500_000, 1000, "draws from each sampler"))
    model, data, sites = WORKLOADS["normal"](None)
    exact = Exact(data["y"], Prior())
    runs, rows = {}, {"exact": {f"mean {site}": exact.mean(site) for site in sites}}
    for name, sampler in {"Gibbs": gibbs, "NUTS": nuts}.items():
        runs[name], seconds = sampler(options.seed, model, data, options.size)
        ess = min(float(gj.diagnostics.ess_bulk(runs[name][site])) for site in sites)
        rows[name] = {f"mean {site}": runs[name][site].mean() for site in sites}
        rows[name] |= {"ESS/draw": ess / options.size, "seconds": seconds, "ESS/s": ess / seconds}
    table = pd.DataFrame.from_dict(rows, orient="index")
    return study.hand_in(table, draw_figure(runs, exact), options.output, __file__)


if __name__ == "__main__":
    main()
