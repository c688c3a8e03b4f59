"""The log-gamma function and its derivative as plain array code.

Newer JAX computes them on the CPU by a call out of the compiled code. That is slower, and
stops XLA from fusing any loop around it into one kernel.
"""

import math

import jax
import jax.numpy as jnp
from jax import Array

# From here on, Stirling's series with these Bernoulli numbers, B_2 to B_16, is exact to rounding.
_SHIFT = 8
_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510)
# Taylor coefficients for angles up to pi / 2. XLA's own sine would cost more than all the rest.
_SINE = [(-1) ** k / math.factorial(2 * k + 1) for k in range(11)]
_COSINE = [(-1) ** k / math.factorial(2 * k) for k in range(11)]


@jax.custom_jvp
@jax.jit
def lgamma(x: Array) -> Array:
    """log |Gamma(x)|. Near its zeros at 1 and 2 the error is small in absolute terms only."""
    y = jnp.where(x < 0, 1 - x, x)
    z, product, _ = _shifted(y)
    terms = [b / (2 * k * (2 * k - 1)) for k, b in enumerate(_BERNOULLI, 1)]
    series = _polynomial(terms, 1 / z**2) / z + math.log(2 * math.pi) / 2
    # Reflection: Gamma(x) Gamma(1 - x) = pi / sin(pi x).
    angle = _angle(x)
    divisor = product * jnp.where(x < 0, jnp.pi / jnp.abs(angle * _polynomial(_SINE, angle**2)), 1)
    value = (z - 0.5) * (jnp.log(z) - 1) - 0.5 + series - jnp.log(divisor)
    return jnp.where(jnp.isinf(x), jnp.inf, jnp.where(x < 0, -value, value))


@jax.jit
def digamma(x: Array) -> Array:
    """The derivative of `lgamma`."""
    y = jnp.where(x < 0, 1 - x, x)
    z, product, slope = _shifted(y)
    terms = [b / (2 * k) for k, b in enumerate(_BERNOULLI, 1)]
    value = jnp.log(z) - 0.5 / z - _polynomial(terms, 1 / z**2) / z**2 - slope / product
    angle = _angle(x)
    cosine = jnp.where(x < 0, _polynomial(_COSINE, angle**2), 0)
    return value - jnp.pi * cosine / (angle * _polynomial(_SINE, angle**2))


lgamma.defjvps(lambda dx, _, x: dx * digamma(x))


def _shifted(x: Array) -> tuple[Array, Array, Array]:
    """A large enough z, the product Gamma(z) / Gamma(x), and that product's derivative."""
    is_small = x < _SHIFT
    small = jnp.where(is_small, x, 1)
    # The rising factorial x (x + 1) ... (x + 7) in pairs: (x + k) (x + 7 - k) = u + k (7 - k).
    u = small * (small + 7)
    first, second = u * (u + 6), (u + 10) * (u + 12)
    slope = (2 * small + 7) * ((2 * u + 6) * second + first * (2 * u + 22))
    return (
        jnp.where(is_small, x + _SHIFT, x),
        jnp.where(is_small, first * second, 1),
        jnp.where(is_small, slope, 0),
    )


def _angle(x: Array) -> Array:
    """pi x, reduced to within pi / 2 of zero. Only a negative x needs it."""
    return jnp.pi * jnp.where(x < 0, x - jnp.round(x), 0.5)


def _polynomial(coefficients: list[float], x: Array) -> Array:
    total = jnp.full_like(x, coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        total = total * x + coefficient
    return total
