"""Building an ONNX graph from named values and NumPy constants."""

from __future__ import annotations

import hashlib
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

import numpy as np
import onnx
from numpy.typing import ArrayLike, DTypeLike
from onnx import helper, numpy_helper

Value: TypeAlias = str
Declared: TypeAlias = tuple[DTypeLike, Sequence[int | str]]

# The first with RegexFullMatch. ONNX Runtime has them since 1.17.
_OPSETS, _IR_VERSION = {"": 20, "ai.onnx.ml": 4}, 9


class Graph:
    """Collects nodes. `graph("Add", x, 1.0)` adds one and returns the name of its output.

    Args:
        reserved: Names that no inner value may have.

    Attributes:
        has_one_row: Whether the nodes now being added will see at most one row.
    """

    def __init__(self, reserved: Sequence[str]) -> None:
        self.has_one_row, taken = False, set(reserved)
        self._names = (name for n in itertools.count() if (name := f"_{n}") not in taken)
        self._nodes: list[onnx.NodeProto] = []
        self._constants: dict[tuple[object, ...], onnx.TensorProto] = {}

    def __call__(self, operator: str, *inputs: Value | ArrayLike, **attributes: object) -> Value:
        """Adds a node with one output. Inputs that are not names become constants."""
        return self._add(operator, inputs, [next(self._names)], attributes)[0]

    def split(self, value: Value, parts: int) -> list[Value]:
        """Returns equal parts of a value, along its first axis."""
        names = list(itertools.islice(self._names, parts))
        return self._add("Split", [value], names, {"num_outputs": parts})

    def columns(self, joined: Value, count: int, rows: Value) -> list[Value]:
        """Undoes the `join` of `(rows,)` values. Unlike `split`, it allows for no rows."""
        names = list(itertools.islice(self._names, count))
        return self._add("Split", [joined, self("Expand", rows, [count])], names, {})

    def join(self, values: Sequence[Value]) -> Value:
        """Concatenates along the first axis."""
        return self("Concat", *values, axis=0) if values[1:] else values[0]

    def cast(self, value: Value, dtype: DTypeLike) -> Value:
        """Returns the value in that dtype."""
        return self("Cast", value, to=_type_code(dtype))

    def take(self, table: np.ndarray, index: Value) -> Value:
        """Returns `table.ravel()[index]`."""
        if self.has_one_row:
            return self("Gather", table.ravel(), index)
        # This takes more nodes, but a fifth of the time for each number.
        flat = self("GatherElements", table.ravel(), self("Reshape", index, [-1]))
        return self("Reshape", flat, self("Shape", index))

    def by_rows(self, rows: Value, one: Callable[[], Value], many: Callable[[], Value]) -> Value:
        """Returns the value of one function for up to one row, and of another for more."""

        def alone() -> Value:
            self.has_one_row = True
            value, self.has_one_row = one(), False
            return value

        return self.choose(self("LessOrEqual", rows, 1), alone, many)

    def choose(
        self, condition: Value, then: Callable[[], Value], other: Callable[[], Value]
    ) -> Value:
        """Returns the value of one of two functions. Only its nodes are run."""
        return self("If", condition, then_branch=self._body(then), else_branch=self._body(other))

    def stack(self, function: Callable[[Value], Value], count: Value) -> Value:
        """Stacks the values of a function for each number below `count`."""
        number, going = itertools.islice(self._names, 2)
        inputs = [_declare(number, np.int64, []), _declare(going, bool, [])]
        body = self._body(lambda: going, lambda: function(number), inputs=inputs)
        return self("Loop", self("Squeeze", count), "", body=body)

    def model(
        self, inputs: Mapping[str, Declared], outputs: Mapping[str, tuple[Value, Declared]]
    ) -> onnx.ModelProto:
        """Returns the model with those inputs and outputs, by name."""
        for name, (value, _) in outputs.items():
            self._add("Identity", [value], [name], {})
        given = [_declare(name, *declared) for name, declared in inputs.items()]
        made = [_declare(name, *declared) for name, (_, declared) in outputs.items()]
        return helper.make_model(
            helper.make_graph(self._nodes, "lattice", given, made, list(self._constants.values())),
            opset_imports=[helper.make_opsetid(*opset) for opset in _OPSETS.items()],
            ir_version=_IR_VERSION,
            producer_name="tf_energy",
        )

    def _add(
        self,
        operator: str,
        inputs: Sequence[Value | ArrayLike],
        outputs: list[Value],
        attributes: Mapping[str, object],
    ) -> list[Value]:
        names = [each if isinstance(each, str) else self._constant(each) for each in inputs]
        domain = "ai.onnx.ml" if operator == "LabelEncoder" else ""
        node = helper.make_node(operator, names, outputs, domain=domain)
        node.attribute.extend(helper.make_attribute(*pair) for pair in attributes.items())
        self._nodes.append(node)
        return outputs

    def _constant(self, values: ArrayLike) -> Value:
        array = np.asarray(values)
        content = repr(array.tolist()).encode() if array.dtype == object else array.tobytes()
        key = array.dtype, array.shape, hashlib.sha256(content).digest()
        if key not in self._constants:
            self._constants[key] = numpy_helper.from_array(array, next(self._names))
        return self._constants[key].name

    def _body(
        self, *functions: Callable[[], Value], inputs: Sequence[onnx.ValueInfoProto] = ()
    ) -> onnx.GraphProto:
        # A body has its own constants: those of the outer graph are passed in on every call.
        outer, self._nodes, self._constants = (self._nodes, self._constants), [], {}
        names = [self("Identity", function()) for function in functions]
        outputs = [helper.make_empty_tensor_value_info(name) for name in names]
        body = helper.make_graph(
            self._nodes, names[0], inputs, outputs, [*self._constants.values()]
        )
        self._nodes, self._constants = outer
        return body


def _declare(name: str, dtype: DTypeLike, shape: Sequence[int | str]) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, _type_code(dtype), shape)


def _type_code(dtype: DTypeLike) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
