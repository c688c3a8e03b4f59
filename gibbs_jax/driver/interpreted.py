"""Programs that a chain runs only once, in NumPy where that is quicker than compiling them."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from gibbs_jax.engine import graph
from gibbs_jax.engine.graph import CALLBACKS
from gibbs_jax.engine.interpreter import Routine, declared, held

# The number of runs that interpreting must repay. It is no real count of chains, so that a chain's
# draws are the same to the last bit whichever few chains run beside it.
_RUNS = 16


def interpreted(inputs: tuple, outputs: Any) -> Callable[..., Any] | None:
    """The function from pytrees of variables to a pytree of nodes, unless it is better compiled."""
    variables, (results, tree) = jax.tree.leaves(inputs), jax.tree.flatten(outputs)
    if any(graph.contains(node, CALLBACKS) for node in graph.ancestors(results)):
        return None
    routine = Routine(variables, results)
    if _RUNS * routine.own_seconds > routine.compile_seconds:
        return None

    def run(*arguments: Any) -> Any:
        arrays = map(held, variables, jax.tree.leaves(arguments))
        with np.errstate(all="ignore"):
            values = routine(defaultdict(float), *arrays)
        return jax.tree.unflatten(tree, jax.device_put(list(map(declared, results, values))))

    return run
