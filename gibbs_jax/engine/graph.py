"""Computations as graphs of JAX primitives. This is the one module that knows jaxprs.

`trace` applies an ordinary JAX function to nodes and `evaluate` turns nodes back into arrays.
Nested calls are inlined and equal operations on equal inputs are one node, so `is` compares
expressions and an analysis visits each value once.
"""

from __future__ import annotations

import functools
import hashlib
import weakref
from collections.abc import Callable, Container, Hashable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from gibbs_jax import internals
from gibbs_jax.engine.primitives import operation_name
from gibbs_jax.engine.special import lgamma

# Primitives that only wrap a body. They are inlined, but for a `custom_jvp` of the user's.
_CALLS = frozenset(
    {"jit", "pjit", "closed_call", "core_call", "eval_jaxpr", "remat", "remat2", "checkpoint"}
    | {"custom_jvp_call", "custom_vjp_call"}
)
# Long straight-line functions of `gibbs_jax.random`. Nothing is learnt from their insides.
_SEALED = frozenset({"threefry", "upper_quantile"})
# XLA calls out of a loop for a general power, which takes a scalar sweep twice as long.
_ROOTS = {0.5: lax.sqrt, -0.5: lax.rsqrt}
CALLBACKS = frozenset({"pure_callback", "io_callback", "debug_callback", "debug_print"})
_interned: weakref.WeakValueDictionary[Hashable, Node] = weakref.WeakValueDictionary()
_jaxpr_keys: weakref.WeakKeyDictionary[Any, Hashable] = weakref.WeakKeyDictionary()


class Node:
    """A variable, a constant, or a primitive applied to other nodes.

    `op` is "variable", "constant", the name of a primitive or an `atom`, or "item": one result of
    an input that has several (whose `aval` is a tuple).
    """

    __array_ufunc__ = None  # NumPy operands defer to the operators below.

    def __init__(self, op: str, aval: Any, inputs: Sequence[Node] = (), **params: Any) -> None:
        self.op, self.aval, self.inputs, self.params = op, aval, tuple(inputs), params
        self.primitive: Any = None
        self.signature: Hashable = op  # The operation and its parameters, without the inputs.
        self.value: Any = None  # A constant's array, or a result that folding has kept.
        self.unrounded: Any = None  # That result in float64, where its type is float32.
        self.variables: frozenset[Node] = frozenset()
        for node in inputs:
            if not node.variables <= self.variables:
                self.variables = self.variables | node.variables
        self.known: bool = all(node.known for node in inputs)  # Computable now, in NumPy.
        self.literal: bool = all(node.literal for node in inputs)  # Code, as opposed to data.

    @property
    def shape(self) -> tuple[int, ...]:
        return self.aval.shape

    @property
    def dtype(self) -> Any:
        return self.aval.dtype

    @property
    def ndim(self) -> int:
        return len(self.aval.shape)

    @property
    def size(self) -> int:
        return int(self.aval.size)

    def __repr__(self) -> str:
        return f"<{self.params['name'] if self.op == 'variable' else self.op}: {self.aval}>"

    def __add__(self, other: Any) -> Node:
        return call(jnp.add, self, other)

    def __sub__(self, other: Any) -> Node:
        return call(jnp.subtract, self, other)

    def __mul__(self, other: Any) -> Node:
        return call(jnp.multiply, self, other)

    def __truediv__(self, other: Any) -> Node:
        return call(jnp.divide, self, other)

    def __neg__(self) -> Node:
        return call(jnp.negative, self)


Rule = Callable[[Node, Sequence[Any]], Any]


def variable(like: Any, name: str = "") -> Node:
    """A new free input with the shape and dtype of a node, an array or a `ShapeDtypeStruct`."""
    aval = like.aval if isinstance(like, Node) else like
    aval = aval if isinstance(aval, jax.core.AbstractValue) else jax.typeof(aval)
    node = Node("variable", aval, name=name)
    node.variables, node.known, node.literal = frozenset([node]), False, False
    return node


def examples(nodes: Any, leading: tuple[int, ...] = ()) -> Any:
    """The shapes and dtypes of a pytree of nodes, perhaps with more axes in front."""
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct((*leading, *x.shape), x.dtype), nodes)


def constant(value: Any) -> Node:
    """Data: an array, or a tracer of an enclosing transformation."""
    node = Node("constant", jax.typeof(value))
    node.value, node.literal = value, False
    node.known = not isinstance(value, jax.core.Tracer) and isinstance(node.dtype, np.dtype)
    if internals.is_converted(value) and not node.aval.weak_type:
        # While JAX's wrapper of a NumPy array lives, traces of either float width reuse it.
        node.value = np.asarray(value)
    return node


def literal(value: Any, aval: Any) -> Node:
    """A scalar that is part of the code."""
    key = ("literal", aval, np.asarray(value, aval.dtype).tobytes())
    node = _interned.get(key)
    if node is None:
        node = Node("constant", aval)
        node.value, node.signature = value, key
        _interned[key] = node
    return node


def trace(
    function: Callable[..., Any],
    *args: Any,
    effects: list[Node] | None = None,
    fresh: internals.FreshTraces | None = None,
) -> Any:
    """Apply `function` to pytrees of nodes. Leaves that are no nodes are passed as they are.

    Operations with side effects are appended to `effects`, since no output may lead to them.
    Give `fresh` for a function of the user's, which may read anything.
    """
    leaves, tree = jax.tree.flatten(args)
    nodes = [leaf for leaf in leaves if isinstance(leaf, Node)]

    def on_arrays(*arrays: Any) -> Any:
        rest = iter(arrays)
        given = (next(rest) if isinstance(x, Node) else x for x in leaves)
        return function(*jax.tree.unflatten(tree, given))

    avals = [node.aval for node in nodes]
    if fresh:
        closed, shapes = fresh(on_arrays, *avals)
    else:
        closed, shapes = jax.make_jaxpr(on_arrays, return_shape=True)(*avals)
    return jax.tree.unflatten(jax.tree.structure(shapes), _splice(closed, nodes, {}, effects))


def call(function: Callable[..., Any], *args: Any) -> Node:
    """`trace` for a pure function of nodes and hashable values, traced once for each signature."""
    if not all(isinstance(x, Node | int | float | tuple) for x in args):
        return trace(function, *args)
    # 0.0 equals -0.0 and 1 equals 1.0, but their texts differ.
    signature = [(x.aval, "") if isinstance(x, Node) else (x, repr(x)) for x in args]
    # A trace's types hold the mesh of any enclosing `pmap` or `shard_map`.
    setting = jax.config.jax_enable_x64, jax.sharding.get_abstract_mesh()
    closed = _traced_once(function, setting, *signature)
    return _splice(closed, [x for x in args if isinstance(x, Node)], {}, None)[0]


@functools.lru_cache(4096)
def _traced_once(
    function: Callable[..., Any], _setting: Hashable, *signature: tuple[Any, str]
) -> Any:
    def on_arrays(*arrays: Any) -> Any:
        rest = iter(arrays)
        return function(*(x if text else next(rest) for x, text in signature))

    return jax.make_jaxpr(on_arrays)(*(aval for aval, text in signature if not text))


def evaluate(outputs: Any, env: Mapping[Node, Any], rule: Rule | None = None) -> Any:
    """Compute a pytree of nodes with JAX. `env` gives the variables, and may override any node.

    `rule` runs each operation in place of `bind`.
    """
    values, run = dict(env), rule or bind
    for node in ancestors(outputs, stop=env, is_leaf=has_value):
        if node in values:
            continue
        if node.value is not None:
            # JAX would embed a scalar in the code, where other data could not replace it.
            hide = node.known and not node.literal and not node.shape
            values[node] = lax.reshape(np.reshape(node.value, 1), ()) if hide else node.value
        elif node.op == "variable":
            raise KeyError(f"No value was given for {node}.")
        else:
            values[node] = run(node, [values[source] for source in node.inputs])
    return jax.tree.map(values.__getitem__, outputs)


def bind(node: Node, arrays: Sequence[Any], **changed: Any) -> Any:
    """Run a node's own operation on arrays, perhaps with some of its parameters changed."""
    if node.op == "item":
        return arrays[0][node.params["index"]]
    if node.op == "lgamma":
        return lgamma(*arrays)
    if node.op == "pow" and (root := _ROOTS.get(_number(node.inputs[1]))):
        return root(arrays[0])
    if node.primitive is None:
        return node.params["function"](*arrays)
    return node.primitive.bind(*arrays, **node.primitive.get_bind_params(node.params | changed))


def _number(node: Node) -> Any:
    return float(node.value) if node.literal and node.op == "constant" else None


def has_value(node: Node) -> bool:
    return node.value is not None


def ancestors(
    outputs: Any, stop: Container[Node] = (), is_leaf: Callable[[Node], bool] | None = None
) -> list[Node]:
    """The nodes that a pytree of nodes needs, inputs first.

    Nodes that are in `stop` or that satisfy `is_leaf` are listed, but not looked behind.
    """
    order: list[Node] = []
    seen: set[Node] = set()
    stack = [(node, False) for node in reversed(jax.tree.leaves(outputs))]
    while stack:
        node, ready = stack.pop()
        if ready:
            order.append(node)
        elif node not in seen:
            seen.add(node)
            stack.append((node, True))
            if node not in stop and not (is_leaf and is_leaf(node)):
                stack.extend((source, False) for source in reversed(node.inputs))
    return order


def frontier(outputs: Any, is_wanted: Callable[[Node], bool]) -> list[Node]:
    """The first wanted nodes on the ways back from a pytree of nodes."""
    return list(filter(is_wanted, ancestors(outputs, is_leaf=is_wanted)))


def paired(variables: Any, arrays: Any) -> dict[Node, Any]:
    """The environment in which a pytree of variables has the leaves of another for its values."""
    return dict(zip(jax.tree.leaves(variables), jax.tree.leaves(arrays), strict=True))


def is_concrete(outputs: Any) -> bool:
    """Whether no tracer is among the data of a pytree of nodes."""
    leaves = ancestors(outputs, is_leaf=lambda node: node.known)
    return all(node.known for node in leaves if node.op == "constant")


def replace(
    outputs: Any, substitutes: Mapping[Node, Node], rule: Callable[[Node], Node] | None = None
) -> Any:
    """Rebuild a pytree of nodes with some nodes swapped, and `rule` applied to all the others."""
    new = dict(substitutes)
    for node in ancestors(outputs, stop=substitutes):
        if node not in new:
            rebuilt = with_inputs(node, [new[source] for source in node.inputs])
            new[node] = rule(rebuilt) if rule else rebuilt
    return jax.tree.map(new.__getitem__, outputs)


def with_inputs(node: Node, inputs: Sequence[Node], aval: Any = None) -> Node:
    """The same operation on other inputs; give `aval` if that changes the result's type."""
    if tuple(inputs) == node.inputs:
        return node
    aval = node.aval if aval is None else aval
    return _operation(node.op, node.primitive, node.params, node.signature, inputs, aval)


def atom(op: str, function: Callable[..., Any], source: Node, shape: Any = None) -> Node:
    """`function` of one node as a single operation called `op`, which analyses can recognise."""
    aval = source.aval.update(shape=source.shape if shape is None else shape, weak_type=False)
    return _operation(op, None, {"function": function}, op, [source], aval)


def opaque(op: str, function: Callable[..., Any], inputs: Sequence[Node]) -> Node:
    """A real scalar function of some nodes as one operation, about which nothing is proved."""
    aval = call(jnp.zeros, ()).aval
    return _operation(op, None, {"function": function}, (op, function), inputs, aval)


def match(function: Callable[..., Any], node: Node) -> Node | None:
    """The node `x` of the same type for which `node` is `function(x)`, if there is one."""
    argument = variable(node)
    found: dict[Node, Node] = {}
    pairs = [(call(function, argument), node)]
    while pairs:
        pattern, candidate = pairs.pop()
        if pattern in found:
            if found[pattern] is not candidate:
                return None
            continue
        found[pattern] = candidate
        if pattern is argument:
            continue
        if pattern.signature != candidate.signature or len(pattern.inputs) != len(candidate.inputs):
            return None
        if pattern.op == "constant" and not (
            candidate.known and np.array_equal(pattern.value, candidate.value)
        ):
            return None
        pairs.extend(zip(pattern.inputs, candidate.inputs, strict=True))
    source = found.get(argument)
    return source if source is not None and source.shape == node.shape else None


def results(node: Node) -> list[Node]:
    """The separate results of an operation that has several."""
    return [
        _operation("item", None, {"index": index}, ("item", index), [node], aval)
        for index, aval in enumerate(node.aval)
    ]


def bodies(node: Node) -> list[tuple[list[Node], list[Node]]]:
    """The variables and results of a while loop's test and step, of each branch, or of a call."""
    names = [x for x in ("cond_jaxpr", "body_jaxpr", "jaxpr", "call_jaxpr") if x in node.params]
    found = []
    for closed in node.params.get("branches") or [node.params[name] for name in names]:
        inputs = [variable(aval) for aval in closed.in_avals]
        found.append((inputs, _splice(closed, inputs, {}, None)))
    return found


def scan_counts(node: Node) -> tuple[int, int]:
    """How many of a scan's inputs are constants, and how many after them are carried."""
    if "num_carry" in node.params:
        return node.params["num_consts"], node.params["num_carry"]
    fixed, carried, _ = (len(part) for part in node.params["ft_in"].unpack())
    return fixed, carried


def scan_body(node: Node) -> tuple[list[list[Node]], list[list[Node]]]:
    """A scan's body: variables for (constants, carry, slices), and its (carry, outputs)."""
    (fixed, carried), ((inputs, outputs),) = scan_counts(node), bodies(node)
    parts = [inputs[:fixed], inputs[fixed : fixed + carried], inputs[fixed + carried :]]
    return parts, [outputs[:carried], outputs[carried:]]


def contains(node: Node, ops: Container[str]) -> bool:
    """Whether a node's operation, or one in the body of its loop or branch, is among `ops`."""
    return node.op in ops or any(eqn.primitive.name in ops for eqn in _within(node.params))


def while_depth(node: Node) -> int:
    """How deeply while loops are nested in a node, its own operation included."""

    def depth(op: str, params: Mapping[str, Any]) -> int:
        eqns = (eqn for body in core.jaxprs_in_params(params) for eqn in body.eqns)
        return (op == "while") + max((depth(e.primitive.name, e.params) for e in eqns), default=0)

    return depth(node.op, node.params)


def has_body(node: Node) -> bool:
    """Whether a node's operation holds code of its own, which is traced for its types."""
    return any(True for _ in core.jaxprs_in_params(node.params)) or "jaxprs" in node.params


def largest_inner_size(node: Node) -> int:
    """The most elements in any array made inside a node's loop or branches."""
    avals = (var.aval for eqn in _within(node.params) for var in eqn.outvars)
    return max((getattr(aval, "size", 0) for aval in avals), default=0)


def _within(params: Mapping[str, Any]) -> Iterator[core.JaxprEqn]:
    """The equations in an operation's bodies, at any depth."""
    for body in core.jaxprs_in_params(params):
        for eqn in body.eqns:
            yield eqn
            yield from _within(eqn.params)


def _operation(
    op: str, primitive: Any, params: Any, signature: Hashable, inputs: Sequence[Node], aval: Any
) -> Node:
    key = (signature, *map(id, inputs))  # A live node keeps its inputs, and so their ids, alive.
    node = _interned.get(key)
    if node is None:
        node = Node(op, aval, inputs)
        node.primitive, node.params, node.signature = primitive, params, signature
        _interned[key] = node
    return node


def _splice(
    closed: Any, inputs: Sequence[Node], seen: dict[Hashable, Node], effects: list[Node] | None
) -> list[Node]:
    jaxpr, consts = internals.jaxpr_parts(closed)
    env = dict(zip(jaxpr.invars, inputs, strict=True))
    for var, value in zip(jaxpr.constvars, consts, strict=True):
        env[var] = seen.setdefault(_identity(value), constant(value))

    def read(atom: Any) -> Node:
        if not isinstance(atom, core.Literal):
            return env[atom]
        return constant(atom.val) if np.shape(atom.val) else literal(atom.val, atom.aval)

    for eqn in jaxpr.eqns:
        sources = [read(atom) for atom in eqn.invars]
        primitive, avals = eqn.primitive, tuple(var.aval for var in eqn.outvars)
        is_sealed = eqn.params.get("name") in _SEALED or internals.has_users_derivative(eqn)
        if primitive.name in _CALLS and not is_sealed:
            outputs = _splice(_body(eqn), sources, seen, effects)
        elif eqn.params.get("branches_platforms") == (("mosaic",), None):
            # `jnp.diagonal` has a branch for TPU kernels, which would keep chains from a group.
            outputs = _splice(eqn.params["branches"][1], sources[1:], seen, effects)
        elif primitive.name == "device_put" and all(x is None for x in eqn.params["devices"]):
            outputs = sources  # As in `jnp.full` of an array, in JAX 0.10.
        elif expand := internals.expansion(eqn):
            outputs = [trace(expand, *sources)]
        else:
            # Two equal side effects are still two.
            signature = _signature(eqn), len(effects) if eqn.effects and effects else 0
            aval = avals if primitive.multiple_results else avals[0]
            op = operation_name(primitive.name, eqn.params, [*avals, *(x.aval for x in sources)])
            node = _operation(op, primitive, eqn.params, signature, sources, aval)
            if primitive.name == "pvary" or "axis_name" in eqn.params:  # Only under `shard_map`.
                node.known = False
            if eqn.effects:
                node.known = False
                if effects is not None:
                    effects.append(node)
            outputs = results(node) if primitive.multiple_results else [node]
        env.update(zip(eqn.outvars, outputs, strict=True))
    return [read(atom) for atom in jaxpr.outvars]


def _body(eqn: core.JaxprEqn) -> Any:
    return eqn.params["jaxpr" if "jaxpr" in eqn.params else "call_jaxpr"]


def _identity(value: Any) -> Hashable:
    """Equal for two views of the same NumPy memory, as JAX wraps an array anew at each use."""
    if isinstance(value, jax.Array):
        return id(value)
    array = np.asarray(value)
    return array.ctypes.data, array.shape, array.strides, array.dtype


def _signature(eqn: core.JaxprEqn) -> Hashable:
    if eqn.primitive.name in _CALLS:
        return _parameter_key(_body(eqn)), eqn.primitive.name.startswith("custom")
    params = sorted(eqn.params.items())
    return eqn.primitive.name, tuple((name, _parameter_key(value)) for name, value in params)


def _parameter_key(value: Any) -> Hashable:
    if isinstance(value, core.Jaxpr | core.ClosedJaxpr):
        if value not in _jaxpr_keys:
            _jaxpr_keys[value] = _jaxpr_key(value)
        return _jaxpr_keys[value]
    if isinstance(value, tuple | list):
        return tuple(map(_parameter_key, value))
    if isinstance(value, jax.core.Tracer):
        return object()
    if isinstance(value, jax.Array) and not isinstance(value.dtype, np.dtype):
        return _parameter_key(jax.random.key_data(value))
    if isinstance(value, np.ndarray | np.generic | jax.Array | float):
        array = np.asarray(value)
        return array.dtype, array.shape, hashlib.sha1(array.tobytes()).digest()
    return value if isinstance(value, Hashable) else repr(value)


def _jaxpr_key(closed: Any) -> Hashable:
    """Equal for bodies that compute the same thing, their embedded constants included."""
    jaxpr, consts = internals.jaxpr_parts(closed)
    numbers: dict[Any, int] = {}

    def name(atom: Any) -> Hashable:
        if isinstance(atom, core.Literal):
            return atom.aval, np.asarray(atom.val).tobytes()
        return numbers.setdefault(atom, len(numbers))

    head = tuple((name(var), var.aval) for var in (*jaxpr.constvars, *jaxpr.invars))
    body = tuple((_signature(e), *map(name, (*e.invars, *e.outvars))) for e in jaxpr.eqns)
    return Structure((_parameter_key(tuple(consts)), head, body, *map(name, jaxpr.outvars)))


class Structure:
    """A large key that is hashed once."""

    def __init__(self, key: Hashable) -> None:
        self.key, self._hash = key, hash(key)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Structure) and self.key == other.key)
