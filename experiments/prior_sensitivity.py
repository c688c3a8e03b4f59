"""How much does the posterior of the normal model depend on its prior?

Fits the example's ten observations under a grid of priors, in one batch: the prior variance of mu
against the number of observations that the prior of sig2 is worth. Quadrature checks each fit.
"""

import numpy as np
import pandas as pd
import study
from normal_by_hand import Prior, Y
from normal_exact import Exact

import gibbs_jax as gj

SITES = ("mu", "sig2")


def draw_figure(table: pd.DataFrame):
    figure, row = study.panels(2)
    for axes, site in zip(row, SITES, strict=True):
        sampled, exact = (table[name].unstack("sig2_0") for name in (site, f"exact {site}"))
        x, y = sampled.columns, sampled.index
        shades = axes.contourf(x, y, sampled, 9, cmap="Blues")
        figure.colorbar(shades)
        axes.contour(x, y, exact, shades.levels, colors="C1", linewidths=1)
        axes.set(xscale="log", yscale="log", title=f"Posterior mean of {site}")
        axes.set(xlabel="sig2_0, the prior variance of mu", ylabel="n_0, the prior worth for sig2")
    figure.suptitle("Shades are sampled; lines are exact", fontsize="medium")
    return figure


def main(arguments: list[str] | None = None) -> pd.DataFrame:
    options = study.parse(arguments, __doc__, size=(25, 3, "priors along each side of the grid"))
    sides = {"sig2_0": (0.01, 100), "n_0": (0.1, 100)}
    grid = pd.MultiIndex.from_product(
        [np.geomspace(*ends, options.size) for ends in sides.values()], names=list(sides)
    )
    priors = [Prior(sig2_0=sig2_0, **gj.models.variance_prior(n_0, 1.0)) for sig2_0, n_0 in grid]
    batch = gj.sample_batch(
        options.seed,
        gj.models.normal,
        {"y": Y},
        over=[prior._asdict() for prior in priors],
        num_samples=5000,
    )
    table, exact = pd.DataFrame(index=grid), [Exact(Y, prior) for prior in priors]
    for site in SITES:
        found = batch[site]
        table[site] = found["mean"]
        table[f"exact {site}"] = [posterior.mean(site) for posterior in exact]
        error = found["sd"] / np.sqrt(found["ess_bulk"])
        table[f"z {site}"] = (table[site] - table[f"exact {site}"]) / error

    z = table.filter(like="z ").to_numpy()
    print(f"{z.size:,} means against quadrature, in Monte Carlo errors (z):")
    print(f"root mean square {np.sqrt((z**2).mean()):.2f}, largest {np.abs(z).max():.1f}\n")
    ends = [0, options.size // 2, options.size - 1]
    shown = table.iloc[[options.size * row + column for row in ends for column in ends]]
    return study.hand_in(shown, draw_figure(table), options.output, __file__)


if __name__ == "__main__":
    main()
