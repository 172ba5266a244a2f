"""Where each byte of a region came from, as a tag for each.

Most reads take just what one write left. So a write is at first only noted, and its bytes are
tagged one by one only when something else meets them.
"""

from bisect import bisect_left, bisect_right
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from harness.emulator.addressing import Footprint, footprint, parts
from harness.emulator.operations import Array, FeatureMap

START, END = attrgetter("place.start"), attrgetter("place.end")


class Write(NamedTuple):
    """The tags of its bytes, by y, x and channel, count up from `first`."""

    fm: FeatureMap
    place: Footprint
    first: int


class Shadow:
    def __init__(self, size: int, first: int) -> None:
        """The tags of what the region holds at the start count up from `first`."""
        self.written: set[tuple[int, int]] = set()
        """The start and end of each write."""
        self._size, self._first = size, first
        self._tags = np.zeros(0, np.int64)
        """Zero where nothing was written."""
        self._noted: list[Write] = []
        """Newer than the tags, in the order of their addresses. No two overlap."""

    def first_tag(self, fm: FeatureMap) -> int | None:
        """Only if the map's tags are known to count up from it."""
        place = footprint(fm)
        match self._noted[self._overlapping(place)]:
            case [] if place.packed and not np.count_nonzero(self._tags[place.start : place.end]):
                return self._first + place.start
            case [write] if place.packed and write.place.packed and write.place.contains(place):
                return write.first + place.start - write.place.start
            case [write] if place.distinct and place == write.place:
                return write.first if fm.layout == write.fm.layout else None
        return None

    def tags(self, fm: FeatureMap) -> Array:
        """By y, x, and byte in the pixel."""
        place = footprint(fm)
        self._settle(place)
        if self.written:
            self._reach(place.end)
        height, width, depth = fm.shape
        tags = np.empty((height, width, depth * fm.dtype.itemsize), np.int64)
        for part in parts(fm):
            found = part.of(self._tags) if self.written else np.array(0)
            if not found.all():
                found = np.where(found, found, part.addresses() + self._first)
            tags[part.place].reshape(part.shape)[...] = found
        return tags

    def write(self, fm: FeatureMap, tags: Array | int) -> None:
        """Give each byte's tag, or the first if they count up."""
        place = footprint(fm)
        self.written.add((place.start, place.end))
        index = self._settle(place, overwriting=place.solid)
        if isinstance(tags, int):
            self._noted.insert(index, Write(fm, place, tags))
        else:
            self._set(fm, tags)

    def _overlapping(self, place: Footprint) -> slice:
        first = bisect_right(self._noted, place.start, key=END)
        return slice(first, bisect_left(self._noted, place.end, first, key=START))

    def _settle(self, place: Footprint, overwriting: bool = False) -> int:
        """Turn the notes that overlap a place into tags, and give where they stood."""
        found = self._overlapping(place)
        for fm, written, first in self._noted[found]:
            if not (overwriting and place.contains(written)):
                self._set(fm, np.arange(first, first + fm.nbytes))
        del self._noted[found]
        return int(found.start)

    def _set(self, fm: FeatureMap, tags: Array) -> None:
        place = footprint(fm)
        self._reach(place.end)
        if place.packed:
            self._tags[place.start : place.end] = tags.ravel()
            return
        tags = tags.reshape(*fm.shape[:2], -1)
        for part in parts(fm):
            part.of(self._tags)[...] = tags[part.place].reshape(part.shape)

    def _reach(self, end: int) -> None:
        """Tags are eight times the size of their bytes, so they go only as far as they are used."""
        if end > len(self._tags):
            grown = np.zeros(min(2 * end, self._size), np.int64)
            grown[: len(self._tags)] = self._tags
            self._tags = grown
