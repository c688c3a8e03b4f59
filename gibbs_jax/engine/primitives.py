"""The parameters of JAX's primitives that the NumPy rules and the proofs take into account.

An operation with any other parameter, or on an unusual type, gets a name that nothing has a rule
for. It then runs in JAX, and nothing is proved of it. A parameter that is None asks for nothing.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

_WITHOUT_PARAMETERS = """
    abs acos acosh add add_any and asin asinh atan atan2 atanh bessel_i0e bessel_i1e cbrt ceil
    cholesky clamp copy cos cosh cospi digamma div dynamic_update_slice eq erf erf_inv erfc exp exp2
    expm1 floor ge gt igamma igammac is_finite le lgamma log log1p log2 logistic lt max min mul ne
    neg nextafter not optimization_barrier or polygamma polynomial pow random_unwrap
    regularized_incomplete_beta rem rsqrt select_n shift_left shift_right_arithmetic
    shift_right_logical sign sin sinh sinpi sqrt square stop_gradient sub tan tanh xor zeta
"""
_SCATTER = "dimension_numbers indices_are_sorted mode unique_indices update_consts"
_PARAMETERS = {
    _WITHOUT_PARAMETERS: "",
    "argmax argmin": "axes index_dtype",
    "bitcast_convert_type": "new_dtype",
    "broadcast_in_dim": "broadcast_dimensions shape",
    "concatenate": "dimension",
    "convert_element_type": "new_dtype weak_type",
    "cumlogsumexp cummax cummin cumprod cumsum": "axis reverse",
    "dot_general": "dimension_numbers precision preferred_element_type",
    "dynamic_slice": "slice_sizes",
    "eigh": "lower sort_eigenvalues",
    "gather": "dimension_numbers fill_value indices_are_sorted mode slice_sizes unique_indices",
    "integer_pow": "y",
    "iota": "dimension dtype shape",
    "pad": "padding_config",
    "platform_index": "platforms",
    "qr": "full_matrices pivoting",
    "random_seed random_wrap": "impl",
    "reduce_and reduce_max reduce_min reduce_or reduce_prod reduce_sum": "axes",
    "reshape": "dimensions new_sizes",
    "rev squeeze": "dimensions",
    "round": "rounding_method",
    "scatter": _SCATTER,
    "scatter-add": f"{_SCATTER} update_jaxpr",
    "slice": "limit_indices start_indices strides",
    "sort": "dimension is_stable num_keys",
    "split": "axis sizes",
    "stack unstack": "axis",
    "tile": "reps",
    "top_k": "axis is_stable k",
    "transpose": "permutation",
    "triangular_solve": "conjugate_a left_side lower transpose_a unit_diagonal",
}
# Where an array is stored changes no value.
PARAMETERS = {
    name: frozenset([*parameters.split(), "sharding", "out_sharding"])
    for names, parameters in _PARAMETERS.items()
    for name in names.split()
}
_USUAL_TYPES = frozenset(
    map(np.dtype, ["?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f4", "f8"])
)


def operation_name(primitive: str, params: Mapping[str, Any], avals: Sequence[Any]) -> str:
    """The name by which rules look an operation up, given the types of its inputs and results."""
    if primitive not in PARAMETERS:
        return primitive
    known, axes = PARAMETERS[primitive], list(params.get("broadcast_dimensions", ()))
    is_usual = (
        all(name in known or value is None for name, value in params.items())
        and all(aval.dtype in _USUAL_TYPES or _is_key(aval) for aval in avals)
        and axes == sorted(axes)
    )
    return primitive if is_usual else f"unusual {primitive}"


def _is_key(aval: Any) -> bool:
    return jax.dtypes.issubdtype(aval.dtype, jax.dtypes.prng_key)
