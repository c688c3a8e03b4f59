"""Python values as JSON and a set of plain arrays, and back. Nothing that is read can run code.

None, booleans, integers, finite floats, text, lists and dicts with text keys are themselves in
JSON. Anything else is an object whose "$" names its kind.
"""

import math
from collections import OrderedDict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import date, datetime
from typing import Any
from urllib.parse import quote

import numpy as np

from gibbs_jax.storage import tables
from gibbs_jax.tables.frames import Convertible, is_a


class Unsupported(TypeError):
    """The value, or a part of it, cannot be stored. The message is that part's type."""


@dataclass(frozen=True)
class Unsaved:
    """Stands in the data of a loaded fit for an argument that could not be stored."""

    type: str


class DeviceArray(np.ndarray):
    """Was a JAX array. It becomes one again before a model sees it."""


class ColumnArray(np.ndarray):
    """Was a table's column. It gets a column's methods again before a model sees it."""


_MARKED = {"jax": DeviceArray, "column": ColumnArray}


def encode(value: Any, place: str, arrays: dict[str, np.ndarray]) -> Any:
    """`value` for JSON. Its arrays are put in `arrays`, under names that start with `place`."""

    def part(name: Any, item: Any) -> Any:
        return encode(item, f"{place}/{_segment(str(name))}" if place else name, arrays)

    def tagged(kind: str, /, **fields: Any) -> dict[str, Any]:
        return {"$": kind} | {name: part(name, item) for name, item in fields.items()}

    kind = type(value)
    if _is_plain(value):
        return value
    if kind is float:
        return tagged("float", text=repr(value))
    if kind is complex:
        return tagged("complex", real=value.real, imag=value.imag)
    if kind is list:
        return [x if _is_plain(x) else part(i, x) for i, x in enumerate(value)]
    if kind is tuple:
        return tagged("tuple", items=list(value))
    if kind in (dict, OrderedDict):
        if all(type(name) is str and name != "$" for name in value):
            return {name: part(name, item) for name, item in value.items()}
        return tagged("dict", keys=list(value), values=list(value.values()))
    if kind is Unsaved:
        return tagged("unsaved", type=value.type)
    if isinstance(value, np.ma.MaskedArray):
        return tagged("masked", values=value.data, mask=np.ma.getmaskarray(value))
    if isinstance(value, np.ndarray) and value.dtype.kind in "OT":
        return tagged("objects", shape=list(value.shape), items=value.ravel().tolist())
    if isinstance(value, np.ndarray | np.generic) or is_a(value, "jax", "Array"):
        return _array(value, f"{place}.npy", arrays)
    if kind in (date, datetime):
        return tagged(kind.__name__, text=value.isoformat())
    if found := tables.take_apart(value):
        return tagged(found[0], **found[1])
    raise Unsupported(kind.__name__)


def decode(value: Any, read: Callable[[str], np.ndarray]) -> Any:
    """Undo `encode`. `read` gives an array by its name."""
    if isinstance(value, list):
        return [decode(item, read) for item in value]
    if not isinstance(value, dict):
        return value
    fields = {name: decode(item, read) for name, item in value.items() if name != "$"}
    match value.get("$"):
        case None:
            return fields
        case "array":
            array = read(fields["member"])
            was = fields.get("was", "")
            return array[()] if was == "scalar" else array.view(_MARKED.get(was, np.ndarray))
        case kind if kind in tables.BUILDERS:
            try:
                return tables.BUILDERS[kind](**fields)
            except Exception:  # The draws must open where a table's library is absent or other.
                return Unsaved("table that cannot be rebuilt here")
        case kind:
            return _BUILDERS[kind](**fields)


def _is_plain(value: Any) -> bool:
    kind = type(value)
    return value is None or kind in (str, int, bool) or (kind is float and math.isfinite(value))


def _segment(name: str) -> str:
    """Any text as a file name of its own, which cannot lead out of a folder when unpacked."""
    quoted = quote(name, safe="", errors="surrogatepass")
    return quoted if quoted.strip(".") else "%" + quoted.replace(".", "2E")


def _array(value: Any, member: str, arrays: dict[str, np.ndarray]) -> dict[str, Any]:
    if not isinstance(value.dtype, np.dtype) or value.dtype.hasobject:
        raise Unsupported(f"array of {value.dtype}")
    array = np.asarray(value)
    # NumPy's format has no name for JAX's narrow types, such as bfloat16.
    arrays[member] = array.astype(np.float32) if array.dtype.isbuiltin == 2 else array
    found = {"$": "array", "member": member}
    if isinstance(value, np.generic):
        return found | {"was": "scalar"}
    if isinstance(value, DeviceArray) or not isinstance(value, np.ndarray):
        return found | {"was": "jax"}
    is_column = isinstance(value, ColumnArray | Convertible)
    return found | {"was": "column"} if is_column else found


def _objects(shape: list[int], items: list[Any]) -> np.ndarray:
    return np.fromiter(items, object, len(items)).reshape(shape)


_BUILDERS: Mapping[str, Callable[..., Any]] = {
    "float": lambda text: float(text),
    "complex": complex,
    "tuple": lambda items: tuple(items),
    "dict": lambda keys, values: dict(zip(keys, values, strict=True)),
    "unsaved": Unsaved,
    "masked": lambda values, mask: np.ma.masked_array(values, mask),
    "objects": _objects,
    "date": lambda text: date.fromisoformat(text),
    "datetime": lambda text: datetime.fromisoformat(text),
}
