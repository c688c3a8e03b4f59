"""The workloads as an expert would rewrite them for NUTS. Each has the workload's posterior."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array, lax
from numpyro import deterministic, factor, sample

from peers.statistics import component_start, least_squares, signed_rows


class Form(NamedTuple):
    """A model, its arguments, whether the mass matrix is dense, and where some sites start."""

    model: Callable[..., None]
    data: dict[str, Any]
    dense: bool
    start: dict[str, np.ndarray] | None = None


def linear(X: np.ndarray, y: np.ndarray) -> Form:
    def model(gram: Array, fitted: Array, least: Array) -> None:
        beta = sample("beta", dist.Normal(0, 10).expand(fitted.shape))
        sig2 = sample("sig2", dist.InverseGamma(1, 1))
        squares = least + (beta - fitted) @ gram @ (beta - fitted)
        factor("y", -0.5 * (len(y) * jnp.log(sig2) + squares / sig2))

    gram, fitted, least = least_squares(X, y)
    return Form(model, {"gram": gram, "fitted": fitted, "least": least}, True, {"beta": fitted})


def _binary(X: np.ndarray, y: np.ndarray, log_chance: Callable[[Array], Array]) -> Form:
    def model(signed: Array) -> None:
        beta = sample("beta", dist.Normal(0, 10).expand([len(signed)]))
        factor("y", log_chance(beta @ signed).sum())

    return Form(model, {"signed": signed_rows(X, y).T.copy()}, True, {"beta": np.zeros(X.shape[1])})


def probit(X: np.ndarray, y: np.ndarray) -> Form:
    return _binary(X, y, lambda margin: jnp.log(lax.erfc(-margin / np.sqrt(2))))


def logit(X: np.ndarray, y: np.ndarray) -> Form:
    return _binary(X, y, lambda margin: -jnp.log(1 + jnp.exp(-margin)))


def crossed(i: np.ndarray, j: np.ndarray, y: np.ndarray) -> Form:
    rows, columns = int(i.max()) + 1, int(j.max()) + 1

    def model(i: Array, j: Array, y: Array) -> None:
        sa, sb, se = (sample(name, dist.HalfCauchy(1)) for name in ("sa", "sb", "se"))
        a = sample("a", dist.ZeroSumNormal(sa, (rows,)))
        b = sample("b", dist.ZeroSumNormal(sb, (columns,)))
        # The level is mu plus the means of both effects; mu is recovered from its conditional.
        spread = sa**2 / rows + sb**2 / columns
        level = sample("level", dist.Normal(0, jnp.sqrt(100 + spread)))
        share = 100 / (100 + spread)
        deterministic("mu", share * level + jnp.sqrt(share * spread) * sample("e", dist.Normal()))
        squares = jnp.sum((y - level - a[i] - b[j]) ** 2)
        factor("y", -len(y) * jnp.log(se) - 0.5 * squares / se**2)

    return Form(model, {"i": i, "j": j, "y": y}, False)


def _densities(y: Array, mu: Array, sd: Array) -> Array:
    """Normal densities up to a constant, shaped (component, row)."""
    return jnp.exp(-0.5 * ((y - mu[:, None]) / sd[:, None]) ** 2) / sd[:, None]


def mixture(y: np.ndarray) -> Form:
    def model(y: Array) -> None:
        w = sample("w", dist.Dirichlet(jnp.ones(3)))
        sd = jnp.sqrt(sample("sig2", dist.InverseGamma(2, 2).expand([3])))
        mu = sample("mu", dist.Normal(0, 10 * sd))
        factor("y", jnp.log(sum(w[:, None] * _densities(y, mu, sd))).sum())
        deterministic("ordered", jnp.stack([mu, sd, w])[:, jnp.argsort(mu)])

    start = {"mu": component_start(y), "sig2": np.ones(3), "w": np.ones(3) / 3}
    return Form(model, {"y": y}, True, start)


def hmm(y: np.ndarray) -> Form:
    def model(y: Array) -> None:
        move = sample("move", dist.Dirichlet(jnp.ones((3, 3))))
        sd = jnp.sqrt(sample("sig2", dist.InverseGamma(2, 2).expand([3])))
        mu = sample("mu", dist.Normal(0, 10).expand([3]))

        def forward(filtered: Array, density: Array) -> tuple[Array, Array]:
            joint = (filtered[:, None] * move).sum(axis=0) * density
            return joint / joint.sum(), joint.sum()

        _, evidence = jax.lax.scan(forward, jnp.ones(3) / 3, _densities(y, mu, sd).T)
        factor("y", jnp.log(evidence).sum())
        deterministic("ordered", jnp.stack([mu, sd, jnp.diag(move)])[:, jnp.argsort(mu)])

    start = {"mu": component_start(y), "sig2": np.ones(3), "move": np.ones((3, 3)) / 3}
    return Form(model, {"y": y}, True, start)


def horseshoe(X: np.ndarray, y: np.ndarray) -> Form:
    def model(X: Array, y: Array) -> None:
        tau = sample("tau", dist.HalfCauchy(1))
        lam = sample("lam", dist.HalfCauchy(1).expand([X.shape[1]]))
        beta = tau * lam * sample("unit", dist.Normal().expand([X.shape[1]]))
        sig2 = sample("sig2", dist.InverseGamma(1, 1))
        sample("y", dist.Normal(X @ beta, jnp.sqrt(sig2)), obs=y)
        deterministic("signals", beta[:5])

    return Form(model, {"X": X, "y": y}, False)


TUNED: dict[str, Callable[..., Form]] = {
    form.__name__: form for form in (linear, probit, logit, crossed, mixture, hmm, horseshoe)
}
