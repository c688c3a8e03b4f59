"""Random array expressions in one argument, for testing the interpreters of graphs."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.linalg import solve_triangular

ROWS = np.array([2, 0, 0])
DATA = np.array([[1.5, 0.0, -2.0], [0.0, 0.5, 0.0], [1.0, 3.0, 2.0]])
LOWER = np.tril(np.abs(DATA)) + np.eye(3)

# Each maps 3 x 3 arrays, and a vector of three labels, to a 3 x 3 array.
LINEAR = [
    lambda a, b, z: a + b,
    lambda a, b, z: a - b.T,
    lambda a, b, z: DATA * a / 3,
    lambda a, b, z: a[ROWS],
    lambda a, b, z: a[:, z],
    lambda a, b, z: jnp.broadcast_to(a[z, ROWS], (3, 3)),
    lambda a, b, z: jnp.take_along_axis(a, z[:, None], axis=1) + jnp.zeros(3),
    lambda a, b, z: jnp.tile(a[z[0]], (3, 1)),
    lambda a, b, z: a[::-1],
    lambda a, b, z: jnp.roll(a, 1),
    lambda a, b, z: jnp.pad(a[1:, :2], [(0, 1), (1, 0)]),
    lambda a, b, z: jnp.stack([a[0], b[1], DATA[2]]),
    lambda a, b, z: jnp.concatenate(jnp.split(a, [1])[::-1]),
    lambda a, b, z: jnp.where(DATA > 0, a, b),
    lambda a, b, z: jnp.where(z == 1, a, b),
    lambda a, b, z: a.at[1].set(b[2]),
    lambda a, b, z: a.at[ROWS].add(b),
    lambda a, b, z: lax.dynamic_update_slice(a, b[:1], (z[1], 0)),
    lambda a, b, z: a - a.mean(axis=0),
    lambda a, b, z: jnp.cumsum(a, axis=1),
    lambda a, b, z: a @ DATA,
    lambda a, b, z: jnp.tile(DATA @ a[0], (3, 1)),
    lambda a, b, z: jnp.einsum("ij,ik->ij", a, DATA),
    lambda a, b, z: solve_triangular(LOWER, a, lower=True),
    lambda a, b, z: lax.linalg.triangular_solve(LOWER, a, left_side=False, lower=True),
    lambda a, b, z: lax.scan(lambda c, x: (c / 2 + x, c), b[0], a)[1],
]
BENT = [
    lambda a, b, z: a * b,
    lambda a, b, z: a**2,
    lambda a, b, z: a @ b,
    lambda a, b, z: a / (1 + b**2),
    lambda a, b, z: jnp.tanh(a),
    lambda a, b, z: lax.scan(lambda c, k: (c * b + k, None), a, DATA[0])[0],
    lambda a, b, z: lax.scan(lambda c, k: (c.T * b + k, None), a, DATA[0])[0],
    lambda a, b, z: jnp.maximum(a, b),
    lambda a, b, z: jnp.where(a > 0, a, b),
    lambda a, b, z: a[(b[0] > 0).astype(int)],
    lambda a, b, z: jnp.asarray(DATA)[(a[:, 1] > 0).astype(int)],
    lambda a, b, z: a + a[(b[0, 0] > 0).astype(int)],
    lambda a, b, z: a.astype(int).astype(float),
    lambda a, b, z: jax.nn.softmax(a),
    lambda a, b, z: a + jnp.argmax(b, axis=0),
    lambda a, b, z: lax.scan(lambda c, x: (c * x, c), b[0], a)[1],
]


def random_expression(seed):
    """A function of a 3 x 3 array and three labels, and whether it was built to be affine."""
    rng = np.random.default_rng(seed)
    options = LINEAR + BENT * (seed % 2)
    steps = [
        (options[rng.integers(len(options))], rng.integers(k + 1)) for k in range(1 + seed % 4)
    ]

    def function(x, z):
        values = [x]
        for operation, other in steps:
            values.append(operation(values[-1], values[other], z))
        return values[-1]

    return function, all(operation in LINEAR for operation, _ in steps)
