"""Turns a function of narrow inputs into one table, where that repays the making."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cache

import numpy as np

from harness.emulator.operations import Array
from harness.emulator.stage import Stage
from harness.emulator.tape import Tape
from harness.emulator.values import FEW, INT64, Value
from harness.errors import NpuFault

LARGEST_TABLE = 1 << 17
"""Enough for two 8-bit inputs, or for the sum of two 16-bit ones."""
ENTRIES_PER_ELEMENT = 256
"""A large table takes a millisecond to make, which a few elements would never repay."""
USES_WORTH_A_TABLE = 3
"""However few the elements: a recurrent network repeats its operations at each time step."""
MOST_ENTRIES = 1 << 25
"""In all the tables of a plan."""


class Tabulator:
    def __init__(self, tape: Tape) -> None:
        self._tape = tape
        self._tables: dict[object, Value] = {}
        self._rotated: dict[tuple[Value, int], Array] = {}
        self._clipped = cache(Value.clip)
        self._uses: Counter[object] = Counter()
        self._room = MOST_ENTRIES

    def finish(
        self, stage: Stage, name: object, function: Callable[..., Value], inputs: Sequence[Value]
    ) -> Value | None:
        """`stage.finish(function(*inputs))` by a table, or None. `name` stands for `function`."""
        sizes = [each.high - each.low + 1 for each in inputs]
        if stage.output.channels or not 1 < (entries := math.prod(sizes)) <= LARGEST_TABLE:
            return None
        key = name, stage.key, tuple((each.low, each.high) for each in inputs)
        if key not in self._tables:
            self._uses[key] += 1
            large = entries <= ENTRIES_PER_ELEMENT * math.prod(stage.output.shape)
            if entries > self._room or not (large or self._uses[key] >= USES_WORTH_A_TABLE):
                return None
            try:
                self._tables[key] = self._table(stage, function, inputs, sizes)
            except NpuFault:  # Such as a zero divisor, which the real inputs may never hold.
                return None
            self._room -= entries
        index = Value.of(self._tape, 0)
        for each, size in zip(inputs, sizes, strict=True):
            if size > 1:
                index = index * size + (each - each.offset)
        return self._look_up(self._tables[key], index)

    def activate(self, stage: Stage, result: Value) -> Value:
        """`stage.finish(result)`, with the scaling in the stage's table."""
        joined = stage.table and self.finish(stage, None, lambda value: value, [result])
        return joined or stage.finish(result)

    def _look_up(self, table: Value, index: Value) -> Value:
        """The table starts at the lowest index."""
        size = len(table.array)
        few = index.array.size <= FEW and self._tape.is_variable(index.array)
        if not few or abs(index.low) > size:
            return index.look_up(table, index.low)
        # Indices wrap, so rotating the table saves subtracting the lowest. Entries in int64 save
        # a later cast, but not bytes: those mostly go on to a convolution, which wants floats.
        if (table, index.low) not in self._rotated:
            rotated = np.roll(table.array, index.low)
            dtype = rotated.dtype if rotated.itemsize == 1 else INT64
            self._rotated[table, index.low] = self._tape.kept(rotated, [size], dtype)
        found = table.viewed(self._tape.take(self._rotated[table, index.low], index.plain(INT64)))
        found.reclip = lambda low, high: self._look_up(self._clipped(table, low, high), index)
        return found

    def _table(
        self,
        stage: Stage,
        function: Callable[..., Value],
        inputs: Sequence[Value],
        sizes: list[int],
    ) -> Value:
        grids = np.indices(sizes, np.int32, sparse=True)
        samples = [
            Value(self._tape, grid, each.low, each.high, each.low)
            for each, grid in zip(inputs, grids, strict=True)
        ]
        table = stage.finish(function(*samples)).plain(stage.output.ofm.dtype)
        return Value.of(self._tape, np.broadcast_to(table, sizes).ravel())
