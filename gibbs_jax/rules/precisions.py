"""Gaussian conditionals, one for each structure that a precision can have."""

from __future__ import annotations

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from gibbs_jax import random
from gibbs_jax.analysis.coupling import Coupling
from gibbs_jax.engine import graph
from gibbs_jax.engine.folding import fold
from gibbs_jax.engine.graph import Node
from gibbs_jax.problem.model import Env, log_density
from gibbs_jax.problem.plan import Block
from gibbs_jax.problem.problem import names, sources
from gibbs_jax.problem.quadratic import Quadratic, weighted_sum
from gibbs_jax.rules import costs
from gibbs_jax.rules.update import Conditional, Flag, Memory, Update
from gibbs_jax.steps import gaussian
from gibbs_jax.steps.gaussian import Banded, Bordered, Dense, Diagonal, Factorisation, times
from gibbs_jax.steps.sparse import Ordering, Sparse

DAMPING = 170  # As a multiple of the rounding error in the precision's diagonal.
LOST, STRAINED = 30, 300  # Pivots of so few rounding errors spoil a determinant, or soon would.


class Gaussian(Conditional):
    """An exact draw from a factorisation of the precision, in the subclass's coordinates."""

    diagonal = False
    integrable = True

    def __init__(self, form: Quadratic, method: str, structure: str) -> None:
        self.form, self.sites, self.terms = form, form.sites, form.terms
        self.probes = 1 if self.diagonal else form.size  # Products that find the precision.
        others = sources(form.terms, *form.sites)
        reason = f"the log density{f' of {others}' if others else ''} is quadratic{structure}"
        self.blocks = [Block(names(form.sites), method, reason, True)]

    def factorised(self, env: Env, ridge: float = 0) -> Factorisation:
        """Of the precision, with its diagonal raised by the share `ridge`."""
        raise NotImplementedError

    def to_sites(self, v: Array) -> Array:
        """The linear map from the factorisation's coordinates to the sites' vector."""
        return v

    def from_sites(self, gradient: Array) -> Array:
        """The transpose of `to_sites`."""
        return gradient

    def _solved(
        self, env: Env, noise: Callable[[tuple[int, ...]], Array]
    ) -> tuple[Env, Factorisation]:
        factor = self.factorised(env)
        white = factor.lower(self.form.linear(env, then=self.from_sites))
        x = self.to_sites(factor.upper(white + noise(white.shape)))
        return self.form.entries(x), factor

    def draw(self, key: Array, env: Env) -> Env:
        return self._solved(env, lambda shape: random.normal(key, shape))[0]

    def __call__(self, key: Array, env: Env, memory: Memory, tune: Flag) -> Memory:
        """A nearly singular precision Q has no factor in floating point, so the draw is damped.

        With D a tiny share of Q's diagonal, z ~ Normal(x, precision D) and then x given z, of
        precision Q + D, is an exact Gibbs step. It is slow only where rounding would swamp Q.
        """
        if self.diagonal:
            return super().__call__(key, env, memory, tune)
        ridge, (first, second) = _ridge(), random.split(key)
        factor, x = self.factorised(env, ridge), self.form.vector(env)
        damping = factor.diagonal() * (ridge / (1 + ridge))
        pull = jnp.sqrt(damping) * random.normal(first, damping.shape)
        white = factor.lower(pull + self.form.linear(env, x, self.from_sites))
        step = self.to_sites(factor.upper(white + random.normal(second, white.shape)))
        env.update(self.form.entries(x + step))
        return memory

    def log_marginal(self, env: Env) -> Array:
        """Minus infinity where the determinant is rounding error, which may look like a peak."""
        mean, factor = self._solved(env, jnp.zeros)
        total = log_density(self.terms, env | mean) - factor.half_log_determinant()
        return total if self.diagonal else jnp.where(_keeps(factor, LOST), total, -jnp.inf)

    def is_strained(self, env: Env) -> Array | bool:
        return False if self.diagonal else ~_keeps(self.factorised(env), STRAINED)

    def log_density(self, env: Env) -> Array:
        """From the draws' own mean and covariance, so that it checks the factorisation too."""
        factor = self.factorised(env)
        white = factor.lower(self.form.linear(env, then=self.from_sites))
        root = lax.map(lambda e: self.to_sites(factor.upper(e)), jnp.eye(len(white)))
        gap = self.form.vector(env) - white @ root
        return -jnp.sum(jnp.linalg.lstsq(root.T, gap, rcond=0.0)[0] ** 2) / 2


def _ridge() -> float:
    return DAMPING * float(jnp.finfo(jnp.result_type(float)).eps)


def _keeps(factor: Factorisation, errors: float) -> Array:
    pivots, diagonal = lax.stop_gradient((factor.pivots(), factor.diagonal()))
    return jnp.all(pivots > errors * jnp.finfo(pivots.dtype).eps * diagonal)


def dense(form: Quadratic) -> Gaussian:
    few = len(form.curved) <= costs.FIXED_TERMS
    fixed = few and form.has_fixed_curvature() and _known_curvatures(form, np.eye(form.size))
    basis = _whitening(form, fixed) if fixed else None
    return Factorised(form) if basis is None else Rotated(form, basis)


class Factorised(Gaussian):
    def __init__(self, form: Quadratic) -> None:
        super().__init__(form, "Gaussian block", f" in these {form.size} elements jointly")

    def factorised(self, env: Env, ridge: float = 0) -> Factorisation:
        return Dense.of(_raised(self.form.precision_times(env, jnp.eye(self.form.size)), ridge))


class Rotated(Gaussian):
    """Fixed matrices in a well-conditioned basis, in which two of them are both diagonal."""

    def __init__(self, form: Quadratic, basis: np.ndarray) -> None:
        # Along these axes a matrix that lacks a direction has a row of zeros, and does not lose the
        # others' share of it to rounding.
        matrices = sorted(_known_curvatures(form, basis).values(), key=np.trace)
        self.basis = basis @ np.linalg.eigh(matrices[0 if len(matrices) <= 2 else -1])[1]
        self.matrices = _known_curvatures(form, self.basis)
        self.diagonal = all(map(_is_diagonal, self.matrices.values()))
        if self.diagonal:
            self.matrices = {scalar: np.diag(m) for scalar, m in self.matrices.items()}
        else:  # Rounding could leave such a row negative, and a great weight would then show it.
            least = (100 * float(jnp.finfo(jnp.result_type(float)).eps)) ** 2 * np.eye(form.size)
            self.matrices = {s: m + least * np.abs(m).max() for s, m in self.matrices.items()}
        method = "Gaussian block" + ", diagonalised once" * self.diagonal
        super().__init__(form, method, f" in these {form.size} elements jointly")

    def factorised(self, env: Env, ridge: float = 0) -> Factorisation:
        precision = weighted_sum({s: jnp.asarray(m) for s, m in self.matrices.items()}, env)
        return Diagonal(precision) if self.diagonal else Dense.of(_raised(precision, ridge))

    def to_sites(self, v: Array) -> Array:
        return times(jnp.asarray(self.basis), v)

    def from_sites(self, gradient: Array) -> Array:
        return times(jnp.asarray(self.basis.T), gradient)


def _raised(matrix: Array, ridge: float) -> Array:
    return matrix * (1 + ridge * np.eye(matrix.shape[-1], dtype=matrix.dtype)) if ridge else matrix


def _known_curvatures(form: Quadratic, basis: np.ndarray) -> dict[Node | None, np.ndarray]:
    """Each fixed matrix Q as B'QB, or nothing where the data are traced."""
    variables = list(frozenset().union(*(term.log.variables for term in form.curved)))

    def matrices(*values: Array) -> list[Array]:
        rows = jnp.asarray(basis.T)
        found = form.curvatures(dict(zip(variables, values, strict=True)), rows)
        return [matrix @ rows.T for matrix in found.values()]

    nodes = graph.trace(matrices, *variables)
    if not all(node.known for node in nodes):
        return {}
    pairs = zip(form.curved_groups, fold(nodes), strict=True)
    return {scalar: (m + m.T).astype(np.float64) / 2 for scalar, m in pairs}


def _whitening(form: Quadratic, matrices: dict[Node | None, np.ndarray]) -> np.ndarray | None:
    """A basis in which the sum of the matrices is the identity, or None if that is singular.

    The second pass starts from the terms again, so it recovers what squaring the design lost.
    """
    eps = float(jnp.finfo(jnp.result_type(float)).eps)
    diagonals = {scalar: np.abs(np.diag(matrix)) for scalar, matrix in matrices.items()}
    sizes = {s: np.median(d[d > 0]) if d.any() else 1.0 for s, d in diagonals.items()}
    basis = np.eye(form.size)
    for jitter in (100 * form.size * eps, 0):
        total = sum(matrix / sizes[scalar] for scalar, matrix in matrices.items())
        try:
            factor = np.linalg.cholesky(total + jitter * np.diag(np.diag(total)))
        except np.linalg.LinAlgError:
            return None
        basis = basis @ np.linalg.inv(factor).T
        matrices = _known_curvatures(form, basis) if jitter else matrices
    return basis if np.isfinite(basis).all() else None


def _is_diagonal(matrix: np.ndarray) -> bool:
    """To rounding error, relative to each direction's own size: then for any weights too."""
    size = np.sqrt(np.abs(np.diag(matrix)))
    tolerance = np.sqrt(jnp.finfo(jnp.result_type(float)).eps)
    return bool(
        np.all(np.abs(matrix - np.diag(np.diag(matrix))) <= tolerance * np.outer(size, size))
    )


class Structured(Gaussian):
    """The first elements, taken in `order`, have a sparse precision. The rest are its border."""

    def __init__(
        self, form: Quadratic, order: np.ndarray, colours: int, method: str, structure: str
    ) -> None:
        self.inner = int(order.max()) + 1
        self.order = np.concatenate([order, np.arange(self.inner, form.size)])  # -1 is padding.
        self.plain = np.array_equal(self.order, np.arange(form.size))
        border = form.size - self.inner
        bordered = f", and {border} more by their Schur complement" if border else ""
        super().__init__(form, method, f"; {structure}{bordered}")
        self.probes = colours + border

    def to_sites(self, v: Array) -> Array:
        return v if self.plain else v[np.argsort(self.order)[np.sum(self.order < 0) :]]

    def from_sites(self, gradient: Array) -> Array:
        return gradient if self.plain else jnp.where(self.order < 0, 0, gradient[..., self.order])

    def probed(self, env: Env, colours: np.ndarray, count: int) -> Array:
        """The precision times the indicator of each colour of the inner elements."""
        directions = np.zeros((count, self.form.size + 1), jnp.result_type(float))
        directions[colours, self.order[: len(colours)]] = 1
        found = self.form.curvatures(env, jnp.asarray(directions[:, :-1]))
        return weighted_sum(
            {s: self.from_sites(x)[:, : len(colours)] for s, x in found.items()}, env
        )

    def with_border(self, env: Env, inner: Factorisation, ridge: float) -> Factorisation:
        border = self.form.size - self.inner
        if not border:
            return inner
        found = self.form.curvatures(env, jnp.eye(border, self.form.size, self.inner))
        rows = weighted_sum({s: self.from_sites(x) for s, x in found.items()}, env)
        return Bordered.of(inner, rows[:, :-border].T, _raised(rows[:, -border:], ridge))


class Clustered(Structured):
    def __init__(self, form: Quadratic, clusters: np.ndarray) -> None:
        self.clusters = clusters
        count, size = clusters.shape
        structure = f"{count} independent {'elements' if size == 1 else f'groups of {size}'}"
        super().__init__(form, clusters.ravel(), size, "Gaussian block, sparse", structure)

    def factorised(self, env: Env, ridge: float = 0) -> Factorisation:
        count, size = self.clusters.shape
        rows = self.probed(env, np.tile(np.arange(size), count), size)
        if size == 1:
            return self.with_border(env, Diagonal(rows[0]), ridge)
        padding = (self.clusters < 0)[:, :, None] * np.eye(size, dtype=rows.dtype)
        blocks = _raised(rows.T.reshape(count, size, size) + padding, ridge)
        return self.with_border(env, Dense.of(blocks), ridge)

    def __call__(self, key: Array, env: Env, memory: Memory, tune: Flag) -> Memory:
        """Independent elements lose no digits, so only the border beside them is damped."""
        if self.clusters.shape[1] > 1:
            return super().__call__(key, env, memory, tune)
        ridge = _ridge()
        factor = self.factorised(env, ridge)
        if not isinstance(factor, Bordered):
            return Conditional.__call__(self, key, env, memory, tune)
        # Solving in two parts spares the copies that joining them at each stage would make.
        linear = self.form.linear(env, then=self.from_sites)
        starts = np.cumsum([0, *(site.size for site in self.sites)])
        border = [s for s, start in zip(self.sites, starts, strict=False) if start >= self.inner]
        x = jnp.concatenate([env[site.variable].ravel() for site in border])
        noise = random.normal(key, (self.form.size + len(x),))
        damping = factor.corner_diagonal * (ridge / (1 + ridge))
        pull = damping * x + jnp.sqrt(damping) * noise[self.form.size :]
        head = factor.inner.lower(linear[: self.inner])
        rest = linear[self.inner :] + pull - times(factor.border.T, head)
        tail = factor.corner.upper(factor.corner.lower(rest) + noise[self.inner : self.form.size])
        head = factor.inner.upper(head + noise[: self.inner] - times(factor.border, tail))
        env.update(self.form.entries(self.to_sites(jnp.concatenate([head, tail]))))
        return memory


class Chained(Structured):
    slows_others = True

    def __init__(self, form: Quadratic, order: np.ndarray, width: int) -> None:
        self.width = width
        structure = f"{len(order)} elements within a band of {width}"
        super().__init__(form, order, 2 * width + 1, "Gaussian block, banded", structure)

    def factorised(self, env: Env, ridge: float = 0) -> Factorisation:
        count, places = 2 * self.width + 1, np.arange(self.inner)
        rows = self.probed(env, places % count, count)
        columns = places - np.arange(self.width + 1)[:, None]
        bands = jnp.where(columns < 0, 0, rows[columns % count, places])
        bands = bands.at[0].multiply(1 + ridge) if ridge else bands
        return self.with_border(env, Banded.of(bands), ridge)


class Eliminated(Structured):
    """Any sparse pattern, such as a tree of groups or a map, by a sparse Cholesky factor."""

    slows_others = True

    def __init__(self, form: Quadratic, ordering: Ordering) -> None:
        self.ordering, size = ordering, ordering.size
        self.colours = Coupling(size, ordering.early, ordering.late).colours_to_read()
        structure = (
            f"{size} elements in {len(ordering.starts) - 1} levels and a core of {ordering.core}"
        )
        count = int(self.colours.max()) + 1
        super().__init__(form, ordering.order, count, "Gaussian block, sparse Cholesky", structure)

    def factorised(self, env: Env, ridge: float = 0) -> Factorisation:
        ordering, colours = self.ordering, self.colours
        rows = self.probed(env, colours, int(colours.max()) + 1)
        diagonal = rows[colours, np.arange(ordering.size)] * (1 + ridge)
        edges = rows[colours[ordering.late], ordering.early]
        return self.with_border(env, Sparse.of(ordering, diagonal, edges), ridge)


class Coloured(Gaussian):
    """Elements of one colour are independent given the others, so bounds are no obstacle."""

    diagonal = True

    def __init__(self, form: Quadratic, colours: np.ndarray) -> None:
        self.colours, self.count = colours, int(colours.max()) + 1
        self.truncated = any(site.bounds for site in form.sites)
        method = "conjugate " + "truncated " * self.truncated + "normal"
        together = f"; {form.size} independent elements at once" if form.size > 1 else ""
        super().__init__(form, method, together if self.count == 1 else f"; {self.count} colours")
        self.blocks = [self.blocks[0]._replace(exact=self.count == 1)]
        self.integrable = self.count == 1 and not any(s.bounds or s.weighted for s in form.sites)

    def _diagonal(self, env: Env) -> Array:
        own = self.colours == np.arange(self.count)[:, None]
        return jnp.sum(own * self.form.precision_times(env, jnp.asarray(own, float)), axis=0)

    def factorised(self, env: Env, ridge: float = 0) -> Factorisation:
        return Diagonal(self._diagonal(env))

    def draw(self, key: Array, env: Env) -> Env:
        precision = self._diagonal(env)

        def given(key: Array, linear: Array) -> Array:
            if self.truncated:
                return gaussian.truncated_normal(key, precision, linear, *self.form.bounds(env))
            variance = 1 / precision
            return linear * variance + random.normal(key, linear.shape) * jnp.sqrt(variance)

        def one(colour: Array, x: Array) -> Array:
            own = self.colours == colour
            linear = self.form.linear(env, jnp.where(own, 0, x))
            return jnp.where(own, given(random.fold_in(key, colour), linear), x)

        if self.count > 1:
            return self.form.entries(lax.fori_loop(0, self.count, one, self.form.vector(env)))
        x = given(key, self.form.linear(env))
        if any(site.weighted for site in self.sites) and not self.truncated:
            x = jnp.where(precision == 0, self.form.vector(env), x)  # Padding, masked everywhere.
        return self.form.entries(x)

    def log_density(self, env: Env) -> Array:
        x = self.form.vector(env)
        return jnp.sum(x * (self.form.linear(env) - self._diagonal(env) * x / 2))


class Truncated(Update):
    def __init__(self, form: Quadratic) -> None:
        self.form = form
        reason = (
            f"the log density is quadratic in these {form.size} elements: a joint draw, or one "
            "element at a time when that falls outside the bounds"
        )
        self.blocks = [Block(names(form.sites), "Gaussian block, truncated", reason)]

    def __call__(self, key: Array, env: Env, memory: Memory, tune: Flag) -> Memory:
        form = self.form
        precision = form.precision_times(env, jnp.eye(form.size))
        x = gaussian.in_box(key, precision, form.linear(env), form.vector(env), *form.bounds(env))
        env.update(form.entries(x))
        return memory
