"""tflite-micro's quantized LSTM and SVDF, for a machine that has only LiteRT.

LiteRT's LSTM rounds differently, and its SVDF overruns a state of 8 bits.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from harness.model.arrays import Array, as_array
from harness.model.editing import unpack
from harness.model.file import Model
from harness.model.graph import Graph, Operator, Tensor
from harness.model.kernels import Runner

PLAIN_LSTM_INPUTS = 15
"""With no peepholes, projection or normalization: the kind that Vela puts on the NPU."""
GATE_INPUT, GATE_OUTPUT = 2.0**-12, 2.0**-15
"""The scales on each side of a gate's sigmoid or tanh."""
GATE_FUNCTIONS = ("LOGISTIC", "LOGISTIC", "TANH", "LOGISTIC")
INT16 = np.iinfo("int16")


class Kernel:
    """A model of one operator, whose only input that varies is its first."""

    def __init__(self, model: Model) -> None:
        self.tensors = [model.tensors[i] for i in model.operators[0].inputs if i >= 0]
        self.output = model.outputs[0]
        self.options = unpack(model).subgraphs[0].operators[0].builtinOptions


class Lstm(Kernel):
    def __init__(self, model: Model) -> None:
        super().__init__(model)
        self.source, *parameters, self.hidden, self.cell = self.tensors
        self.gates = [parameters[i::4] for i in range(4)]
        """The weights, recurrent weights and bias of the input, forget, cell and output gates."""
        units = self.output.shape[-1]
        self.state = [_initial(tensor).reshape(-1, units) for tensor in (self.hidden, self.cell)]

    def __call__(self, inputs: Sequence[Array]) -> list[Array]:
        time_axis = 0 if self.options.timeMajor else 1
        steps = [self._step(x) for x in np.moveaxis(inputs[0].astype("int64"), time_axis, 0)]
        return [np.stack(steps, time_axis).astype(self.output.dtype)]

    def _step(self, x: Array) -> Array:
        hidden, cell = self.state
        admit, forget, candidate, emit = (
            _activate(name, GATE_INPUT, self._gate(x, hidden, *parameters))
            for name, parameters in zip(GATE_FUNCTIONS, self.gates, strict=True)
        )
        kept = _saturate(_round_twice(forget * cell, GATE_OUTPUT))
        added = _saturate(_round_twice(admit * candidate, GATE_OUTPUT**2 / self.cell.scale))
        cell = _saturate(kept + added)
        if self.options.cellClip > 0:
            limit = min(int(self.options.cellClip / self.cell.scale), INT16.max)
            cell = np.clip(cell, -limit, limit)
        product = emit * _activate("TANH", 2.0 ** round(math.log2(self.cell.scale)), cell)
        hidden = _round_twice(product, GATE_OUTPUT**2 / self.hidden.scale) + self.hidden.zero_point
        self.state = [_saturate(hidden, self.hidden.dtype), cell]
        return self.state[0]

    def _gate(
        self, x: Array, hidden: Array, weights: Tensor, recurrent: Tensor, bias: Tensor
    ) -> Array:
        return _saturate(
            _dense(x, self.source, weights, _values(bias))
            + _dense(hidden, self.hidden, recurrent, 0)
        )


class Svdf(Kernel):
    def __init__(self, model: Model) -> None:
        super().__init__(model)
        self.source, self.features, self.time, *self.bias, self.history = self.tensors
        self.state = _initial(self.history).reshape(-1, *self.time.shape)

    def __call__(self, inputs: Sequence[Array]) -> list[Array]:
        history, output = self.history, self.output
        sums = (inputs[0].astype("int64") - self.source.zero_point) @ _values(self.features).T
        newest = _round_twice(sums, _float32_ratio(self.source, self.features, history.scale))
        # The zero point is added after the clamp, so the sum can wrap.
        newest = (_saturate(newest, history.dtype) + history.zero_point).astype(history.dtype)
        self.state = np.concatenate([self.state[..., 1:], newest[..., None]], -1)
        filters = ((self.state - history.zero_point) * _values(self.time)).sum(-1)
        sums = filters.reshape(*output.shape, -1).sum(-1) + sum(map(_values, self.bias))
        result = _round_twice(sums, _float32_ratio(history, self.time, output.scale))
        return [_saturate(result + output.zero_point, output.dtype).astype(output.dtype)]


def kernel_for(graph: Graph, operator: Operator) -> Callable[[Model], Runner] | None:
    tensors = [graph.tensors[i] for i in operator.inputs if i >= 0]
    if not tensors or tensors[0].is_float:
        return None
    if operator.name == "UNIDIRECTIONAL_SEQUENCE_LSTM" and len(tensors) == PLAIN_LSTM_INPUTS:
        return Lstm
    return Svdf if operator.name == "SVDF" else None


def _values(tensor: Tensor) -> Array:
    if not tensor.data or tensor.per_channel:
        raise ValueError(f'"{tensor.name}" is not a constant with one scale')
    return as_array(tensor, bytes(tensor.data[: tensor.nbytes])).astype("int64")


def _initial(tensor: Tensor) -> Array:
    return as_array(tensor, tensor.initial).astype("int64")


def _dense(x: Array, source: Tensor, weights: Tensor, bias: Array | int) -> Array:
    sums = (x - source.zero_point) @ _values(weights).T + bias
    rescale = _round_once if source.dtype == "int16" else _round_twice
    return _saturate(rescale(sums, _float32_ratio(source, weights, GATE_INPUT)))


def _float32_ratio(first: Tensor, second: Tensor, scale: float) -> float:
    return float(np.float32(first.scale) * np.float32(second.scale) / np.float32(scale))


def _fixed_point(ratio: float) -> tuple[int, int]:
    """A multiplier of 31 bits, and its exponent."""
    fraction, exponent = math.frexp(ratio)
    multiplier = math.floor(fraction * 2**31 + 0.5)
    return (multiplier, exponent) if multiplier < 2**31 else (multiplier // 2, exponent + 1)


def _round_twice(values: Array, ratio: float) -> Array:
    multiplier, exponent = _fixed_point(ratio)
    high = ((values << max(exponent, 0)) * multiplier + 2**30) >> 31
    shift = max(-exponent, 0)
    return np.asarray(np.sign(high) * ((np.abs(high) + 2**shift // 2) >> shift))


def _round_once(values: Array, ratio: float) -> Array:
    """For 64-bit sums, with the multiplier cut to 15 bits."""
    multiplier, exponent = _fixed_point(ratio)
    shift = 15 - exponent
    short = min((multiplier + 2**15) >> 16, INT16.max)
    return np.asarray((values * short + 2 ** (shift - 1)) >> shift)


def _saturate(values: Array, dtype: str = "int16") -> Array:
    return np.asarray(np.clip(values, np.iinfo(dtype).min, np.iinfo(dtype).max))


def _activate(name: str, scale: float, values: Array) -> Array:
    return np.asarray(_table(name, scale)[values - INT16.min])


@functools.cache
def _table(name: str, scale: float) -> Array:
    """LiteRT's own answer for each int16 value, which is also tflite-micro's."""
    from harness.model.builder import Builder, Format
    from harness.model.litert import runner

    b, every = Builder("int16", probes=1), np.arange(INT16.min, INT16.max + 1, dtype="int16")
    model = b.build(b.unary(name, b.input(len(every), format=Format("int16", scale))))
    return runner(model)([every])[0].astype("int64")
