"""Pools."""

import math
from typing import Any

import numpy as np

from harness.emulator.operations import Array, Pooling, Reduction, Window
from harness.emulator.tape import copy, strided
from harness.emulator.values import Value, limits, wide_enough
from harness.emulator.windows import padded

SHORT_RUN, MANY_RUNS, FEW_TAPS = 32, 32, 64
"""Arithmetic on many short runs of elements is slower than gathering them into long ones first."""


def pool(ifm: Value, operation: Pooling) -> Value:
    _, window, reduction, output = operation
    if window == Window() and (reduction is not Reduction.CHANNEL_SUM or ifm.shape[2] == 1):
        return ifm
    if reduction in (Reduction.MAX, Reduction.MIN):
        return _extreme(ifm, operation)
    total = _sum(ifm, operation)
    if reduction is not Reduction.AVERAGE:
        return total
    rows, columns = (_valid_taps(window, axis, output.shape[axis]) for axis in range(2))
    valid: Array = np.outer(rows.clip(1), columns.clip(1))[..., None]
    return (total * 2 + (total >> 63) + valid) // (valid + valid)


def _extreme(ifm: Value, operation: Pooling) -> Value:
    """Padding is the value of the IFM's type that can't win."""
    lowest, highest = (end - operation.ifm.zero_point for end in limits(operation.ifm.dtype))
    ufunc, fill = (
        (np.maximum, lowest) if operation.reduction is Reduction.MAX else (np.minimum, highest)
    )
    if not operation.window.pads:
        return ifm.viewed(_reduce_windows(ifm, operation, ufunc, 0, ifm.array.dtype))
    dtype, stored = ifm.array.dtype, fill - ifm.offset
    if dtype.kind != "f" and not limits(dtype)[0] <= stored <= limits(dtype)[1]:
        dtype = np.promote_types(wide_enough(stored), dtype)
    array = _reduce_windows(ifm, operation, ufunc, stored, dtype)
    return Value(ifm.tape, array, min(ifm.low, fill), max(ifm.high, fill), ifm.offset)


def _sum(ifm: Value, operation: Pooling) -> Value:
    across = operation.reduction is Reduction.CHANNEL_SUM
    count = math.prod(operation.window.taps) * (ifm.shape[2] if across else 1)
    low, high, offset = min(ifm.low, 0) * count, max(ifm.high, 0) * count, ifm.offset * count
    dtype = wide_enough(low - offset, high - offset, ifm.offset)
    if ifm.array.itemsize == 1 and max(offset - low, high - offset, abs(ifm.offset)) < 1 << 15:
        dtype = np.dtype(np.int16)
    sums = _reduce_windows(ifm, operation, np.add, -ifm.offset, dtype)
    if across:
        sums = ifm.tape.apply(_reduce, sums.shape[:2], dtype, np.add, sums, 2)[..., None]
    return Value(ifm.tape, sums, low, high, offset)


def _valid_taps(window: Window, axis: int, outputs: int) -> Array:
    starts = np.arange(outputs) * window.stride[axis]
    edges = window.before[axis], window.extent(axis, outputs) - window.after[axis]
    first, end = (-((starts - edge) // window.dilation[axis]) for edge in edges)
    counts: Array = end.clip(max=window.taps[axis]) - first.clip(0)
    return counts


def _reduce_windows(ifm: Value, operation: Pooling, ufunc: Any, fill: int, dtype: Any) -> Array:
    """Down the columns, and then along the rows."""
    tape, window, shape = ifm.tape, operation.window, operation.output.shape
    source = tape.cast(padded(ifm, window, shape, fill, dtype, lazily=True), dtype)
    for axis in range(2):
        sizes, strides = list(source.shape), list(source.strides)
        step = strides[axis] * window.dilation[axis]
        sizes[axis], strides[axis] = shape[axis], strides[axis] * window.stride[axis]
        taps = strided(source, (window.taps[axis], *sizes), (step, *strides))
        if 1 < len(taps) <= FEW_TAPS and _is_scattered(taps[0]):
            taps = tape.dense(taps, dtype)
        source = tape.apply(_reduce, sizes, dtype, ufunc, taps, 0) if len(taps) > 1 else taps[0]
    # The padded buffer is shared with later operations, so a view of it won't do.
    shared = window.taps == (1, 1) and window != Window()
    return tape.apply(copy, source.shape, dtype, source) if shared else source


def _is_scattered(array: Array) -> bool:
    run = array.shape[2] * (array.shape[1] if array[0].flags.c_contiguous else 1)
    return run <= SHORT_RUN and array.size >= MANY_RUNS * run and not array.flags.c_contiguous


def _reduce(ufunc: np.ufunc, array: Array, axis: int, out: Array) -> None:
    ufunc.reduce(array, axis, out.dtype, out)
