"""The devices that chains run on, and how a function of many chains is shared among them."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

_AXIS = "chain"


def checked_devices(devices: Any) -> tuple[jax.Device, ...]:
    """One device or several, of one platform and each named once."""
    found = tuple(np.ravel(np.array(devices, dtype=object)))
    if not found or not all(isinstance(device, jax.Device) for device in found):
        raise TypeError(
            f"`devices` takes one or more JAX devices, such as jax.devices() or "
            f"jax.devices('cpu')[:2], not {devices!r}."
        )
    if len(set(found)) < len(found):
        raise ValueError(f"`devices` names a device twice: {list(found)}. Name each once.")
    if len(platforms := sorted({device.platform for device in found})) > 1:
        raise ValueError(f"`devices` mixes {' and '.join(platforms)}. Choose one kind.")
    return found


def default_devices() -> tuple[jax.Device, ...]:
    """JAX's default device if one is set, or else this process's accelerators, or else the CPU."""
    chosen = jax.config.jax_default_device
    if isinstance(chosen, jax.Device):
        return (chosen,)
    local = tuple(jax.local_devices(backend=chosen))
    return local[:1] if local[0].platform == "cpu" else local


def platform_of(devices: Sequence[jax.Device]) -> str:
    return devices[0].platform


def default_platform() -> str:
    return platform_of(default_devices())


def mesh_of(devices: Sequence[jax.Device]) -> Mesh:
    return Mesh(np.array(devices), (_AXIS,))


def spec(axis: int | None) -> jax.P:
    """The partition of an array with its chains along `axis`, or with none."""
    return jax.P() if axis is None else jax.P(*[None] * axis, _AXIS)


def sharded(
    function: Callable[..., Any], mesh: Mesh, in_axes: Sequence[int | None], out_axes: Any
) -> Callable[..., Any]:
    """`function` on each device's own chains. No device waits for another, even in a loop."""
    in_specs, out_specs = tuple(map(spec, in_axes)), jax.tree.map(spec, out_axes)
    return jax.shard_map(
        function, mesh=mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False
    )
