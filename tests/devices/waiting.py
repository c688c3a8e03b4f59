"""How long a batch of chains waits for its slowest member. Run this file for the table."""

from collections import Counter
from unittest import mock

import jax
import jax.numpy as jnp

from gibbs_jax import random
from gibbs_jax.engine import stragglers
from gibbs_jax.engine.accelerator import on_platform
from gibbs_jax.steps import nuts
from gibbs_jax.steps.slice import slice_update

AS_VMAP_DOES = {"LIGHT_ELEMENTS": -1, "SHRINKAGES": ()}
AS_LIGHT, AS_HEAVY = {"LIGHT_ELEMENTS": 2**60}, {"LIGHT_ELEMENTS": -1}


def counted(function, keys, settings, mapped=jax.vmap):
    """The results, and the work: the batch's trips, and its members' turns made and needed."""
    counts, repeat = Counter(), stragglers.repeat

    def counting(turn, fixed, carry, leave=0):
        share = 1 / (stragglers.TURNS if turn.is_light else 1)

        def note(going):
            counts.update(trips=share, made=going.size, needed=int(going.sum()))

        def step(fixed, carry):
            jax.debug.callback(note, turn.test(fixed, carry))
            return turn.step(fixed, carry)

        return repeat(turn._replace(step=step), fixed, carry, leave)

    with mock.patch.multiple(stragglers, repeat=counting, **settings):
        results = jax.block_until_ready(jax.jit(mapped(on_platform("gpu", function)))(keys))
        jax.effects_barrier()
    return results, counts


def gamma(key):
    return random.gamma(key, 0.5)


def polya_gamma(key):
    return random.polya_gamma(key, 1, jnp.linspace(0, 4, 8))


def sliced(key):
    first, second = random.split(key)
    return slice_update(first, lambda x: -(x**2) / 2, random.normal(second), 20.0)


def tree(key):
    x = random.normal(random.fold_in(key, 9), (3,))
    memory = nuts.start(x) | {"step_size": jnp.array(0.3), "tuned": jnp.array(500.0)}
    return nuts.update(key, lambda x: -jnp.sum(jnp.log1p(x**2)) * 2, x, memory, False)[0]


def one_at_a_time(function):
    return lambda keys: jax.lax.map(function, keys)


if __name__ == "__main__":
    keys = random.split(jax.random.key(0), 4096)
    for function in (gamma, polya_gamma, sliced, tree):
        alone = counted(function, keys[:256], AS_VMAP_DOES, one_at_a_time)[1]["needed"] / 256
        print(f"{function.__name__}: {alone:.2f} turns for one chain alone")
        for name, settings in {"vmap": AS_VMAP_DOES, "light": AS_LIGHT, "heavy": AS_HEAVY}.items():
            if (function, name) != (tree, "light"):
                work = counted(function, keys, settings)[1]
                turns = work["made"] / len(keys)
                print(f"  {name}: {work['trips']:.0f} trips, {turns:.2f} turns a chain", flush=True)
