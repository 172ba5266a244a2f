"""The padding and the sliding windows that convolutions and pools share."""

from typing import Any

import numpy as np

from harness.emulator.operations import Array, Shape, Upscale, Window
from harness.emulator.tape import strided
from harness.emulator.values import Value


def padded(ifm: Value, window: Window, shape: Shape, fill: int, dtype: Any, lazily: bool) -> Array:
    """The IFM's array, upscaled and padded. `lazily` allows any type and strides."""
    tape = ifm.tape
    if window.before == window.after == (0, 0) and window.upscale is Upscale.NONE:
        overlaps = window.taps != (1, 1) and shape[:2] != (1, 1)
        return ifm.array if lazily and not overlaps else tape.dense(ifm.array, dtype)
    extents = [window.extent(axis, shape[axis]) for axis in range(2)]
    use = window.before, window.after, window.upscale
    out = tape.kept(np.array(fill), (*extents, ifm.shape[2]), dtype, use)
    rows, columns = (
        slice(window.before[axis], max(extents[axis] - window.after[axis], 0)) for axis in range(2)
    )
    inside = out[rows, columns]
    targets = {
        Upscale.NONE: [inside],
        Upscale.ZEROS: [inside[::2, ::2]],
        Upscale.NEAREST: [inside[y::2, x::2] for y in range(2) for x in range(2)],
    }
    for target in targets[window.upscale]:
        if target.size:
            tape.copy(ifm.array[: target.shape[0], : target.shape[1]], target)
    return out


def patches(source: Array, window: Window, shape: Shape) -> Array:
    """Indexed by the tap's y and x, the output's y and x, and the channel."""
    row, column, channel = source.strides
    (tap_y, tap_x), (step_y, step_x) = window.dilation, window.stride
    return strided(
        source,
        (*window.taps, *shape[:2], source.shape[2]),
        (row * tap_y, column * tap_x, row * step_y, column * step_x, channel),
    )
