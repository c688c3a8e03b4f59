"""Time the variates against `jax.random` and NumPy, in nanoseconds per draw.

    taskset -c 0 python experiments/benchmark_variates.py [--float32] [NAME ...]

"bulk" is one call on a long array whose parameters are arguments. "mapped" is one scalar draw per
key under `vmap`, in blocks of 256 keys, which is how a staged sweep draws.
"""

import argparse
import time
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from gibbs_jax import random

BLOCK = 256


def cases(size):
    """Rows of (label, function name, parameters, NumPy's equivalent or None)."""
    rng = np.random.default_rng(0)
    full, spread = partial(np.full, size), 2 * rng.normal(size=size)
    yield "normal", "normal", (), partial(rng.standard_normal, size)
    for a in (0.1, 1.0, 5.0, 50.0):
        yield f"gamma({a:g})", "gamma", (full(a),), rng.standard_gamma
    yield "beta(2, 3)", "beta", (full(2.0), full(3.0)), rng.beta
    yield "truncated_normal", "truncated_normal", (spread, full(np.inf)), None
    yield "categorical, 3", "categorical", (rng.normal(size=(size, 3)),), None
    yield "categorical, 50", "categorical", (rng.normal(size=(size, 50)),), None
    yield "wald", "wald", (np.exp(spread),), partial(rng.wald, scale=1.0)
    yield "truncated_gamma", "truncated_gamma", (spread, full(1.0), full(0.5), full(9.0)), None
    yield "polya_gamma(1)", "unit_polya_gamma", (spread,), None
    yield "polya_gamma(3)", "polya_gamma", (full(3.0), spread), None


def variate(library, name, shape):
    """The library's function as (key, *parameters), or None if it has none."""
    if name == "normal":
        return partial(library.normal, shape=shape)
    if name == "unit_polya_gamma" and library is random:
        return lambda key, c: random.polya_gamma(key, 1, c)
    return getattr(library, name, None)


def fastest(call, seconds=0.1):
    times = []
    while len(times) < 3 or sum(times) < seconds:
        start = time.perf_counter()
        jax.block_until_ready(call())
        times.append(time.perf_counter() - start)
    return min(times)


def measure(function, *arguments):
    """Seconds to trace and compile, and seconds to run."""
    arguments = jax.device_put(arguments)
    jax.clear_caches()
    start = time.perf_counter()
    compiled = jax.jit(function).lower(*arguments).compile()
    return time.perf_counter() - start, fastest(partial(compiled, *arguments))


def in_blocks(draw, keys, *parameters):
    return jax.lax.map(jax.vmap(lambda key: draw(key, *parameters)), keys)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="time only rows that start with one of these")
    parser.add_argument("--size", type=int, default=400 * BLOCK)
    parser.add_argument("--float32", action="store_true")
    parser.add_argument("--no-jax", action="store_true", help="leave out jax.random")
    options = parser.parse_args()
    jax.config.update("jax_enable_x64", not options.float32)
    size, key = options.size, jax.random.key(0)
    keys = random.split(key, (max(size // BLOCK, 1), BLOCK))

    print(f"JAX {jax.__version__}, {jnp.zeros(()).dtype}, {size} draws")
    columns = ("bulk", "compile ms", "mapped", "jax bulk", "compile ms", "speed-up", "NumPy")
    print(" " * 18 + "".join(f"{column:>11}" for column in columns))
    for label, name, parameters, numpy_draw in cases(size):
        if options.names and not label.startswith(tuple(options.names)):
            continue
        compiling, bulk = measure(variate(random, name, (size,)), key, *parameters)
        scalar = partial(in_blocks, variate(random, name, ()))
        mapped = measure(scalar, keys, *(values[0] for values in parameters))[1]
        peer = None if options.no_jax else variate(jax.random, name, (size,))
        peer_compiling, peer_bulk = measure(peer, key, *parameters) if peer else (np.nan, np.nan)
        numpy_bulk = fastest(partial(numpy_draw, *parameters)) if numpy_draw else np.nan
        row = (
            *(1e9 * bulk / size, 1e3 * compiling, 1e9 * mapped / keys.size),
            *(1e9 * peer_bulk / size, 1e3 * peer_compiling, peer_bulk / bulk),
            1e9 * numpy_bulk / size,
        )
        cells = (f"{value:11.1f}" if np.isfinite(value) else f"{'-':>11}" for value in row)
        print(f"{label:18}" + "".join(cells), flush=True)


if __name__ == "__main__":
    main()
