"""Everything that relies on how JAX and NumPyro work inside, or on their private names.

Check this file first when either has a new version. NumPyro is imported only by what needs it.
"""

from __future__ import annotations

import copy
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache, wraps
from pathlib import Path
from types import FrameType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

_reading = jax.make_user_context()
_NUMPYRO_STACK = threading.RLock()  # NumPyro has one stack of handlers for all threads.
Site = Mapping[str, Any]


class FreshTraces:
    """Makes jaxprs that owe nothing to what JAX remembers of other traces, and leave it nothing.

    JAX keeps the trace of a jitted helper or a loop's body, with the globals and NumPyro's settings
    of that moment. A context of our own is part of the key of those caches. It also converts a
    NumPy array once, and hands that copy to traces of either float width while anything holds it.
    """

    def __init__(self) -> None:
        self._context = object()

    def __call__(self, function: Callable[..., Any], *avals: Any) -> tuple[Any, Any]:
        """The jaxpr of `function`, and the shapes of its results."""
        found = self._traced(function, avals)
        if any(map(_may_be_of_other_width, _forgotten_copies(found[0]))):
            self._context = object()
            found = self._traced(function, avals)
            _forgotten_copies(found[0])
        return found

    def _traced(self, function: Callable[..., Any], avals: tuple[Any, ...]) -> tuple[Any, Any]:
        with _reading(self._context):
            return jax.make_jaxpr(lambda *args: function(*args), return_shape=True)(*avals)


def pure_jit(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    """`jax.jit` for a function of ours that reads nothing else, so that its traces are reused."""
    compiled = jax.jit(function, **options)

    @wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        with _reading(None):
            return compiled(*args, **kwargs)

    return call


def _forgotten_copies(closed: Any) -> list[np.ndarray]:
    """Drop a jaxpr's arrays from JAX's memory of conversions, as their deletion would."""
    found = []
    for array in filter(is_converted, _constants(closed)):
        for reference in weakref.getweakrefs(array):
            if type(forget := reference.__callback__).__module__ == "nanobind":
                forget(reference)
                found.append(array)
    return found


def _constants(value: Any) -> Iterator[Any]:
    if isinstance(value, tuple | list):
        for item in value:
            yield from _constants(item)
    elif isinstance(value, core.Jaxpr | core.ClosedJaxpr):
        jaxpr, consts = jaxpr_parts(value)
        yield from consts
        for eqn in jaxpr.eqns:
            yield from (atom.val for atom in eqn.invars if isinstance(atom, core.Literal))
            yield from _constants(list(eqn.params.values()))


def _may_be_of_other_width(array: np.ndarray) -> bool:
    if array.dtype.kind not in "iuf":
        return False
    if not jax.config.jax_enable_x64:
        return array.itemsize == 8
    # An array that had 32 bits all along is the key of its own entry, which refers weakly to it.
    return array.itemsize == 4 and not weakref.getweakrefcount(array.base)


def is_converted(value: Any) -> bool:
    """Whether a value is JAX's wrapper of a NumPy array."""
    return type(value).__name__ == "TypedNdArray"


def is_threefry(dtype: Any) -> bool:
    """Whether a dtype is that of the default generator's keys."""
    return not isinstance(dtype, np.dtype) and str(dtype) == "key<fry>"


def jaxpr_parts(closed: Any) -> tuple[Any, Any]:
    """The equations and the constants. Only old versions of JAX have two types for these."""
    return getattr(closed, "jaxpr", closed), getattr(closed, "consts", ())


def expansion(eqn: core.JaxprEqn) -> Callable[..., Any] | None:
    """An `einsum` in terms of primitives. It is a single operation since JAX 0.12."""
    operation: Any = eqn.params.get("_prim")
    return operation.expand if type(operation).__name__ == "Einsum" else None


def has_users_derivative(eqn: core.JaxprEqn) -> bool:
    """Whether an equation calls a `custom_jvp` function that no library of ours has defined."""
    if eqn.primitive.name != "custom_jvp_call":
        return False
    parts = eqn.params["jvp_jaxpr_fun"], jaxpr_parts(eqn.params["call_jaxpr"])[0]
    files = [part.debug_info.func_filename for part in parts]
    return any(file and not is_library(file) for file in files)


def as_one_kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, which XLA's CPU backend runs in a single call if it can.

    From JAX 0.12.2 it does that unasked only for a loop of a few kernels, and otherwise pays 40 ns
    for each. Earlier versions need no asking, and would fail on what they cannot join.
    """
    if jax.__version_info__ < (0, 12, 2):
        return function
    from jax.experimental.xla_metadata import xla_metadata_call

    return xla_metadata_call(function, xla_cpu_small_call="true", inlineable="false")


def is_library(file: str) -> bool:
    """Whether a source file is part of JAX, NumPy, NumPyro or this package."""
    modules = (sys.modules.get(name) for name in ("jax", "numpy", "numpyro", "gibbs_jax"))
    return file.startswith(tuple(_folder(module.__file__) for module in modules if module))


@cache
def _folder(file: str) -> str:
    return f"{Path(file).parent}{os.sep}"


@contextmanager
def supports_checked() -> Iterator[None]:
    """The distributions that this thread makes check their values, but not their parameters.

    Their `log_prob` is minus infinity outside the support, which may be a factor's only guard.
    NumPyro's check of parameters would compile code, and neither name the site nor heed its mask.
    """
    from numpyro.distributions.distribution import COERCIONS

    thread = threading.get_ident()

    def construct(cls: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        if threading.get_ident() != thread:
            return None
        fn = cls.__new__(cls)
        fn.validate_args = lambda strict=True: None
        if not cls._validate_args:
            fn._validate_args = True
        fn.__init__(*args, **kwargs)
        del fn.validate_args
        return fn

    with _NUMPYRO_STACK:
        COERCIONS.append(construct)
        try:
            yield
        finally:
            COERCIONS.remove(construct)


def without_own_check(fn: Any) -> Any:
    """A distribution that leaves its own support unchecked. Those inside it still check theirs."""
    fn = copy.copy(fn)
    fn._validate_args = False
    return fn


def mask_of(masked: Any) -> Any:
    return masked._mask


def is_in_scan(site: Site) -> bool:
    return "_scan_current_index" in site["infer"]


def runs_scan(frame: FrameType) -> bool:
    return frame.f_code.co_name == "scan_wrapper"


def applies_obs_mask(frame: FrameType) -> bool:
    """Whether a frame is that in which NumPyro splits a site with an `obs_mask` in two."""
    return frame.f_code is sys.modules["numpyro.primitives"]._masked_observe.__code__


def change_scan(message: dict[str, Any], change: Callable[..., tuple[Any, Any]]) -> bool:
    """Swap a scan's body and first carry for `change(body, carry)`. Returns `reverse`."""
    if message["fn"].__name__ != "scan_wrapper":
        return False
    body, carry, *rest, reverse = message["args"]
    message["args"] = (*change(body, carry), *rest, reverse)
    return reverse


def fit_for_stacking(fn: Any) -> Any:
    """A distribution whose bounds and elementwise transforms have all the axes of its values.

    NumPyro sees to that for parameters alone. `scan` stacks each array along a new first axis,
    which in the others would meet an axis of the batch.
    """
    from numpyro.distributions import Distribution, constraints, transforms

    def padded(part: Any) -> Any:
        if isinstance(part, Distribution):
            return fit_for_stacking(part)
        if isinstance(part, list | tuple) and type(part) in (list, tuple):
            return type(part)(map(padded, part))
        if isinstance(part, constraints.multinomial):
            return jax.tree.map(lambda x: _with_axes(x, len(fn.batch_shape)), part)
        elementwise = transforms.AffineTransform | transforms.PowerTransform
        if isinstance(part, constraints.Constraint | elementwise):
            return jax.tree.map(lambda x: _with_axes(x, len(fn.shape())), part)
        if isinstance(part, transforms.ComposeTransform):
            return transforms.ComposeTransform(padded(part.parts))
        return part

    fn = copy.copy(fn)
    vars(fn).update({name: padded(part) for name, part in vars(fn).items()})
    return fn


def _with_axes(x: Any, ndim: int) -> Any:
    return jnp.reshape(x, (1,) * (ndim - jnp.ndim(x)) + jnp.shape(x)) if jnp.ndim(x) < ndim else x
