"""A graph's outline: a digest of its operations, and its numbers, which compare to a tolerance.

An outline is the same in every process, and ignores the names of files and functions, line
numbers, and whether equal arrays share their memory. It changes with the version of JAX.
"""

import enum
import hashlib
import re
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import jax
import numpy as np

from gibbs_jax.engine import graph
from gibbs_jax.engine.graph import Node
from gibbs_jax.engine.program import Program
from gibbs_jax.engine.state import is_key, named_leaves

Outline = dict[str, Any]  # The text "digest", and "numbers": a `sketch` in each row.
Sketch = tuple[float, float, float, float]

_WITH_BODIES = frozenset({"while", "scan", "cond", "jit", "pjit"})
_ROW, _ROWS_AT_ONCE = 4096, 32
_ROUNDING = 1e-12  # Relative to an array's largest element.


def outline(outputs: Mapping[str, Node | None], inputs: Mapping[Node, str]) -> Outline:
    """Of named results. `inputs` names the variables that have no name of their own."""
    return _Walk().outline(outputs, inputs, {})


def program_outline(program: Program) -> Outline:
    code = program.code
    inputs = {node: name for name, node in named_leaves(code.inputs).items()}
    data = dict(zip(code.parameters, program.data, strict=True))
    return _Walk().outline(named_leaves(code.outputs), inputs, data)


def sketch(values: Any, rounding: float = _ROUNDING) -> Sketch:
    """Two weighted sums of an array, one of its values that are not finite, and a tolerance."""
    array = np.asarray(jax.random.key_data(values) if is_key(values) else values)
    if array.dtype.kind == "c":
        array = np.stack([array.real, array.imag])
    epsilon = float(np.finfo(np.float32 if array.dtype == np.float32 else float).eps)
    flat, sums, largest = array.reshape(-1), np.zeros(3), 0.0
    with np.errstate(all="ignore"):
        for number, low in enumerate(range(0, flat.size, _ROW * _ROWS_AT_ONCE)):
            piece = flat[low : low + _ROW * _ROWS_AT_ONCE].astype(float, copy=False)
            if not np.isfinite(extent := max(piece.max(), -piece.min())):
                kinds = np.nan_to_num(
                    np.where(np.isfinite(piece), 0, piece), nan=1, posinf=2, neginf=3
                )
                sums[2] += _weighted(kinds, number)[0]
                piece = np.where(kinds, 0, piece)
                extent = np.abs(piece).max()
            sums[:2] += _weighted(piece, number)
            largest = max(largest, float(extent))
    first, second, odd = np.nan_to_num(sums).tolist()
    return first, second, odd, largest * (rounding + 8 * epsilon * flat.size**0.5)


def agree(first: np.ndarray, second: np.ndarray) -> bool:
    """Whether two tables of sketches are equal, row for row."""
    return first.shape == second.shape and bool(_close(first, second).all())


def among(rows: np.ndarray, others: np.ndarray) -> bool:
    """Whether each of a table's sketches is in another table too."""
    return all(_close(row, others).any() for row in rows)


def _close(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    with np.errstate(over="ignore"):
        gap = np.abs(first[..., :2] - second[..., :2]).max(axis=-1)
    is_near = gap <= np.minimum(first[..., 3], second[..., 3])
    return is_near & np.isclose(first[..., 2], second[..., 2], 1e-12, 0)


def _weighted(piece: np.ndarray, number: int) -> np.ndarray:
    weights = _weights()
    whole = piece.size // _ROW
    rest = piece[whole * _ROW :]
    rows = np.vstack(
        [piece[: whole * _ROW].reshape(whole, _ROW) @ weights, rest @ weights[: rest.size]]
    )
    places = number * _ROWS_AT_ONCE + np.arange(len(rows))
    return (rows * weights[places % _ROW] * weights[places // _ROW % _ROW]).sum(axis=0)


@cache
def _weights() -> np.ndarray:
    """Part of the file format. NumPy promises that `RandomState` never changes."""
    return np.random.RandomState(1).uniform(0.5, 1.5, (_ROW, 2))


class _Walk:
    def __init__(self) -> None:
        self._numbers: dict[Sketch, int] = {}
        self._operations: dict[Any, str] = {}

    def outline(
        self, outputs: Mapping[str, Any], inputs: Mapping[Node, str], data: Mapping[Node, Any]
    ) -> Outline:
        found = {name: node for name, node in outputs.items() if node is not None}
        digest = _digest(list(found), self._digests(list(found.values()), inputs, data))
        return {"digest": digest, "numbers": np.array(list(self._numbers)).reshape(-1, 4)}

    def _digests(
        self, outputs: Sequence[Node], inputs: Mapping[Node, Any], data: Mapping[Node, Any]
    ) -> list[str]:
        found: dict[Node, str] = {}
        for node in graph.ancestors(outputs):
            if node.op == "constant" or node in data:
                found[node] = _digest(_type(node), self._number(data.get(node, node.value)))
            elif node.op == "variable":
                found[node] = _digest(_type(node), "input", inputs.get(node, node.params["name"]))
            elif node.op == "convert_element_type" and node.dtype == node.inputs[0].dtype:
                found[node] = found[node.inputs[0]]  # A file does not keep a weak type.
            else:
                found[node] = _digest(self._operation(node), [found[x] for x in node.inputs])
        return [found[node] for node in outputs]

    def _number(self, value: Any) -> int:
        return self._numbers.setdefault(sketch(value), len(self._numbers))

    def _operation(self, node: Node) -> str:
        if node.signature not in self._operations:
            has_bodies = node.op in _WITH_BODIES
            bodies = [
                self._digests(results, {x: number for number, x in enumerate(variables)}, {})
                for variables, results in (graph.bodies(node) if has_bodies else [])
            ]
            params = [
                (name, self._parameter(value, has_bodies))
                for name, value in sorted(node.params.items())
                if name != "name"
            ]
            self._operations[node.signature] = _digest(node.op, params, bodies)
        return self._operations[node.signature]

    def _parameter(self, value: Any, has_bodies: bool) -> Any:
        if isinstance(value, tuple | list):
            return [self._parameter(item, has_bodies) for item in value]
        if isinstance(value, np.ndarray | np.floating | float):
            return "number", self._number(value)
        if value is None or isinstance(value, int | str | np.generic | np.dtype | enum.Enum):
            return str(value)
        if "Jaxpr" in type(value).__name__ and not has_bodies:
            return re.sub(r"0x[0-9a-f]+", "", str(value))
        return type(value).__name__


def _type(node: Node) -> str:
    return f"{node.dtype}{node.shape}"


def _digest(*parts: Any) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()
