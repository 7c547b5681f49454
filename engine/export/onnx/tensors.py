"""A lazy graph of ONNX operators, and its serialisation. Only what an output depends on is written."""

from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from onnx import AttributeProto, ModelProto, TensorProto, ValueInfoProto, helper, numpy_helper

from engine.export.graph.nodes import sort_nodes_topologically

# Text has no NaN. Levels are trimmed, so none is equal to this.
MISSING_TEXT = " missing"

_ML_DOMAIN, _ML_OPERATORS = "ai.onnx.ml", ("LabelEncoder", "TreeEnsemble")
# The oldest versions that have the string operators and double-precision trees.
_OPSETS = (helper.make_opsetid("", 20), helper.make_opsetid(_ML_DOMAIN, 5))
_IR_VERSION = 10
_ARITHMETIC_OPERATORS = ("Add", "Sub", "Mul", "Div")


@dataclass(frozen=True, eq=False)
class Tensor:
    """The first output of the ONNX `operator`, or a graph input or constant if `operator` is None.

    A column has the shape [N], or [1] if it is constant. Numbers are doubles.
    """

    operator: str | None
    arguments: tuple[Tensor, ...] = ()
    attributes: Mapping[str, Any] = field(default_factory=dict)
    is_text: bool = False
    input_name: str | None = None
    constant: Any = None  # an array
    is_constant: bool = False  # whether it depends on no graph input

    def __add__(self, operand: Any) -> Tensor:
        """Build the ONNX Add of this tensor and `operand`."""
        return apply_operator("Add", self, operand)

    def __sub__(self, operand: Any) -> Tensor:
        """Build the ONNX Sub of `operand` from this tensor."""
        return apply_operator("Sub", self, operand)

    def __mul__(self, operand: Any) -> Tensor:
        """Build the ONNX Mul of this tensor and `operand`."""
        return apply_operator("Mul", self, operand)

    def __truediv__(self, operand: Any) -> Tensor:
        """Build the ONNX Div of this tensor by `operand`."""
        return apply_operator("Div", self, operand)

    def __floordiv__(self, operand: Any) -> Tensor:
        """Build the floor of this tensor divided by `operand`, as doubles."""
        return apply_operator("Floor", self / operand)

    def __and__(self, operand: Tensor) -> Tensor:
        """Build the ONNX And of this boolean tensor and `operand`."""
        return apply_operator("And", self, operand)

    def __or__(self, operand: Tensor) -> Tensor:
        """Build the ONNX Or of this boolean tensor and `operand`."""
        return apply_operator("Or", self, operand)

    def __invert__(self) -> Tensor:
        """Build the ONNX Not of this boolean tensor."""
        return apply_operator("Not", self)


def wrap_constant(value: Any) -> Tensor:
    """Return `value` as a tensor. An array's dtype is preserved; a Python number becomes a double."""
    if isinstance(value, Tensor):
        return value
    is_text = isinstance(value, str)
    values = value if isinstance(value, np.ndarray) else np.array([value], object if is_text else np.float64)
    return Tensor(None, is_text=is_text, constant=values, is_constant=True)


def apply_operator(operator: str, *arguments: Any, is_text: bool = False, **attributes: Any) -> Tensor:
    """Build the ONNX `operator` with `attributes` on `arguments`, which may be constants.

    `is_text` is whether the result is a string tensor.
    """
    tensors = tuple(map(wrap_constant, arguments))
    if operator in _ARITHMETIC_OPERATORS:
        tensors = (
            _broadcast_near_neutral_constant(tensors[0], tensors[1]),
            _broadcast_near_neutral_constant(tensors[1], tensors[0]),
        )
    return Tensor(
        operator, tensors, attributes, is_text, is_constant=all(tensor.is_constant for tensor in tensors)
    )


def _broadcast_near_neutral_constant(operand: Tensor, second_operand: Tensor) -> Tensor:
    """Return `operand`, broadcast to the shape of `second_operand` if it may be a constant near 0 or 1.

    onnxruntime's optimiser removes an operation whose constant is neutral after rounding to float32, such as
    a multiplication by 1.00000004. A broadcast constant prevents that optimisation.
    """
    if not operand.is_constant:
        return operand
    if operand.constant is not None:
        value = operand.constant.item()
        if not (0 < abs(value) < 1e-37 or 0 < abs(value - 1) < 1e-6):
            return operand
    return apply_operator("Expand", operand, apply_operator("Shape", second_operand))


def select_where(condition: Tensor, true_value: Any, false_value: Any) -> Tensor:
    """Build `true_value` where the boolean `condition` is true, and `false_value` elsewhere."""
    true_tensor = wrap_constant(true_value)
    return apply_operator("Where", condition, true_tensor, false_value, is_text=true_tensor.is_text)


def is_missing(value: Tensor) -> Tensor:
    """Build a boolean tensor that is true where `value` is NaN or `MISSING_TEXT`."""
    return apply_operator("Equal", value, MISSING_TEXT) if value.is_text else apply_operator("IsNaN", value)


def map_values(key: Tensor, table: Mapping[Any, Any], default: float | str) -> Tensor:
    """Build a tensor that maps `key` through `table`, with `default` for an absent key.

    The result is text if `default` is a string, and a double otherwise.
    """
    is_text = isinstance(default, str)
    if not table:
        return wrap_constant(default)
    value_type = object if is_text else np.float64
    return apply_operator(
        "LabelEncoder",
        key,
        is_text=is_text,
        keys_tensor=np.array(list(table), object if key.is_text else np.float64),
        values_tensor=np.array(list(table.values()), value_type),
        default_tensor=np.array([default], value_type),
    )


def is_member(value: Tensor, members: Sequence[float | str]) -> Tensor:
    """Build a boolean tensor that is true where `value` is one of `members`."""
    return apply_operator("Equal", map_values(value, dict.fromkeys(members, 1.0), 0.0), 1.0)


def gather_entries(table: Tensor, index: Tensor) -> Tensor:
    """Build the entries of the one-dimensional `table` at `index`, whose values are integers."""
    return apply_operator("Gather", table, cast_to_index(index))


def cast_to_index(value: Tensor) -> Tensor:
    """Build a Cast of `value` to 64-bit integers."""
    return apply_operator("Cast", value, to=TensorProto.INT64)


def add_column_axis(value: Tensor) -> Tensor:
    """Build an Unsqueeze of `value` from the shape [N] to [N, 1]."""
    return apply_operator("Unsqueeze", value, np.array([1]))


def stack_columns(columns: Sequence[Tensor], row_shape: Tensor) -> Tensor:
    """Build an ONNX matrix of shape [N, len(columns)] from `columns`, broadcast to `row_shape`, [N]."""
    expanded_columns = (add_column_axis(apply_operator("Expand", column, row_shape)) for column in columns)
    return apply_operator("Concat", *expanded_columns, axis=1)


def build_model(inputs: Sequence[Tensor], outputs: Mapping[str, tuple[Tensor, Sequence[int]]]) -> ModelProto:
    """Build the ONNX model that computes `outputs` from the graph `inputs`.

    `outputs` maps each name to its tensor and its dimensions after the row dimension N.
    """
    external_names = [*(str(tensor.input_name) for tensor in inputs), *outputs]
    prefix = "_"
    while any(name.startswith(prefix) for name in external_names):
        prefix += "_"
    graph = helper.make_graph(
        [],
        "fitwell",
        [_declare_tensor(str(tensor.input_name), tensor) for tensor in inputs],
        [_declare_tensor(name, *output) for name, output in outputs.items()],
    )
    # The nodes are added in place, because each helper copies its arguments.
    model = helper.make_model(graph, opset_imports=_OPSETS, ir_version=_IR_VERSION, producer_name="fitwell")
    name_by_tensor = {tensor: name for name, (tensor, _) in outputs.items()}
    for index, tensor in enumerate(sort_nodes_topologically(list(name_by_tensor))):
        name = name_by_tensor.setdefault(tensor, tensor.input_name or f"{prefix}{index}")
        if tensor.operator:
            node = model.graph.node.add(
                op_type=tensor.operator,
                domain=_ML_DOMAIN if tensor.operator in _ML_OPERATORS else None,
                input=[name_by_tensor[argument] for argument in tensor.arguments],
                output=[name, f"{name}_lengths"] if tensor.operator == "StringSplit" else [name],
            )
            node.attribute.extend(_build_attribute(*attribute) for attribute in tensor.attributes.items())
        elif tensor.input_name is None:
            model.graph.initializer.append(numpy_helper.from_array(tensor.constant, name))
    return model


def _declare_tensor(name: str, tensor: Tensor, dimensions: Sequence[int] = ()) -> ValueInfoProto:
    """Return the declaration of `tensor` under `name`, with the shape [N, *dimensions]."""
    element_type = TensorProto.STRING if tensor.is_text else TensorProto.DOUBLE
    return helper.make_tensor_value_info(name, element_type, ["N", *dimensions])


def _build_attribute(name: str, value: Any) -> AttributeProto:
    """Build the ONNX node attribute `name`.

    A NumPy `value` becomes a tensor, and an `array.array` becomes a list of integers.
    """
    if isinstance(value, array):  # `make_attribute` would check the type of each element, which is slow
        return AttributeProto(name=name, type=AttributeProto.INTS, ints=value.tolist())
    return helper.make_attribute(
        name, numpy_helper.from_array(value) if isinstance(value, np.ndarray) else value
    )
