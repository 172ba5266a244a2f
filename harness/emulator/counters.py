"""PMU counts for a stream.

Bus traffic is the least that the stream can cause: every byte that it names moves once. Cycles are
estimates from that and the count of MACs. Stalls and latencies depend on the memory system, which
a stream doesn't describe, so they have no count.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator

from harness.emulator.operations import (
    INTERNAL,
    Branch,
    Convolution,
    Copy,
    Custom,
    Elementwise,
    FeatureMap,
    Operation,
    Pooling,
)
from harness.npu.accelerators import Accelerator, Product

BUS_BYTES = {Product.U55: 8, Product.U65: 16, Product.U85: 16}
PORTS = {Product.U55: ("AXI0", "AXI1"), Product.U65: ("AXI0", "AXI1"), Product.U85: ("SRAM", "EXT")}
"""The port to on-chip SRAM, and the one to external memory."""
EXTERNAL_REGIONS = {Product.U55: {0}, Product.U65: {0, 1, 3, 4}, Product.U85: {0, 1, 3, 4}}
"""The driver chooses this. These are the choices for Vela's default memory modes."""
READS, WRITES = "RD_DATA_BEAT_RECEIVED", "WR_DATA_BEAT_WRITTEN"
MAC_GROUP = 8
"""MACs work on this many input channels, and a shallower input leaves some idle."""
MACS_PER_OUTPUT_UNIT = 64
CYCLES_PER_OPERATION = 100
CYCLES_TO_START = 200

Work = Convolution | Pooling | Elementwise | Custom | Copy


class Counters:
    def __init__(self, accelerator: Accelerator) -> None:
        product, self._macs = accelerator.product, accelerator.macs
        self._ports, self._external = PORTS[product], EXTERNAL_REGIONS[product]
        self._bus_bytes = BUS_BYTES[product]
        beats = [f"{port}_{way}" for port in self._ports for way in (READS, WRITES)]
        self._counts = dict.fromkeys([*beats, "MAC_ACTIVE", "AO_ACTIVE", "NPU_ACTIVE"], 0)

    def count(self, operations: Iterable[Operation]) -> Iterator[Operation]:
        """Count them as they pass."""
        for operation in operations:
            if not isinstance(operation, Branch):
                self._add(operation)
            yield operation

    def _add(self, operation: Work) -> None:
        busy: dict[str, int] = defaultdict(int)
        for region, way, size in _traffic(operation):
            if region < INTERNAL:
                port = self._ports[region in self._external]
                busy[f"{port}_{way}"] += math.ceil(size / self._bus_bytes)
        if not isinstance(operation, Copy):
            elements = math.prod(operation.output.ofm.shape)
            busy["MAC_ACTIVE"] = math.ceil(_mac_slots(operation, elements) / self._macs)
            busy["AO_ACTIVE"] = math.ceil(elements * MACS_PER_OUTPUT_UNIT / self._macs)
        # The units work side by side, so the busiest sets the pace.
        busy["NPU_ACTIVE"] = max(busy.values(), default=0) + CYCLES_PER_OPERATION
        for event, count in busy.items():
            self._counts[event] += count

    def totals(self) -> dict[str, int]:
        active = self._counts["NPU_ACTIVE"] + CYCLES_TO_START
        return {**self._counts, "NPU_ACTIVE": active, "CYCLE": active, "NO_EVENT": 0}


def _mac_slots(operation: Work, elements: int) -> int:
    match operation:
        case Convolution(ifm, window) | Pooling(ifm, window):
            across = isinstance(operation, Convolution) and not operation.depthwise
            inputs = ifm.shape[2] if across else 1
            padded = inputs + -inputs % MAC_GROUP
            return elements * math.prod(window.taps) * padded * ifm.dtype.itemsize
        case Custom():
            return operation.macs
    return 0


def _traffic(operation: Work) -> Iterator[tuple[int, str, int]]:
    if isinstance(operation, Copy):
        yield operation.source.region, READS, operation.source.nbytes
        yield operation.target.region, WRITES, operation.target.nbytes
        return
    output = operation.output
    spans = output.channels.spans if output.channels else ()
    if isinstance(operation, Convolution):
        spans += operation.weights.spans
    for span in spans:
        yield span.region, READS, span.size
    for fm in _inputs(operation):
        yield fm.region, READS, fm.nbytes
    yield output.ofm.region, WRITES, output.ofm.nbytes


def _inputs(operation: Convolution | Pooling | Elementwise | Custom) -> set[FeatureMap]:
    match operation:
        case Elementwise(_, operands):
            return {source for source, _ in operands if isinstance(source, FeatureMap)}
        case Custom(inputs):
            return set(inputs)
    return {operation.ifm}
