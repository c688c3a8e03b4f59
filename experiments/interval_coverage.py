"""How often do posterior intervals hold the true value?

Draws mu and sig2 from the prior of the normal model, and ten observations from each pair. Over
the prior, a correct posterior's intervals have exactly their nominal coverage. At one true value
they need not, because the prior pulls them towards itself. Intervals from quadrature, on
the same data sets, tell the luck of the simulation from any error of the sampler.
"""

import numpy as np
import pandas as pd
import study
from normal_by_hand import Prior
from normal_exact import Exact

import gibbs_jax as gj

LEVELS = np.array([0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99])
SHOWN = [0.5, 0.8, 0.9, 0.95, 0.99]
ROWS = 10


def simulate(rng: np.random.Generator, prior: Prior, count: int) -> tuple[dict, np.ndarray]:
    mu = rng.normal(prior.mu_0, prior.sig2_0**0.5, count)
    sig2 = prior.beta_0 / rng.gamma(prior.nu_0, size=count)
    return {"mu": mu, "sig2": sig2}, rng.normal(mu, np.sqrt(sig2), (ROWS, count)).T


def covered(draws: np.ndarray, truth: np.ndarray) -> np.ndarray:
    """Whether each level's central interval holds each true value, shaped (level, data set)."""
    # With L draws, NumPy's default quantiles would cover (L - 1) / (L + 1) of the nominal share.
    ends = [(1 - LEVELS) / 2, (1 + LEVELS) / 2]
    low, high = np.quantile(draws.reshape(len(truth), -1), ends, axis=1, method="weibull")
    return (low < truth) & (truth < high)


def covered_exactly(ys: np.ndarray, prior: Prior, truth: dict) -> dict[str, np.ndarray]:
    """The same for the intervals of the exact posteriors."""
    shares = np.empty((len(ys), len(truth)))
    for number, y in enumerate(ys):
        exact = Exact(y, prior)
        shares[number] = [exact.cdf(site, values[number]) for site, values in truth.items()]
    inside = np.abs(2 * shares.T[:, None] - 1) < LEVELS[:, None]
    return {f"exact {site}": x for site, x in zip(truth, inside, strict=True)}


def draw_figure(table: pd.DataFrame, mu: np.ndarray, hits: np.ndarray):
    figure, (overall, by_truth) = study.panels(2)
    reach = 200 * table["standard error"]
    overall.fill_between(100 * LEVELS, -reach, reach, color="0.88", label="two standard errors")
    for site in ("mu", "sig2"):
        sampled, exact = (100 * (table[name] - LEVELS) for name in (site, f"exact {site}"))
        (line,) = overall.plot(100 * LEVELS, exact, label=f"{site}, exact")
        overall.plot(100 * LEVELS, sampled, "o", color=line.get_color(), label=f"{site}, sampled")
    overall.set(xlabel="Nominal coverage (%)", ylabel="Actual less nominal (points)")
    overall.set(title=f"Over {len(mu):,} draws from the prior", ylim=np.r_[-1.8, 2.4] * reach.max())
    overall.legend(ncols=2, loc="upper center", fontsize="small", frameon=False)

    groups = np.array_split(np.argsort(mu), 20)
    shares = np.array([hits[group].mean() for group in groups])
    errors = np.sqrt(shares * (1 - shares) / len(groups[0]))
    centres = [mu[group].mean() for group in groups]
    by_truth.errorbar(centres, 100 * shares, 200 * errors, fmt="o", markersize=4)
    by_truth.axhline(95, color="0.5", linewidth=1)
    by_truth.set(xlabel="True mu", ylabel="Coverage (%)", title="The 95% interval of mu")
    return figure


def main(arguments: list[str] | None = None) -> pd.DataFrame:
    options = study.parse(arguments, __doc__, size=(10_000, 100, "simulated data sets"))
    prior = Prior()
    truth, ys = simulate(np.random.default_rng(options.seed), prior, options.size)
    lengths = {"num_samples": 1000, "num_warmup": 100, "num_chains": 1}
    batch = gj.sample_batch(
        options.seed, gj.models.normal, prior._asdict(), over={"y": ys}, draws=True, **lengths
    )
    hits = {site: covered(batch.draws[site], truth[site]) for site in truth}
    hits |= covered_exactly(ys, prior, truth)
    table = pd.DataFrame(
        {site: x.mean(axis=1) for site, x in hits.items()}, pd.Index(LEVELS, name="nominal")
    )
    table["standard error"] = np.sqrt(LEVELS * (1 - LEVELS) / options.size)
    figure = draw_figure(table, truth["mu"], hits["mu"][list(LEVELS).index(0.95)])
    return study.hand_in(table.loc[SHOWN], figure, options.output, __file__)


if __name__ == "__main__":
    main()
