"""Gaussian conditionals, one for each structure that a precision can have."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property, reduce
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from gibbs_jax import random
from gibbs_jax.analysis.coupling import Coupling
from gibbs_jax.engine import graph
from gibbs_jax.engine.folding import fold
from gibbs_jax.engine.graph import Node
from gibbs_jax.problem.model import Env, Site, log_density
from gibbs_jax.problem.plan import Block
from gibbs_jax.problem.problem import names, sources
from gibbs_jax.problem.quadratic import Quadratic, weighted_sum
from gibbs_jax.rules import costs
from gibbs_jax.rules.update import Conditional, Flag, Memory, Update
from gibbs_jax.steps import gaussian
from gibbs_jax.steps.elimination import take
from gibbs_jax.steps.gaussian import Bordered, Dense, Diagonal, Factorisation, combined, times
from gibbs_jax.steps.sparse import Ordering, Sparse

DAMPING = 170  # As a multiple of the rounding error in the precision's diagonal.
LOST, STRAINED = 30, 300  # Pivots of so few rounding errors spoil a determinant, or soon would.


class Gaussian(Conditional):
    """An exact draw from a factorisation of the precision, in the subclass's coordinates."""

    diagonal = False
    integrable = True

    def __init__(self, form: Quadratic, method: str, structure: str) -> None:
        self.form, self.sites, self.terms = form, form.sites, form.terms
        others = sources(form.terms, *form.sites)
        reason = f"the log density{f' of {others}' if others else ''} is quadratic{structure}"
        self.blocks = [Block(names(form.sites), method, reason, True)]
        # With so few rows for each element, the elements all but fix the scales of both.
        scales = frozenset().union(*(x.variables for x in form.curved_groups if x is not None))
        is_saturated = sum(term.log.size for term in form.curved) <= costs.SATURATED * form.size
        self.slows_others = form.size > costs.CLUSTER and is_saturated and len(scales) > 1

    def factorised(self, env: Env, ridge: float = 0) -> Factorisation:
        """Of the precision, with its diagonal raised by the share `ridge`."""
        raise NotImplementedError

    def to_sites(self, v: Array) -> Array:
        """The linear map from the factorisation's coordinates to the sites' vector."""
        return v

    def from_sites(self, gradient: Array) -> Array:
        """The transpose of `to_sites`."""
        return gradient

    @cached_property
    def _linear(self) -> Callable[[Env], Array]:
        return self.form.intercepts(self.from_sites)

    def _mean(self, env: Env) -> tuple[Env, Factorisation]:
        return self._solved(env, jnp.zeros)

    def _solved(
        self, env: Env, noise: Callable[[tuple[int, ...]], Array]
    ) -> tuple[Env, Factorisation]:
        factor = self.factorised(env)
        white = factor.lower(self._linear(env))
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
        mean, factor = self._mean(env)
        total = log_density(self.terms, env | mean) - factor.half_log_determinant()
        return total if self.diagonal else jnp.where(_keeps(factor, LOST), total, -jnp.inf)

    def is_strained(self, env: Env) -> Array | bool:
        return False if self.diagonal else ~_keeps(self.factorised(env), STRAINED)

    def log_density(self, env: Env) -> Array:
        """From the draws' own mean and covariance, so that it checks the factorisation too."""
        factor = self.factorised(env)
        white = factor.lower(self._linear(env))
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

    def __init__(self, form: Quadratic, order: np.ndarray, method: str, structure: str) -> None:
        self.inner, self.border = len(order), form.size - len(order)
        self.order = np.r_[order, self.inner : form.size].astype(np.uint32)
        self.plain = np.array_equal(self.order, np.arange(form.size))
        bordered = f", and {self.border} more by their Schur complement" if self.border else ""
        super().__init__(form, method, f"; {structure}{bordered}")

    def to_sites(self, v: Array) -> Array:
        """The border stays apart, so that the inner solve is dropped if only it is wanted."""
        inverse = np.argsort(self.order[: self.inner]).astype(np.uint32)
        return v if self.plain else jnp.append(take(v[: self.inner], inverse), v[self.inner :])

    def from_sites(self, gradient: Array) -> Array:
        return gradient if self.plain else take(gradient, self.order)

    def with_border(self, env: Env, inner: Factorisation, ridge: float) -> Factorisation:
        if not self.border:
            return inner
        rows = self._border(env)
        corner = _raised(rows[:, self.inner :], ridge)
        return Bordered.of(inner, rows[:, : self.inner], corner)

    @cached_property
    def _border(self) -> Callable[[Env], Array]:
        directions = np.eye(self.border, self.form.size, self.inner)
        return self.form.products(directions, self.from_sites)


class Independent(Structured):
    def __init__(self, form: Quadratic, count: int) -> None:
        structure = f"{count} independent elements"
        super().__init__(form, np.arange(count), "Gaussian block, sparse", structure)

    def factorised(self, env: Env, ridge: float = 0) -> Factorisation:
        return self.with_border(env, Diagonal(self._diagonal(env)), ridge)

    @cached_property
    def _diagonal(self) -> Callable[[Env], Array]:
        inner = np.arange(self.form.size) < self.inner
        return self.form.products(inner[None], lambda rows: rows[0, : self.inner])

    def __call__(self, key: Array, env: Env, memory: Memory, tune: Flag) -> Memory:
        """Independent elements lose no digits, so only the border beside them is damped."""
        ridge = _ridge()
        factor = self.factorised(env, ridge)
        if not isinstance(factor, Bordered):
            return Conditional.__call__(self, key, env, memory, tune)
        # Solving in two parts spares the copies that joining them at each stage would make.
        linear, x = self._linear(env), self.form.vector(env)[self.inner :]
        noise = random.normal(key, (self.form.size + len(x),))
        damping = factor.corner_diagonal * (ridge / (1 + ridge))
        pull = damping * x + jnp.sqrt(damping) * noise[self.form.size :]
        head = factor.inner.lower(linear[: self.inner])
        rest = linear[self.inner :] + pull - times(factor.border, head)
        tail = factor.corner.upper(factor.corner.lower(rest) + noise[self.inner : self.form.size])
        head = factor.inner.upper(head + noise[: self.inner] - combined(tail, factor.border))
        env.update(self.form.entries(jnp.concatenate([head, tail])))
        return memory


class Pattern(NamedTuple):
    """How to read a sparse matrix's cells from its products with a few `directions`."""

    directions: np.ndarray
    places: np.ndarray  # In the products laid end to end, or just beyond them for a zero.

    @classmethod
    def of(cls, ordering: Ordering, coupling: Coupling, width: int) -> Pattern:
        """For a matrix with some of the ordering's edges, and `width` columns in all."""
        place, size = np.argsort(ordering.order), ordering.size
        early, late = np.sort(place[np.stack([coupling.first, coupling.second])], axis=0)
        colours = Coupling(size, early, late).colours_to_read()
        directions = np.zeros((colours.max() + 1, width), bool)
        directions[colours, ordering.order] = True
        rows, columns = ordering.rows, ordering.columns
        given = (rows == columns) | np.isin(columns * size + rows, early * size + late)
        places = np.where(given, colours[rows] * width + ordering.order[columns], directions.size)
        return cls(directions, places.astype(np.uint32))

    def cells(self, products: Array) -> Array:
        return take(jnp.append(products, 0), self.places)


def cells_of(form: Quadratic, sites: Sequence[Site], ordering: Ordering) -> Callable[[Env], Array]:
    """The precision among a form's first `sites`, as the cells of an ordering.

    Terms whose matrices are not fixed are read in every sweep, and so by colours of their own.
    """
    fixed = [term for term in form.curved if form.part([term]).has_fixed_curvature()]
    parts = []
    for terms in filter(None, (fixed, [term for term in form.curved if term not in fixed])):
        coupling = (part := form.part(terms)).coupling(sites)
        assert coupling is not None
        pattern = Pattern.of(ordering, coupling, form.size)
        parts.append(part.products(pattern.directions, pattern.cells))
    return lambda env: reduce(jnp.add, [part(env) for part in parts])


class Eliminated(Structured):
    """Any sparse pattern among the `inner` sites, by a sparse Cholesky factor."""

    def __init__(
        self, form: Quadratic, inner: Sequence[Site], ordering: Ordering, is_large: bool
    ) -> None:
        """A group that the pattern joins `is_large` if it slows the mixing of its scales."""
        self.inner_sites, self.ordering = inner, ordering
        steps = len(ordering.factorise.places)
        structure = f"{ordering.size} elements in {steps} steps"
        structure += f" and a core of {ordering.core}" if ordering.core else ""
        super().__init__(form, ordering.order, "Gaussian block, sparse Cholesky", structure)
        self.slows_others |= is_large

    def factorised(self, env: Env, ridge: float = 0) -> Factorisation:
        ordering, cells = self.ordering, self._cells(env)
        cells = (
            jnp.where(ordering.rows == ordering.columns, cells * (1 + ridge), cells)
            if ridge
            else cells
        )
        return self.with_border(env, Sparse.of(ordering, cells), ridge)

    @cached_property
    def _cells(self) -> Callable[[Env], Array]:
        return cells_of(self.form, self.inner_sites, self.ordering)

    def _mean(self, env: Env) -> tuple[Env, Factorisation]:
        """The density is level at the mean, so a gradient need not pass through the solves."""
        mean, factor = super()._mean(env)
        return {node: lax.stop_gradient(x) for node, x in mean.items()}, factor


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
