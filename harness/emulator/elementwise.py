"""Elementwise operations."""

import operator
from collections.abc import Callable, Mapping

import numpy as np

from harness.emulator.operations import Array, Elementwise, FeatureMap, Operand, Operator
from harness.emulator.scaling import HUGE, scaled, shift_right, whole_factor
from harness.emulator.stage import Stage
from harness.emulator.tabulating import Tabulator
from harness.emulator.values import Value, computed

Inputs = Mapping[FeatureMap | int, Value]


def elementwise(tables: Tabulator, operation: Elementwise, inputs: Inputs, stage: Stage) -> Value:
    """On 8-bit data the whole operation becomes one table, and on 16-bit data its stage may."""
    sources = list(inputs)
    operands = tuple((sources.index(source), scale) for source, scale in operation.operands)
    name = operation.operator, operands, operation.rounding

    def operate(*values: Value) -> Value:
        return _operate(operation, dict(zip(sources, values, strict=True)))

    if whole := tables.finish(stage, name, operate, list(inputs.values())):
        return whole
    if factor := _shared_factor(operation):
        # It can join the stage's multiplier, which keeps the sum narrow.
        operation = operation._replace(
            operands=tuple(Operand(source) for source, _ in operation.operands)
        )
        scale = stage.scale._replace(multiplier=stage.scale.multiplier * factor)
        stage = stage._replace(scale=scale)
    return tables.activate(stage, _operate(operation, inputs))


def _shared_factor(operation: Elementwise) -> int | None:
    """What both operands of a sum are multiplied by, if nothing else is done to them."""
    if operation.operator not in (Operator.ADD, Operator.SUB) or operation.output.channels:
        return None
    first, second = (whole_factor(scale) for _, scale in operation.operands)
    return first if first == second else None


def _operate(operation: Elementwise, inputs: Inputs) -> Value:
    operands = [scaled(inputs[source], scale) for source, scale in operation.operands]
    if not isinstance(operation.operator, Operator):
        shape = np.broadcast_shapes(*(each.shape for each in operands))
        return computed(operation.operator, operands, shape)
    if operation.operator is Operator.SHR:
        shifted: Value = shift_right(operands[0], operands[1].clip(0, 63), operation.rounding)
        return shifted
    return OPERATORS[operation.operator](*operands)


def _leading_zeros(value: Value) -> Value:
    counts = computed(_count_leading_zeros, [value], value.shape)
    return Value(value.tape, counts.array, 0, 32)


def _count_leading_zeros(array: Array) -> Array:
    counts: Array = 32 - np.frexp(array & 0xFFFF_FFFF)[1]
    return counts


OPERATORS: dict[Operator, Callable[..., Value]] = {
    Operator.MUL: operator.mul,
    Operator.ADD: operator.add,
    Operator.SUB: operator.sub,
    Operator.MIN: Value.minimum,
    Operator.MAX: Value.maximum,
    Operator.LEAKY_RELU: lambda first, second: first.clip(0, HUGE) + second.clip(-HUGE, 0),
    Operator.ABS: abs,
    Operator.CLZ: _leading_zeros,
    Operator.SHL: lambda first, second: first << second.clip(0, 31),
}
