"""How many sweeps a second do all chains make together, as their number grows?

Runs two workloads through `gj.sample`, in float64 on the default device, keeping one sweep in 16.
Each chain makes at least 1,024 sweeps. Times leave out compilation and warm-up.
"""

import warnings

import jax
import numpy as np
import pandas as pd
import study
from workloads import WORKLOADS

import gibbs_jax as gj

THINNING = 16
LEAST_DRAWS = 64
# How many times fewer sweeps a workload gets, so that its runs take about as long.
COST = {"normal": 1, "pumps": 32}


def measure(seed: int, workload: str, chains: int, sweeps: int) -> dict[str, float]:
    model, data, (site, *_) = WORKLOADS[workload](np.random.default_rng(seed))
    count = max(LEAST_DRAWS, sweeps // (COST[workload] * THINNING * chains))
    lengths = {"num_samples": count, "num_chains": chains, "num_warmup": 50, "thinning": THINNING}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", gj.ConvergenceWarning)  # Many chains are short ones.
        fit = gj.sample(seed, model, data, keep=site, progress=False, **lengths)
    # The mean shows that every layout samples the same posterior.
    return {
        f"{workload} sweeps/s": chains * count * THINNING / fit.seconds.sampling,
        f"mean {site}": fit.draws[site].mean(),
    }


def main(arguments: list[str] | None = None) -> pd.DataFrame:
    options = study.parse(
        arguments,
        __doc__,
        size=(2**23, 2**12, "sweeps of the normal model in a run, over all chains"),
        chains=(4096, 1, "the most chains; their number goes up in fours"),
    )
    counts = [4**power for power in range((options.chains.bit_length() + 1) // 2)]
    parts = [[measure(options.seed, name, n, options.size) for n in counts] for name in COST]
    index = pd.Index(counts, name="chains")
    table = pd.concat([pd.DataFrame(rows, index) for rows in parts], axis=1)

    figure, (axes,) = study.panels(1, width=6)
    for name in COST:
        axes.loglog(counts, table[f"{name} sweeps/s"], "o-", label=name)
    axes.set_xticks(counts, [f"{count:,}" for count in counts])
    axes.set_xticks([], minor=True)
    axes.set(xlabel="Chains", ylabel="Sweeps a second, over all chains")
    axes.set_title(f"Throughput on {jax.devices()[0].device_kind}")
    axes.legend(frameon=False)
    return study.hand_in(table, figure, options.output, __file__)


if __name__ == "__main__":
    main()
