"""What does posterior correlation cost a Gibbs sampler, with and without blocking?

Moving a regression's predictor away from zero correlates its intercept and slope. Drawn one at a
time, each is then an autoregression with coefficient rho**2, so a draw is worth
(1 - rho**2) / (1 + rho**2) independent ones. The derived sampler draws both together.
"""

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import study

import gibbs_jax as gj

CORRELATIONS = np.array([0, 0.3, 0.5, 0.7, 0.8, 0.9, 0.95, 0.98, 0.99, 0.995])
PRIOR_SD = 100.0
CHAINS = 4


def line(x, y):
    alpha = numpyro.sample("alpha", dist.Normal(0, PRIOR_SD))
    beta = numpyro.sample("beta", dist.Normal(0, PRIOR_SD))
    numpyro.sample("y", dist.Normal(alpha + beta * x, 1), obs=y)


def one_at_a_time(data: dict) -> dict:
    """The two full conditionals as hand-written steps, which are never blocked."""
    x, y = data["x"], data["y"]

    def coefficient(key: jax.Array, predictor: jax.Array, rest: jax.Array) -> jax.Array:
        precision = PRIOR_SD**-2 + predictor @ predictor
        return predictor @ (y - rest) / precision + gj.random.normal(key) * precision**-0.5

    def update_alpha(key: jax.Array, state: dict) -> dict:
        return {**state, "alpha": coefficient(key, np.ones(len(y)), state["beta"] * x)}

    def update_beta(key: jax.Array, state: dict) -> dict:
        return {**state, "beta": coefficient(key, x, state["alpha"])}

    return {"alpha": update_alpha, "beta": update_beta}


def efficiency(rho: np.ndarray) -> np.ndarray:
    return (1 - rho**2) / (1 + rho**2)


def draw_figure(table: pd.DataFrame):
    figure, (axes,) = study.panels(1, width=6)
    gaps = np.geomspace(1, 1 - CORRELATIONS[-1])
    label = r"theory, $(1 - \rho^2) / (1 + \rho^2)$"
    axes.loglog(gaps, efficiency(1 - gaps), color="0.6", label=label)
    for name in ("blocked", "one at a time"):
        axes.plot(1 - CORRELATIONS, table[name], "o", label=name)
    ticks = np.array([0, 0.5, 0.8, 0.9, 0.95, 0.98, 0.99, 0.995])
    axes.set_xticks(1 - ticks, [f"{tick:g}" for tick in ticks])
    axes.set_xticks([], minor=True)
    axes.invert_xaxis()
    axes.set(xlabel=r"Posterior correlation $\rho$", ylabel="Effective draws of the slope per draw")
    axes.legend(frameon=False)
    return figure


def main(arguments: list[str] | None = None) -> pd.DataFrame:
    options = study.parse(arguments, __doc__, size=(200_000, 20_000, "draws from each chain"))
    centred, noise = np.random.default_rng(options.seed).normal(size=(2, 20))
    centred = (centred - centred.mean()) / centred.std()
    # The prior is flat enough that these shifts give the correlations to five digits.
    xs = centred - (CORRELATIONS / np.sqrt(1 - CORRELATIONS**2))[:, None]

    table = pd.DataFrame({"theory": efficiency(CORRELATIONS)}, pd.Index(CORRELATIONS, name="rho"))
    for name, steps in {"one at a time": one_at_a_time, "blocked": None}.items():
        batch = gj.sample_batch(
            options.seed,
            line,
            {"y": 1 + centred + noise},
            over={"x": xs},
            steps=steps,
            num_samples=options.size,
            num_chains=CHAINS,
            draws=True,
        )
        table[name] = batch["beta"]["ess_bulk"] / (CHAINS * options.size)
        pairs = zip(batch.draws["alpha"], batch.draws["beta"], strict=True)
        table[f"rho, {name}"] = [np.corrcoef(a.ravel(), b.ravel())[0, 1] for a, b in pairs]
    return study.hand_in(table, draw_figure(table), options.output, __file__)


if __name__ == "__main__":
    main()
