import random

import pytest

from harness.driver import Buffer, Feature, Network, Status, infer, load_model, start_inference

from .probes import Probe, expect, for_another_npu

pytestmark = pytest.mark.needs(Feature.NETWORKS)


def test_sizes_are_the_models(model, network):
    found = network.getIfmDims(), network.getOfmDims()
    sizes = tuple(tuple(tensor.nbytes for tensor in side) for side in (model.inputs, model.outputs))
    assert found == sizes, f"the inputs and outputs have {found} bytes, but the model's {sizes}"


def test_network_outlives_other_networks_of_its_model(device, kind):
    light = Probe(device, kind, "light")
    buffer = Buffer(device, light.model.data)
    first, second = Network(device, buffer), Network(device, buffer)
    del first, light.network
    expect(infer(second, light.inputs).outputs, light.expected)


@pytest.mark.provokes_fault
@pytest.mark.needs(Feature.REJECTS_BAD_MODELS)
@pytest.mark.parametrize("damage", ["noise", "truncated"])
def test_what_is_no_model_is_refused(device, kind, damage):
    light = Probe(device, kind, "light")
    data = random.Random(0).randbytes(256) if damage == "noise" else light.model.data[:64]
    with pytest.raises(RuntimeError):
        load_model(device, data)
    expect(infer(light.network, light.inputs).outputs, light.expected)


@pytest.mark.provokes_fault
def test_model_for_another_npu_is_rejected(device, kind):
    model, inputs = for_another_npu(kind)
    try:
        inference = start_inference(load_model(device, model.data), inputs).inference
    except RuntimeError:
        pass  # Some firmware refuses it at once, and some only when it is run.
    else:
        inference.wait(int(kind.timeouts.inference * 1e9))
        assert inference.status() in (Status.REJECTED, Status.ERROR), "the model was not refused"
    # A refusal counts only from a device that goes on to run the right model.
    light = Probe(device, kind, "light")
    expect(infer(light.network, light.inputs).outputs, light.expected)
