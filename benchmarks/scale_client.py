"""A board's own program, for `harness emulate`: python scale_client.py MODEL INFERENCES"""

import sys
from pathlib import Path
from typing import cast

from harness.agent.kernel.detect import open_npu
from harness.npu.interfaces import Device, Status

device = cast(Device, open_npu("/"))
network = device.create_network(device.load_buffer(Path(sys.argv[1]).read_bytes()))
shapes = device.shapes(network)
for _ in range(int(sys.argv[2])):
    inputs = [device.load_buffer(bytes(size)) for size in shapes.inputs]
    outputs = [device.create_buffer(size) for size in shapes.outputs]
    inference = device.start(network, inputs, outputs, [], count_cycles=True)
    device.wait(inference, None)
    assert device.outcome(inference).status == Status.OK
    for handle in (inference, *inputs, *outputs):
        device.release(handle)
