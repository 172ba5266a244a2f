"""The U85's element-wise operations."""

from collections.abc import Callable
from functools import partial

import numpy as np

from harness.emulator.operations import Array, Elementwise, Operand, Operator, Scale
from harness.emulator.stream import OPERATORS, Registers, choose, signed
from harness.emulator.u85 import kernels
from harness.emulator.u85.maps import element_type, feature_map
from harness.emulator.u85.output import output, scale
from harness.npu.accelerators import bits

MODES: dict[int, Operator | Callable[..., Array]] = {
    **OPERATORS,
    10: kernels.shift_right_logical,
    11: kernels.divide_towards_zero,
    16: partial(kernels.compare, np.equal),
    17: partial(kernels.compare, np.not_equal),
    18: partial(kernels.compare, np.greater_equal),
    19: partial(kernels.compare, np.greater),
    33: np.bitwise_and,
    34: np.bitwise_or,
    35: np.bitwise_xor,
    36: np.invert,
    42: kernels.and_not,
}
UNARY = (Operator.ABS, Operator.CLZ, np.invert)
SCALAR = 8
"""The broadcast mode that takes the operand from the SCALAR register."""


def elementwise(registers: Registers, mode: int) -> Elementwise:
    operator = choose(MODES, bits(mode, 0, 6), "the element-wise mode")
    first, result = _operand(registers, "IFM"), output(registers)
    if operator is Operator.LEAKY_RELU:
        return Elementwise(
            operator, (first, first._replace(scale=scale(registers, "IFM2"))), result
        )
    if operator in UNARY:
        return Elementwise(operator, (first,), result)
    width = 8 * element_type(registers, "IFM").itemsize
    if operator is Operator.MUL and width == 32:  # Its product is only shifted.
        result = result._replace(scale=result.scale._replace(multiplier=1))
    if operator is kernels.shift_right_logical:
        operator = partial(kernels.shift_right_logical, width)
        result = result._replace(wraps=True)
    return Elementwise(
        operator, (first, _operand(registers, "IFM2")), result, result.scale.rounding
    )


def _operand(registers: Registers, name: str) -> Operand:
    mode, dtype = bits(registers[f"{name}_BROADCAST"], 0, 4), element_type(registers, name)
    # Only 8 and 16 bits are scaled. Vela 4 leaves a scale on the partial sums of a large MEAN.
    factor = scale(registers, name) if dtype.itemsize <= 2 else Scale()
    if mode & SCALAR:
        zero_point = registers.value(f"{name}_ZERO_POINT", dtype)
        return Operand(signed(registers["SCALAR"], 32) - zero_point, factor)
    shape = registers.broadcast_shape(f"{name}_BROADCAST")
    return Operand(feature_map(registers, name, shape), factor)
