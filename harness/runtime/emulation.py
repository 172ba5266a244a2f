"""A compiled model on an emulator of its own, for many inferences in a row.

Each CPU operator is a round trip to the child process that keeps a kernel's crash from ours, and
in a small model those trips take most of the time. So once they have cost as much as moving does,
the whole model moves into a child, where an inference is one trip.
"""

from __future__ import annotations

import os
from collections.abc import Sequence

from harness.emulator import Emulator
from harness.errors import Hang
from harness.model import kernels
from harness.model.arrays import Array, as_arrays
from harness.model.child import Child, Failed, OutOfTime
from harness.model.file import Model
from harness.npu.interfaces import Counts
from harness.runtime.executor import Executor

TIME_LIMIT = 3600
TRIPS_WORTH_A_MOVE = 1000
"""A trip takes about 0.1 ms, and a move 0.1 s."""
SMALL_MODEL = 1 << 20
"""A larger one spends its time on arithmetic, and a second copy would only take memory."""


class Emulation(Executor):
    def __init__(self, model: Model, outputs: Sequence[int] | None = None) -> None:
        assert model.accelerator
        super().__init__(model, Emulator(model.accelerator), outputs)
        self._movable = len(model.data) <= SMALL_MODEL and not model.stateful
        self._spare_trips = 0
        self._child: Child | None = None

    def run(
        self, inputs: Sequence[bytes], events: Sequence[int] = (), timeout: float = TIME_LIMIT
    ) -> tuple[list[bytes], Counts]:
        if self._spare_trips >= TRIPS_WORTH_A_MOVE and self._movable:
            try:
                return self._run_in_child(inputs, events, timeout)
            except Failed as error:  # With no state to lose, the run below can tell what is wrong.
                self._move_back()
                if isinstance(error, OutOfTime):
                    raise Hang(f"the inference was still running after {timeout:g} s") from None
        self._spare_trips -= 1
        return super().run(inputs, events, timeout)

    def close(self) -> None:
        self._move_back()
        super().close()

    def _run_kernels(self, piece: Model, inputs: list[bytes], slot: int) -> list[Array]:
        self._spare_trips += 1
        return super()._run_kernels(piece, inputs, slot)

    def _run_in_child(
        self, inputs: Sequence[bytes], events: Sequence[int], timeout: float
    ) -> tuple[list[bytes], Counts]:
        if not self._child:
            assert self._kernels
            chosen = self._kernels.chosen
            self._child = Child(*(m for name in {*chosen.values()} for m in kernels.MODULES[name]))
            model = self.model.data, self._graphs[0].outputs, chosen
            self._child.call(_load, dict(os.environ), *model, timeout=TIME_LIMIT)
        return self._child.call(_run, inputs, events, timeout, timeout=timeout)

    def _move_back(self) -> None:
        if self._child:
            self._child.close()
        self._child, self._spare_trips = None, 0


class _InChild(Executor):
    """It calls the kernels itself: for each slot, those that are known to take it."""

    def __init__(self, model: Model, outputs: Sequence[int], chosen: dict[int, str]) -> None:
        assert model.accelerator
        super().__init__(model, Emulator(model.accelerator), outputs)
        self._chosen = chosen
        self._runners: dict[int, kernels.Runner] = {}

    def _run_kernels(self, piece: Model, inputs: list[bytes], slot: int) -> list[Array]:
        if slot not in self._runners:
            self._runners[slot] = kernels.runner(self._chosen[slot], piece)
        return self._runners[slot](as_arrays(piece.inputs, inputs))


_moved: _InChild


def _load(
    environment: dict[str, str], data: bytes, outputs: Sequence[int], chosen: dict[int, str]
) -> None:
    global _moved
    os.environ.update(environment)  # It says where the emulator's plans are cached.
    _moved = _InChild(Model(data, "model"), outputs, chosen)


def _run(
    inputs: Sequence[bytes], events: Sequence[int], timeout: float
) -> tuple[list[bytes], Counts]:
    return _moved.run(inputs, events, timeout)
