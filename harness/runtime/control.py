"""The operators that reach across partitions and graphs, so the kernels can't be given them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

from harness.errors import ModelError
from harness.model.file import Model
from harness.model.graph import Graph, Operator

CONTROL = {"CALL_ONCE", "IF", "WHILE", "VAR_HANDLE", "READ_VARIABLE", "ASSIGN_VARIABLE"}


class Values(dict[int, bytes]):
    """The tensors of one graph that the host holds, by index."""

    __slots__ = ("graph", "model")
    graph: Graph
    model: Model

    def __missing__(self, index: int) -> bytes:
        tensor = self.graph.tensors[index]
        if tensor.nbytes and not tensor.data:
            raise ModelError(f'{self.model}: nothing makes the tensor "{tensor.name}"')
        return bytes(tensor.data or b"")[: tensor.nbytes]


Step = Callable[[Values], None]


class Control:
    def __init__(self, model: Model, call: Callable[[int, Sequence[bytes]], list[bytes]]) -> None:
        """`call` runs the graph of that number on some inputs."""
        self._model = model
        self._call = call
        self._variables: dict[bytes, bytes] = {}
        self._called_once: set[int] = set()

    def reset(self) -> None:
        self._variables.clear()
        self._called_once.clear()

    def step(self, graph: Graph, operator: Operator) -> Step:
        match operator.name, operator.inputs, operator.outputs:
            case "VAR_HANDLE", [], [handle]:
                return partial(self._name, handle, operator.resource.encode())
            case "ASSIGN_VARIABLE", [handle, source], []:
                return partial(self._assign, handle, source)
            case "READ_VARIABLE", [handle], [output]:
                return partial(self._read, handle, output, graph.tensors[output].initial)
            case "CALL_ONCE", _, _:
                return partial(self._call_once, operator.calls[0])
            case "IF", [_, *_], _:
                return partial(self._if, operator)
            case "WHILE", _, _:
                return partial(self._while, operator)
        raise ModelError(f"{self._model}: {operator.name} has the wrong number of tensors")

    def _name(self, handle: int, name: bytes, values: Values) -> None:
        values[handle] = name

    def _assign(self, handle: int, source: int, values: Values) -> None:
        self._variables[values[handle]] = values[source]

    def _read(self, handle: int, output: int, initial: bytes, values: Values) -> None:
        values[output] = self._variables.get(values[handle], initial)

    def _call_once(self, number: int, _: Values) -> None:
        if number not in self._called_once:
            self._call(number, [])
            self._called_once.add(number)

    def _if(self, operator: Operator, values: Values) -> None:
        condition, *operands = (values[i] for i in operator.inputs)
        then, otherwise = operator.calls
        outputs = self._call(then if any(condition) else otherwise, operands)
        values.update(zip(operator.outputs, outputs, strict=False))

    def _while(self, operator: Operator, values: Values) -> None:
        operands = [values[i] for i in operator.inputs]
        test, body = operator.calls
        while any(b"".join(self._call(test, operands))):
            operands = self._call(body, operands)
        values.update(zip(operator.outputs, operands, strict=False))
