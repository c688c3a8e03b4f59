"""The normal model with unknown mean and variance, sampled by a sweep written by hand.

    y_i ~ Normal(mu, variance sig2)
    mu ~ Normal(mu_0, variance sig2_0)
    sig2 ~ InverseGamma(shape nu_0, rate beta_0)

Run `python experiments/normal_by_hand.py`, with `--plot FILE` for the traces and densities.
"""

import argparse
from typing import NamedTuple

import jax
import numpy as np
from jax.tree_util import Partial

import gibbs_jax as gj

Y = np.array([1.2, 1.4, -0.5, 0.3, 0.9, 2.3, 1.0, 0.1, 1.3, 1.9])
State = dict[str, jax.Array]


class Prior(NamedTuple):
    """The default for `sig2` is worth two observations with a guessed variance of 1."""

    mu_0: float = 0.0
    sig2_0: float = 1.0
    nu_0: float = 1.0
    beta_0: float = 1.0


def update_sig2(y: jax.Array, prior: Prior, key: jax.Array, state: State) -> State:
    sig2 = gj.steps.normal_variance(key, y, state["mu"], prior.nu_0, prior.beta_0)
    return {**state, "sig2": sig2}


def update_mu(y: jax.Array, prior: Prior, key: jax.Array, state: State) -> State:
    mu = gj.steps.normal_mean(key, y, state["sig2"], prior.mu_0, prior.sig2_0)
    return {**state, "mu": mu}


def normal_sampler(y: np.ndarray, prior: Prior) -> gj.Sampler:
    sweep = gj.compose(Partial(update_sig2, y, prior), Partial(update_mu, y, prior))
    return gj.Sampler({"mu": 0.0, "sig2": 1.0}, sweep)


def main() -> None:
    parser = argparse.ArgumentParser(
        description="Sample the normal model with a hand-written sweep."
    )
    parser.add_argument("--draws", type=int, default=10_000, help="draws from each chain")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--plot", metavar="FILE", help="where to write traces and densities")
    options = parser.parse_args()

    fit = gj.sample(options.seed, normal_sampler(Y, Prior()), num_samples=options.draws)
    print(fit.summary())
    if options.plot:
        fit.plot().savefig(options.plot)


if __name__ == "__main__":
    main()
