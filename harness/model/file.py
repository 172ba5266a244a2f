"""A .tflite model, plain or compiled."""

from __future__ import annotations

import hashlib
from functools import cached_property
from pathlib import Path

from harness.errors import ModelError, NpuFault
from harness.model.flatbuffer import Damaged
from harness.model.graph import FIRST_OPERAND, Graph, Operator
from harness.model.reader import Incomplete, read_graphs
from harness.npu.accelerators import Accelerator

MAX_FILE_BYTES = 2 << 30
HIDDEN_STATE = ("Signal", "CIRCULAR_BUFFER")
"""tflite-micro's custom operators that may keep state in no tensor."""
LOOKALIKES = {
    b"version https://git-lfs": "it is a Git LFS pointer: run git lfs pull",
    b"PK\x03\x04": "it is a zip archive",
    b"\x1f\x8b": "it is gzip-compressed",
    b"\x89HDF": "it is a Keras model: convert it first",
}


class Model:
    """`tensors`, `operators`, `inputs` and `outputs` are those of the main graph."""

    def __init__(self, data: bytes, name: str, path: Path | None = None) -> None:
        self.data = bytes(data)
        self.name = name
        self.path = path
        self.source: Model | None = None
        """The plain model that this one was compiled from, if we compiled it."""
        self._check_identifier()
        try:
            self.graphs = read_graphs(self.data)
            self.accelerator = _accelerator(self.graphs)
            """What it is compiled for, if it is."""
        except (Damaged, NpuFault) as error:
            raise ModelError(f"{self}: the model is damaged: {error}") from None
        except Incomplete as error:
            raise ModelError(f"{self}: {error}. Export it as one file, for Vela") from None
        self.graph = self.graphs[0]
        self.tensors, self.operators = self.graph.tensors, self.graph.operators
        self.inputs = tuple(self.tensors[i] for i in self.graph.inputs)
        self.outputs = tuple(self.tensors[i] for i in self.graph.outputs)

    @classmethod
    def load(cls, path: Path | str) -> Model:
        path = Path(path)
        try:
            if path.stat().st_size > MAX_FILE_BYTES:
                raise ModelError(f"{path}: the file is past the format's limit of 2 GiB")
            return cls(path.read_bytes(), path.stem, path)
        except OSError as error:
            raise ModelError(f"{path}: {(error.strerror or str(error)).lower()}") from None

    @classmethod
    def from_bytes(cls, data: bytes, name: str = "model") -> Model:
        return cls(data, name)

    @cached_property
    def digest(self) -> str:
        return hashlib.sha256(self.data).hexdigest()

    @cached_property
    def cpu_operators(self) -> tuple[str, ...]:
        """The name of each operator that isn't an NPU partition, in order."""
        return tuple(op.name for graph in self.graphs for op in graph.operators if not op.on_npu)

    @cached_property
    def stateful(self) -> bool:
        """Whether an inference depends on those before it."""
        tensors = (tensor for graph in self.graphs for tensor in graph.tensors)
        hidden = any(name.startswith(HIDDEN_STATE) for name in self.cpu_operators)
        return hidden or any(tensor.variable or tensor.dtype == "resource" for tensor in tensors)

    def require_plain_arrays(self) -> None:
        for tensor in (*self.inputs, *self.outputs):
            if not tensor.is_array:
                raise ModelError(f'{self}: "{tensor.name}" is {tensor}, which is no plain array')

    def __str__(self) -> str:
        return str(self.source or self.path or self.name)

    def __repr__(self) -> str:
        return f"<Model {self.name}{f' for {self.accelerator}' if self.accelerator else ''}>"

    def _check_identifier(self) -> None:
        if self.data[4:8] == b"TFL3":
            return
        hints = [hint for start, hint in LOOKALIKES.items() if self.data.startswith(start)]
        hint = "".join(f" ({hint})" for hint in (hints if self.data else ["it is empty"]))
        raise ModelError(f"{self}: this is not a TensorFlow Lite model{hint}")


def payload_of(graph: Graph, operator: Operator) -> bytes:
    """An `ethos-u` operator's driver payload. Its next inputs are the three regions."""
    if len(operator.inputs) < FIRST_OPERAND or not (data := graph.tensors[operator.inputs[0]].data):
        raise Damaged("an ethos-u operator has no command stream")
    return bytes(data)


def _accelerator(graphs: tuple[Graph, ...]) -> Accelerator | None:
    payloads = [payload_of(graph, op) for graph in graphs for op in graph.operators if op.on_npu]
    if not payloads:
        return None
    from harness.npu.payload import unpack

    return unpack(payloads[0]).accelerator
