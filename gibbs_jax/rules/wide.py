"""Moving a regression's global scales with its coefficients integrated out, then redrawn."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from gibbs_jax import random
from gibbs_jax.engine.graph import evaluate
from gibbs_jax.problem.coordinates import Coordinates
from gibbs_jax.problem.model import Env, Site, bearing_on, log_density
from gibbs_jax.problem.plan import Block
from gibbs_jax.problem.problem import names
from gibbs_jax.rules import costs
from gibbs_jax.rules.following import PartlyCentred
from gibbs_jax.rules.regression import Regression
from gibbs_jax.rules.selection import LocalPriors
from gibbs_jax.rules.update import Flag, Memory, Update
from gibbs_jax.steps.cell import UNIFORMS, slice_in_cell
from gibbs_jax.steps.collapsed import ByColumns, ByRows, BySpectrum, gram
from gibbs_jax.steps.gaussian import product

MAX_SCALES = 8
MIRRORED = 0.85  # The share of moves that are overrelaxed.
CELL = 4.0  # How far a scale can move in one update, on the log scale.
# A coefficient's load is its prior variance over the variance of its estimate from the data. A
# factorisation loses as many digits as the largest load has. As powers of the machine's epsilon:
USUAL_LOAD, GREATEST_LOAD = -0.55, -0.85

Form = ByRows | ByColumns | BySpectrum


class Collapsed(Update):
    """Slice updates of the scalar `scales` under the marginal likelihood, then an exact draw.

    A coefficient of too great a load is split into two independent normal parts, and only the
    narrower is integrated out and redrawn. That is exact, and since the part is still far wider
    than the likelihood it costs next to no mixing. The split must not depend on where the scales
    are, so it is made for the centre of a random cell, within which they then stay.
    """

    turn = 1

    def __init__(
        self, regression: Regression, sites: Sequence[Site], pairs: Sequence[LocalPriors]
    ) -> None:
        # Local scales follow the global ones, whose steps then shrink unless they overshoot.
        self.mirrored = MIRRORED if pairs else 0.0
        self.regression, groups = regression, regression.groups
        self.wide = regression.size > regression.rows
        first, columns = groups[0], regression.columns[0]
        self.spectral = (
            self.wide
            and not first.shape.variables | columns.variables
            and first.site.size >= regression.rows
            and regression.size - first.site.size <= costs.BORDER
        )
        # With rows to spare, the noise mixes well given the coefficients and at less cost.
        used = regression.precision.variables if self.wide else frozenset()
        used = used.union(*(group.scale.variables | group.shape.variables for group in groups))
        used -= regression.data_variables.union(*(group.mean.variables for group in groups))
        self.scales = [
            site
            for site in sites
            if site.variable in used and site.kind == "real" and site.size == 1
            if not any(bound.variables for bound in site.bounds)
        ][:MAX_SCALES]
        self.moving = frozenset(site.variable for site in self.scales)
        self.coordinates = Coordinates(self.scales, regression.others)
        # In the wide form, local scales that moved too would cost a pass over the design each try.
        found = (PartlyCentred.find(p.site, p.group, self.moving) for p in pairs if not self.wide)
        self.following = next(filter(None, found), None)
        local = [self.following.site] if self.following else []
        self.terms = bearing_on(regression.others, *self.scales, *local)
        order = min(regression.rows, regression.size)
        coefficients = names(group.site for group in groups)
        method = "diagonalised once" if self.spectral else f"{order} by {order}"
        reason = (
            f"independent normal priors on the {regression.size} coefficients of {regression.name}"
        )
        if self.scales:
            reason += f", which are integrated out while {', '.join(names(self.scales))} moves"
        self.blocks = [
            Block(
                (*coefficients, *names([*self.scales, *local])),
                f"collapsed regression, {method}",
                reason,
            )
        ]

    def __call__(self, key: Array, env: Env, memory: Memory, tune: Flag) -> Memory:
        regression, groups = self.regression, self.regression.groups
        size, eps = regression.size, float(jnp.finfo(jnp.result_type(float)).eps)
        normal_key, uniform_key = random.split(key)
        # Without the barrier XLA copies the generator into each kernel that reads a part.
        normals = lax.optimization_barrier(random.normal(normal_key, (2 * size + regression.rows,)))
        for_split, for_prior, for_noise = jnp.split(normals, [size, 2 * size])
        columns = evaluate(regression.columns, env)
        squares = jnp.concatenate([jnp.sum(part**2, axis=1) for part in columns])
        if self.spectral:  # No load troubles the diagonalised group.
            squares = jnp.where(np.arange(size) < len(columns[0]), 0, squares)

        fixed = self.wide and not self.spectral and not regression.columns[0].variables
        coverage = _coverage(columns[0]) if fixed else None

        centre = env
        if self.scales:
            uniforms = random.uniform(uniform_key, (1 + UNIFORMS, len(self.scales)))
            start = self.coordinates.flatten(env)
            low = start - CELL * uniforms[0]
            move = self._mover(env, low + CELL / 2, squares)
            centre = move(low + CELL / 2)[0]

        def spread_at(env: Env) -> Array:
            return jnp.concatenate([group.spread(env) for group in groups])

        def load_at(env: Env) -> Array:
            load = spread_at(env) ** 2 * squares * evaluate(regression.precision, env)
            if coverage is None:
                return load
            # Where all loads are great, the coefficients act as more noise in every direction.
            least = jnp.min(jnp.where(squares > 0, load, jnp.inf)[: len(columns[0])])
            return load / (1 + jnp.where(coverage > 0, coverage * least, 0))

        share = jnp.minimum(1, eps**USUAL_LOAD / load_at(centre))
        free, held, spread = jnp.sqrt(share), jnp.sqrt(1 - share), spread_at(env)
        old = jnp.concatenate([group.standardised(env) for group in groups])
        kept = held * old + free * for_split
        known = jnp.concatenate([evaluate(g.mean, env) for g in groups]) + spread * held * kept
        pieces = zip(columns, self._by_group(known), strict=True)
        target = evaluate(regression.target, env) - sum(product(part, c) for c, part in pieces)
        form_at = self._forms(env, columns, target, free)

        def stretch_at(env: Env) -> Array:
            """What the held parts' standard values are multiplied by, as their effects stay."""
            new = spread_at(env)
            return jnp.where((share == 1) | (new == spread), 1, spread / new)

        def density(vector: Array) -> tuple[Array, Any]:
            moved, total = move(vector)
            log_marginal, factor = form_at(moved).factorise()
            stretch = stretch_at(moved)
            each = jnp.log(jnp.abs(stretch)) - (stretch**2 - 1) * kept**2 / 2
            total += log_density(self.terms, moved) + log_marginal + jnp.sum(each)
            overloaded = jnp.any(share * load_at(moved) > eps**GREATEST_LOAD)
            return jnp.where(overloaded, -jnp.inf, total), factor

        if self.scales:
            end, value, factor = slice_in_cell(
                uniforms[1:], density, start, low, low + CELL, self.mirrored
            )
            new = move(end)[0]
        else:
            new, (value, factor) = env, form_at(env).factorise()
        z = held * kept * stretch_at(new) + free * form_at(new).draw(factor, for_prior, for_noise)
        z = jnp.where(value == -jnp.inf, old, z)
        env.update(new)
        for group, part in zip(groups, self._by_group(z), strict=True):
            env.update(group.entries(part, env))
        return memory

    def _mover(
        self, env: Env, centre: Array, squares: Array
    ) -> Callable[[Array], tuple[Env, Array]]:
        """The sites and the log Jacobian as a function of the scales' free coordinates."""
        at, start = self.coordinates.at, dict(env)
        if self.following is None:
            return lambda vector: at(vector, start)
        middle, _ = at(centre, start)
        own = self._by_group(squares)[self.regression.groups.index(self.following.group)]
        follow = self.following.held(
            start, middle, own * evaluate(self.regression.precision, middle)
        )

        def move(vector: Array) -> tuple[Env, Array]:
            moved, jacobian = at(vector, start)
            entries, more = follow(moved)
            return moved | entries, jacobian + more

        return move

    def _by_group(self, vector: Array) -> list[Array]:
        sizes = [group.site.size for group in self.regression.groups]
        return jnp.split(vector, list(itertools.accumulate(sizes[:-1])))

    def _forms(
        self, env: Env, columns: Sequence[Array], target: Array, free: Array
    ) -> Callable[[Env], Form]:
        """The regression as a function of the scales. What they do not change is computed here."""
        groups, frees = self.regression.groups, self._by_group(free)
        joined = jnp.concatenate(columns)

        def common(env: Env) -> tuple[Array, Array]:
            spread = jnp.concatenate([group.spread(env) for group in groups])
            return free * spread, evaluate(self.regression.precision, env)

        if not self.wide:
            products = gram(joined.T)
            return lambda env: ByColumns(joined, target, *common(env), products)

        def shaped(k: int, env: Env) -> Array:
            return columns[k] * evaluate(groups[k].shape, env)[:, None]

        if self.spectral:
            basis, values, rotation = jnp.linalg.svd(shaped(0, env), full_matrices=False)
            others, rotated = product(joined[len(basis) :], rotation.T), product(rotation, target)

            def by_spectrum(env: Env) -> BySpectrum:
                (spread, precision), scale = common(env), evaluate(groups[0].scale, env)
                spread = spread[len(basis) :]
                return BySpectrum(basis, values, scale, others, rotated, spread, precision)

            return by_spectrum

        def covariance(k: int, env: Env) -> Array:
            return gram(columns[k], (frees[k] * evaluate(groups[k].shape, env)) ** 2)

        settled = {
            k: covariance(k, env)
            for k, group in enumerate(groups)
            if self.moving.isdisjoint(group.shape.variables)
        }

        def by_rows(env: Env) -> ByRows:
            first, *rest = (
                evaluate(g.scale, env) ** 2 * (settled[k] if k in settled else covariance(k, env))
                for k, g in enumerate(groups)
            )
            return ByRows(joined, target, *common(env), sum(rest, first))

        return by_rows


def _coverage(columns: Array) -> Array:
    """How much of the least covered direction the unit columns span, less any rounding error."""
    squares = jnp.sum(columns**2, axis=1)
    values = jnp.linalg.eigvalsh(gram(columns, 1 / jnp.where(squares > 0, squares, 1)))
    return values[0] - 8 * jnp.finfo(values.dtype).eps * jnp.sum(values)
