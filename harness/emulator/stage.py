"""The output stage that every operation ends with."""

from typing import NamedTuple

from harness.emulator.operations import Output, Scale
from harness.emulator.scaling import scaled
from harness.emulator.values import INT64, Value, limits


class Stage(NamedTuple):
    """An Output, with the constants that it names fetched from memory."""

    output: Output
    scale: Scale
    table: Value | None

    @property
    def key(self) -> object:
        """Equal for stages with one scale for all channels that give the same values."""
        ofm, lookup = self.output.ofm, self.output.lookup
        table = lookup and (self.table, lookup.first)
        return self.scale, self.bounds, table, ofm.dtype, ofm.zero_point

    @property
    def bounds(self) -> tuple[int, int]:
        """What scaled results are clamped to, before the zero point is added."""
        ofm, lookup = self.output.ofm, self.output.lookup
        if lookup and self.table is not None:
            low, high = lookup.first, lookup.first + len(self.table.array) - 1
        else:
            low, high = limits(INT64 if self.output.wraps else ofm.dtype)
        if self.output.clamp:
            low, high = (min(max(end, low), high) for end in self.output.clamp)
        return min(low, high) - ofm.zero_point, high - ofm.zero_point

    def finish(self, result: Value) -> Value:
        return self.activate(scaled(result, self.scale).clip(*self.bounds))

    def activate(self, clamped: Value) -> Value:
        """The part after the clamp."""
        ofm, lookup = self.output.ofm, self.output.lookup
        value = clamped + ofm.zero_point
        if lookup and self.table is not None:
            value = value.look_up(self.table, lookup.first)
        low, high = limits(ofm.dtype)
        if value.low < low or value.high > high:
            return Value.of(value.tape, value.plain(ofm.dtype))
        if abs(value.offset) > 2 * (high - low):
            # Later sums leave the offset out, so a far one would make them too large to be exact.
            return Value(value.tape, value.plain(ofm.dtype), value.low, value.high)
        return value
