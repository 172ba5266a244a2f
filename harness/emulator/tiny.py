"""Products so small that their time is the count of NumPy calls.

The scale goes into float64 weights. Layers of one pixel that read the same input become one, as the
gates of an LSTM do. So do those that read the rows of one tensor, as its time steps do.
"""

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import numpy as np

from harness.emulator.operations import Array, Scale
from harness.emulator.requantize import FloatScale
from harness.emulator.tape import Tape, address, strided
from harness.emulator.values import FLOAT64, SAFE_IN_FLOAT32, Value

MOST_MACS = 40_000
FETCH_PIXELS = 8
"""Fetching a weight takes about as long as using it this many times."""
MOST_CHANNELS = 256
"""In layers that have become one."""


@dataclass(frozen=True, eq=False)
class Tiny:
    """A layer whose weights have been multiplied by its scale."""

    weights: Array
    scale: FloatScale
    """Its slope is 1."""


def as_tiny(
    weights: Array, pixels: int, scale: Scale, reach: Array, floats: FloatScale
) -> Tiny | None:
    """Only if float64 holds every partial sum times its channel's multiplier."""
    if (
        weights.size * (pixels + FETCH_PIXELS) > MOST_MACS
        or max(-floats.low, floats.high) > SAFE_IN_FLOAT32
        or (reach.astype(float) * scale.multiplier).max() >= 2.0**53
    ):
        return None
    unit = np.ones_like(floats.slope)
    return Tiny(weights * floats.slope[..., None, None], floats._replace(slope=unit))


@dataclass(eq=False)
class Family:
    """Layers that read one pixel, and whose results lie side by side."""

    source: Array
    out: Array
    members: list[Tiny] = field(default_factory=list)
    used: int = 0
    """How many of the channels in `out` the members have taken."""


class Families:
    """A family's product is recorded once all its members are known, but runs at the first.

    That is safe because a variable never changes after the operation that makes it.
    """

    def __init__(self, tape: Tape) -> None:
        self._tape = tape
        self._latest: dict[Hashable, Family] = {}
        self._all: list[Family] = []
        self._results: dict[Family, Array] = {}
        """Each family's row of the one product that serves its whole series."""
        self._joined: dict[tuple[Tiny, ...], Tiny] = {}

    def product(self, source: Array, layer: Tiny, dtype: Any) -> Value:
        scale, depth = layer.scale, len(layer.weights)
        pixel = id(source.base), address(source), _layout(source)
        key = pixel, dtype, scale.second_slope is None, scale.low, scale.high, scale.offset
        family = self._latest.get(key)
        if not family or family.used + depth > len(family.out):
            out = self._tape.new([max(MOST_CHANNELS, depth)], dtype)
            family = self._latest[key] = Family(source, out)
            self._all.append(family)
            self._tape.defer(partial(self._record, family))
        family.members.append(layer)
        family.used += depth
        out = family.out[None, None, family.used - depth : family.used]
        return Value(self._tape, out, scale.low, scale.high, scale.offset)

    def _record(self, family: Family) -> None:
        out = family.out[: family.used]
        if not (series := self._series.get(family)):
            self._multiply(family.source[0], family, out)
            return
        if family not in self._results:
            first, second = series[0].source, series[1].source
            strides = address(second) - address(first), first.strides[2]
            results = self._tape.new((len(series), family.used), out.dtype)
            self._multiply(strided(first, (len(series), first.size), strides), family, results)
            self._results |= zip(series, results, strict=True)
        self._tape.copy(self._results[family], out)

    @cached_property
    def _series(self) -> dict[Family, list[Family]]:
        """For each family, all that apply the same layers to evenly spaced pixels of a tensor."""
        groups: dict[Hashable, list[Family]] = defaultdict(list)
        for family in self._all:
            source = family.source
            if self._tape.is_variable(source):
                key = id(source.base), _layout(source), family.out.dtype, *family.members
                groups[key].append(family)
        found: dict[Family, list[Family]] = {}
        for group in groups.values():
            group.sort(key=lambda family: address(family.source))
            if len(set(np.diff([address(family.source) for family in group]))) == 1:
                found |= dict.fromkeys(group, group)
        return found

    def _multiply(self, rows: Array, family: Family, out: Array) -> None:
        tape, layer = self._tape, self._join(tuple(family.members))
        sums = tape.new((len(rows), family.used), FLOAT64)
        tape.call(np.ndarray.dot, tape.dense(rows, FLOAT64), layer.weights, sums)
        layer.scale.record(tape, sums, out)

    def _join(self, members: tuple[Tiny, ...]) -> Tiny:
        """With its weights as a matrix that has a column for each channel."""
        if members not in self._joined:
            matrix = np.vstack([each.weights[:, 0, 0] for each in members]).T.copy()
            scale = FloatScale.joined([each.scale for each in members])
            self._joined[members] = Tiny(self._tape.kept(matrix, matrix.shape, FLOAT64), scale)
        return self._joined[members]


def _layout(array: Array) -> Hashable:
    return array.dtype, array.shape, array.strides
