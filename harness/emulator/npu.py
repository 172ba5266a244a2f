"""The emulator as an Npu."""

import hashlib
import itertools
import threading
from collections.abc import Mapping, Sequence

import numpy as np

from harness.emulator.operations import Array
from harness.emulator.plan import MEMORY_LIMIT
from harness.emulator.program import Program, Region
from harness.errors import DriverError, Unsupported
from harness.npu import pmu
from harness.npu.accelerators import Accelerator, Version
from harness.npu.interfaces import Counts, Identity, Span
from harness.npu.payload import unpack

CORE_DRIVER = Version(0, 16, 0)
"""The release of Arm's core driver whose checks of a payload the emulator makes."""
REGION_NUMBERS = range(8)


class Emulator:
    """Its cycle counts are estimates. Threads may run programs that share no writable region."""

    def __init__(self, accelerator: Accelerator) -> None:
        self.accelerator = accelerator
        self._handles = itertools.count(1)
        self._regions: dict[int, Region] = {}
        self._programs: dict[int, Program] = {}
        self._free = MEMORY_LIMIT
        self._lock = threading.Lock()

    def identity(self) -> Identity:
        npu = self.accelerator
        registers = npu.id_register, npu.config_register
        return Identity(*registers, CORE_DRIVER, npu.event_counters, MEMORY_LIMIT)

    def allocate(self, size: int) -> int:
        self._reserve(size)
        self._regions[handle := next(self._handles)] = Region(np.zeros(size, np.uint8))
        return handle

    def load(self, data: bytes | memoryview) -> int:
        self._reserve(len(data))
        if not isinstance(memoryview(data).obj, bytes):  # Its owner could change it.
            data = bytes(data)
        region = Region(np.frombuffer(data, np.uint8), hashlib.sha256(data).hexdigest())
        self._regions[handle := next(self._handles)] = region
        return handle

    def write(self, region: int, offset: int, data: bytes) -> None:
        target = self._bytes(region, offset, len(data))
        if target.readonly:
            raise DriverError(f"region {region} is read-only")
        target[:] = data

    def read(self, region: int, offset: int, size: int) -> bytes:
        return self._bytes(region, offset, size).tobytes()

    def prepare(
        self, payload: bytes, regions: Mapping[int, int], outputs: Sequence[Span] | None = None
    ) -> int:
        """The stream is decoded at its first run, when the regions hold what it needs."""
        unpacked = unpack(payload)
        unpacked.check(self.accelerator.id_register, self.accelerator.config_register)
        if not all(number in REGION_NUMBERS for number in regions):
            raise DriverError(f"regions are numbered from 0 to {REGION_NUMBERS[-1]}")
        found = {number: self._region(handle) for number, handle in regions.items()}
        program = Program(self.accelerator, unpacked.stream, found, outputs)
        self._programs[handle := next(self._handles)] = program
        return handle

    def run(self, program: int, events: Sequence[int] = (), timeout: float = 60) -> Counts:
        if program not in self._programs:
            raise DriverError(f"{program} isn't the handle of a program")
        names = self._event_names(events) if events else None
        counts = self._programs[program].run(timeout)
        return Counts(counts["CYCLE"], tuple(map(counts.get, names)) if names else ())

    def release(self, handle: int) -> None:
        if region := self._regions.pop(handle, None):
            with self._lock:
                self._free += len(region.content)
        elif not self._programs.pop(handle, None):
            raise DriverError(f"{handle} isn't the handle of a region or a program")

    def _event_names(self, events: Sequence[int]) -> list[str]:
        known = pmu.events(self.accelerator.product)
        for index in events:
            if not 0 <= index < len(known):
                raise DriverError(f"the {self.accelerator} has no PMU event {index}")
        return [known[index].name for index in events]

    def _reserve(self, size: int) -> None:
        with self._lock:
            if not 0 <= size <= self._free:
                raise Unsupported(
                    f"a region needs {size} bytes, "
                    f"but the emulator has {self._free} free of its {MEMORY_LIMIT}"
                )
            self._free -= size

    def _region(self, handle: int) -> Region:
        if handle not in self._regions:
            raise DriverError(f"{handle} isn't the handle of a region")
        return self._regions[handle]

    def _bytes(self, handle: int, offset: int, size: int) -> memoryview:
        content: Array = self._region(handle).content
        if offset < 0 or not 0 <= size <= len(content) - offset:
            raise DriverError(f"{size} bytes at {offset} don't fit a region of {len(content)}")
        return content.data[offset : offset + size]
