"""The joint density with a Gaussian block of any structure integrated out.

The sampler's own integral does the work, but lacks constants. Those are found at two points, from
NumPyro's density at the block's mode and a dense factor of its precision.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from scipy import linalg

from gibbs_jax.engine import graph
from gibbs_jax.engine.folding import fold
from gibbs_jax.predictive.dependence import Dependence
from gibbs_jax.predictive.replay import Evaluator
from gibbs_jax.problem.model import Env, Site, log_density
from gibbs_jax.problem.problem import Problem
from gibbs_jax.problem.quadratic import Quadratic
from gibbs_jax.rules import costs
from gibbs_jax.rules.gaussian import draws_for, jointly_normal
from gibbs_jax.rules.precisions import dense
from gibbs_jax.rules.update import Conditional

MAX_SIZE = 5000
CHUNK = 64


def gaussian_block(dependence: Dependence) -> tuple[Quadratic, Conditional] | None:
    """The largest set of sites that is jointly normal given the others, if it can be integrated."""
    problem = Problem.of(dependence.replay.model)
    if {site.variable for site in problem.sites} != {*dependence.variables.values()}:
        return None
    free = (site for site in problem.sites if not (site.bounds or problem.is_bounded_by(site)))
    single = sorted(filter(problem.quadratic, free), key=lambda site: -site.size)
    forms = (problem.quadratic(*group) for group in jointly_normal(problem, single))
    form = max(filter(None, forms), key=lambda form: form.size, default=None)
    if form is None or form.size > MAX_SIZE:
        return None
    match draws_for(form):
        case [Conditional(integrable=True) as update]:
            return form, update
    return (form, dense(form)) if form.size <= costs.DENSE_GAUSSIAN else None


class GaussianMarginal:
    """Like a `Marginal` with one target, for the other `sites`. It is tuned at `count` draws.

    Attributes:
        error: By how much the constant differs between the first draw and the last.
    """

    def __init__(
        self,
        dependence: Dependence,
        block: tuple[Quadratic, Conditional],
        sites: Sequence[Site],
        draws: Mapping[str, np.ndarray],
        count: int,
    ) -> None:
        replay, (form, update) = dependence.replay, block
        absorbed = {*update.absorbed(replay.model.terms)}
        rest = [term for term in replay.model.terms if term not in absorbed]
        variables = [site.variable for site in sites]

        def env_of(values: list[jax.Array]) -> Env:
            pairs = zip(sites, values, strict=True)
            return {node: x for site, value in pairs for node, x in site.entries(value).items()}

        def total(values: list[jax.Array]) -> jax.Array:
            return log_density(rest, env_of(values)) + update.log_marginal(env_of(values))

        def derivatives(values: list[jax.Array], element: jax.Array) -> list[jax.Array]:
            direction = 1.0 * (jnp.arange(form.size) == element)[None]
            return [form.precision_times(env_of(values), direction)[0], form.linear(env_of(values))]

        self._evaluator = Evaluator(replay, graph.trace(total, variables), draws, CHUNK)
        self._constant, self.work = 0.0, len(dependence.active)
        element = graph.variable(jax.ShapeDtypeStruct((), np.int64))
        nodes = graph.trace(derivatives, variables, element)
        columns = Evaluator(replay, nodes, draws, min(CHUNK, form.size), each=element)

        def exact(row: int) -> float:
            precision, elements = np.empty((form.size, form.size)), np.arange(form.size)
            for span in columns.spans(form.size):
                precision[span], linear = columns(
                    draws, 0 * elements[span] + row, each=elements[span]
                )
            root = linalg.cholesky(precision.T, lower=True, overwrite_a=True)
            mode = np.split(
                linalg.cho_solve((root, True), linear[0]), np.cumsum([x.size for x in form.sites])
            )
            point = {
                x.variable: part.reshape(x.shape) for x, part in zip(form.sites, mode, strict=False)
            }
            point |= {site.variable: draws[site.name][0, row] for site in sites}
            height = sum(map(np.sum, fold([*dependence.logs.values()], point)))
            return height + form.size * np.log(2 * np.pi) / 2 - np.log(np.diag(root)).sum()

        rows = np.unique([0, count - 1])
        constants = [*map(exact, rows)] - self(draws, rows)[:, 0]
        self._constant, self.error = constants.mean(), float(np.ptp(constants))

    def __call__(
        self, draws: Mapping[str, np.ndarray], rows: np.ndarray, rough: bool = False
    ) -> np.ndarray:
        parts = [self._evaluator(draws, rows[span]) for span in self._evaluator.spans(len(rows))]
        return self._constant + np.concatenate(parts)[:, None]
