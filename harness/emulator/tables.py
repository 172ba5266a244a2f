"""Activations, each as its result for every input from the lowest up."""

from collections.abc import Callable
from functools import cache

import numpy as np

from harness.emulator.operations import Array

SEGMENT_BITS = 7
"""A 16-bit input picks one of 512 segments, and its low bits say how far along it to go."""

SIGMOID_FIRST, TANH_FIRST = -(1 << 17), -(1 << 16)
# The built-in functions interpolate 65536 * sigmoid(i / 24), as TFLite's 16-bit kernels do.
# These entries are one above that, to offset the error of interpolating a concave curve.
RAISED_ENTRIES = [
    *(4, 8, 12, 14, 15, 16, 17, 19, 20, 21, 22, 25, 27, 28, 29, 30, 31, 33, 34, 35, 37, 39),
    *(40, 41, 43, 44, 45, 46, 49, 50, 54, 62, 63, 64, 66, 82, 86, 93, 100, 103, 112, 116, 135, 255),
]


def plain(dtype: str, data: bytes) -> Array:
    return np.frombuffer(data, dtype)


def unrounded(data: bytes, fraction_bits: int = SEGMENT_BITS) -> Array:
    """Every point on the lines that pairs of a 16-bit base and slope give, with its fraction."""
    base, slope = np.frombuffer(data, "<i2").astype(np.int32).reshape(-1, 2).T[..., None]
    return np.ravel((base << fraction_bits) + slope * np.arange(1 << fraction_bits, dtype=np.int32))


def interpolated(data: bytes) -> Array:
    rounded = unrounded(data) + (1 << SEGMENT_BITS - 1) >> SEGMENT_BITS
    return np.asarray(rounded.clip(-32768, 32767), np.int16)


@cache
def sigmoid() -> Array:
    rising = _half_curve(9, saturated=0x7FFF << 10)
    return _mirrored(rising + 512 >> 10, (1 << 25) - rising + 511 >> 10)


@cache
def tanh() -> Array:
    rising = _half_curve(8, saturated=0xFFFF << 8) - (1 << 23)
    return _mirrored(rising + 128 >> 8, 127 - rising >> 8)


def clamped(curve: Callable[[], Array], low: int, high: int) -> Array:
    return curve().clip(low, high)


def _half_curve(fraction_bits: int, saturated: int) -> Array:
    """For inputs from zero up."""
    points = np.rint(65536 / (1 + np.exp(-np.arange(256) / 24))).astype(np.int32)
    points[RAISED_ENTRIES] += 1
    fractions = np.arange(1 << fraction_bits, dtype=np.int32)
    curve = (points[:-1, None] << fraction_bits) + np.diff(points)[:, None] * fractions
    return np.append(curve, np.full(len(fractions) + 1, saturated, np.int32))


def _mirrored(positive: Array, negative: Array) -> Array:
    return np.concatenate([negative[:0:-1], positive[:-1]]).astype(np.int16)
