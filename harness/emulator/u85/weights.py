"""The U85's weight streams, standard and fast, and its per-channel scales."""

import numpy as np

from harness.emulator.codec import decode_weights
from harness.emulator.operations import Array, Encoded, Window
from harness.emulator.stream import Registers, choose, signed
from harness.emulator.u85.maps import element_type
from harness.emulator.u85.order import DEAL, Order, Traversal, ceil_div
from harness.errors import NpuFault
from harness.npu.accelerators import bits

MICRO_BLOCK_AREAS = {0: 1, 1: 2, 2: 4, 3: 4, 4: 8, 5: 16}
STREAMS = ("WEIGHT", "WEIGHT1", "WEIGHT2", "WEIGHT3")
FAST_HEADER = 32
SCALE_RECORD = 10
BIAS_BYTES = {0: 4, 1: 6}
"""By the accumulator's format. The multiplier has the rest of a record's first eight bytes."""


def weights(
    registers: Registers, macs: int, window: Window, depths: tuple[int, int], depthwise: bool
) -> Encoded:
    """`depths` are the OFM's and the IFM's."""
    kernel, coding = registers["KERNEL_STRIDE"], registers["WEIGHT_FORMAT"]
    area = choose(MICRO_BLOCK_AREAS, bits(registers["ACC_FORMAT"], 8, 3), "the micro-block")
    traversal = Traversal.PART_KERNEL if bits(kernel, 2, 1) else Traversal.DEPTH_FIRST
    piece = 4 if bits(kernel, 5, 1) else 8
    order = Order(
        shape=(depths[0], *window.taps, 1 if depthwise else depths[1]),
        traversal=Traversal.DEPTHWISE if depthwise else traversal,
        macs=macs,
        ofm_block=bits(registers["OFM_BLK_DEPTH_M1"], 0, 10) + 1,
        ofm_group=macs // 8 // area,
        stride=window.stride,
        subkernel=(piece // window.dilation[0], piece // window.dilation[1]),
        wide=element_type(registers, "IFM").itemsize == 2,
        sparse=bool(bits(coding, 4, 1)),
    )
    if order.ofm_group % (DEAL * order.decoders):
        raise NpuFault(f"an NPU with {macs} MACs has no micro-block of {area} pixels")
    if depthwise and (order.sparse or coding & 1):
        raise NpuFault("depthwise weights can be neither fast nor sparse")
    if coding & 1:
        return Encoded((registers.span("WEIGHT_REGION", "WEIGHT"),), fast, (order,))
    spans = tuple(registers.span("WEIGHT_REGION", name) for name in STREAMS[: order.decoders])
    return Encoded(spans, standard, (order,))


def standard(order: Order, *streams: bytes) -> Array:
    return order.arrange([decode_weights(data, order.count // len(streams)) for data in streams])


def fast(order: Order, data: bytes) -> Array:
    return order.arrange(order.split(unpack_fast(data, order.count)))


def unpack_fast(data: bytes, count: int) -> Array:
    """After a header come bytes with an offset, or 2-bit or 4-bit indices into its palette."""
    header = int.from_bytes(data[:FAST_HEADER], "little")
    width = 8 if header & 1 else 2 if header & 2 else 4
    size = FAST_HEADER + ceil_div(count * width, 8)
    if len(data) < size:
        raise NpuFault(f"a fast weight stream has {len(data)} bytes, but needs {size}")
    body = np.frombuffer(data[FAST_HEADER:size], np.uint8)
    if width == 8:
        weights: Array = body.view(np.int8).astype(np.int16) - signed(header >> 104, 8)
        return weights
    entries = [bits(header, 112 + 9 * index, 9) for index in range(16)]
    palette = np.array([-(entry >> 1) if entry & 1 else entry >> 1 for entry in entries], np.int16)
    by_byte = palette[np.arange(256)[:, None] >> np.arange(0, 8, width) & (1 << width) - 1]
    return np.ravel(by_byte.take(body, axis=0))[:count]


def channel_scales(registers: Registers, depth: int) -> Encoded:
    bias_bytes = choose(BIAS_BYTES, bits(registers["ACC_FORMAT"], 0, 2), "the accumulator's format")
    span = registers.span("SCALE_REGION", "SCALE")
    if span.size < depth * SCALE_RECORD:
        raise NpuFault(f"{span.size} bytes of scales are too few for {depth} channels")
    return Encoded((span._replace(size=depth * SCALE_RECORD),), unpack_scales, (bias_bytes,))


def unpack_scales(bias_bytes: int, data: bytes) -> Array:
    records = np.frombuffer(data, [("packed", "<i8"), ("shift", "u1"), ("unused", "u1")])
    packed, spare = records["packed"], 64 - 8 * bias_bytes
    multipliers = packed >> 8 * bias_bytes & (1 << spare - 1) - 1
    return np.array([packed << spare >> spare, multipliers, records["shift"] & 63])
