"""A finished plan: array calls on views of memory, with nothing left to decide."""

import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from harness.emulator.operations import Array, Branch
from harness.errors import Hang
from harness.npu.interfaces import Span

ARENA = -1
"""Stands for a region number, in views of the plan's own working memory."""
ALIGNMENT = 64
MEMORY_LIMIT = 1 << 30
"""For all of an emulator's regions together, and for each plan's working memory."""
STEPS_BETWEEN_CLOCK_CHECKS = 128

Step = tuple[Callable[..., object], tuple[int, ...]]
"""A function, and which of the operands it takes."""


class View(NamedTuple):
    region: int
    shape: tuple[int, ...]
    dtype: str
    offset: int
    strides: tuple[int, ...]


class Steps(NamedTuple):
    operands: list[Any]
    """Views and constants."""
    setup: list[Step]
    """These fill the part of the arena that lasts from run to run."""
    body: list[Step]
    arena_size: int


class Block(NamedTuple):
    """The part of a stream from a place in it to its end, or to a branch."""

    stream: bytes
    start: int = 0
    registers: tuple[tuple[str, int], ...] = ()


class Facts(NamedTuple):
    """What planning found out about a block, besides its steps."""

    assumptions: list[tuple[Span, bytes]]
    """The weights and tables that were found in memory which may change."""
    counts: dict[str, int]
    """By PMU event."""
    branch: Branch | None
    registers: tuple[tuple[str, int], ...]
    """As they are at the branch."""

    def hold(self, regions: Mapping[int, Array]) -> bool:
        return all(
            regions[region][offset : offset + size].tobytes() == data
            for (region, offset, size), data in self.assumptions
        )


class Plan(NamedTuple):
    steps: Steps
    facts: Facts


class BoundSteps:
    """Steps with working memory of their own, on one set of regions."""

    def __init__(self, steps: Steps, regions: Mapping[int, Array]) -> None:
        arena = np.empty(steps.arena_size + ALIGNMENT, np.uint8)
        arena = arena[-arena.ctypes.data % ALIGNMENT :]

        def bind(view: View) -> Array:
            memory = arena if view.region == ARENA else regions[view.region]
            return np.ndarray(view.shape, view.dtype, memory, view.offset, view.strides)

        operands = [bind(each) if type(each) is View else each for each in steps.operands]
        operand = operands.__getitem__
        for function, places in steps.setup:
            function(*map(operand, places))
        calls = [(function, tuple(map(operand, places))) for function, places in steps.body]
        size = STEPS_BETWEEN_CLOCK_CHECKS
        self._batches = [calls[start : start + size] for start in range(0, len(calls), size)]

    def run(self, deadline: float) -> None:
        for batch in self._batches:
            check_clock(deadline)
            for function, arguments in batch:
                function(*arguments)


def check_clock(deadline: float) -> None:
    if time.monotonic() > deadline:
        raise Hang("the command stream didn't end within its time limit")
