"""Tell a leak from the ups and downs of memory that is in use."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

READINGS = 48
PERIODS = 8
"""The first is left out, since caches and pools fill then."""
LEAST_BYTES = 128 << 10
"""For each period. Allocators take memory in steps, and a kernel has other work."""
LEAST_BYTES_PER_INFERENCE = 16
"""Or a board's slow, unrelated growth would add up to a leak in a long soak."""


class Reading(NamedTuple):
    inferences: int
    """How many had run by then."""
    bytes_used: int


def leak_per_inference(readings: Sequence[Reading]) -> float | None:
    """In bytes, if the least that was in use rose from every period to the next.

    A burst doesn't move the least, and a few steps don't move them all.
    """
    size = len(readings) // PERIODS
    periods = [readings[number * size : (number + 1) * size] for number in range(1, PERIODS)]
    lows = [Reading(own[0].inferences, min(r.bytes_used for r in own)) for own in periods]
    for one, later in pairwise(lows):
        least = max(LEAST_BYTES, LEAST_BYTES_PER_INFERENCE * (later.inferences - one.inferences))
        if later.bytes_used - one.bytes_used < least:
            return None
    return (lows[-1].bytes_used - lows[0].bytes_used) / (lows[-1].inferences - lows[0].inferences)
