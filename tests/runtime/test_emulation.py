"""A small model moves into the kernels' process, and nothing but its speed shows it."""

import os

import numpy as np
import pytest

from harness.errors import InputError, ModelError
from harness.model import compare, compile_model, reference_outputs
from harness.model.builder import Builder, Format, options
from harness.model.child import Failed
from harness.model.stimuli import seeded_inputs
from harness.npu.accelerators import Accelerator
from harness.runtime import emulation
from harness.runtime.emulation import Emulation
from tests.runtime.running import run
from tests.runtime.test_executor import POOLS_ON_CPU, with_partitions

U55 = Accelerator.named("u55-128")


@pytest.fixture(autouse=True)
def move_after_one_inference(monkeypatch):
    monkeypatch.setattr(emulation, "TRIPS_WORTH_A_MOVE", 1)


@pytest.fixture
def moved():
    with Emulation(compile_model(with_partitions(4), U55, POOLS_ON_CPU)) as running:
        for seed in range(2):
            assert_exact(running, seed)
        assert running._child
        yield running


def assert_exact(running, seed):
    model = running.model.source
    inputs = seeded_inputs(model, seed)
    assert not compare(model, run(running, inputs), reference_outputs(model, inputs))


def test_outputs_and_counts_are_the_same_after_the_move(moved):
    inputs, events = [bytes(moved.model.inputs[0].nbytes)], [1, 2]
    with Emulation(moved.model) as unmoved:
        assert moved.run(inputs, events) == unmoved.run(inputs, events)
    assert moved._child


def test_a_crash_after_the_move_loses_nothing(moved):
    with pytest.raises(Failed):
        moved._child.call(os.abort, timeout=60)
    for seed in range(3):
        assert_exact(moved, seed)
    assert moved._child.alive


def test_an_error_after_the_move_keeps_its_kind(moved):
    with pytest.raises(InputError, match=r"the inputs have \[1\] bytes"):
        moved.run([b"x"])


def test_an_input_that_a_kernel_refuses_is_named_after_the_move():
    b = Builder("float32")
    row = b.input(1, format=Format("int32"))
    found = b.blank(1, 8, format=Format("float32"))
    b.operator("GATHER", [b.constant(np.ones((4, 8))), row], [found], options("Gather"))
    model = b.build(b.convert(b.dense(b.convert(found, Format("int8", 0.1)), 3), "float32"))
    with pytest.MonkeyPatch.context() as patch, Emulation(compile_model(model, U55)) as running:
        patch.setenv("HARNESS_REFERENCE", "litert")
        assert run(running, [np.int32([1])]) == run(running, [np.int32([1])])
        assert running._child
        with pytest.raises(ModelError, match="out of bounds"):
            run(running, [np.int32([99])])


def test_a_model_with_state_stays():
    b = Builder()
    model = b.build(b.dense(b.svdf(b.dense(b.svdf(b.input(1, 10), 12), 9), 8), 4))
    with Emulation(compile_model(model, U55)) as running:
        for _ in range(3):
            run(running, seeded_inputs(model, 0))
        assert not running._child
