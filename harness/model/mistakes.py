"""Where reference kernels give a wrong answer without complaint, and so must not be asked."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from harness.model.file import Model
from harness.model.graph import COMPARISONS, Tensor
from harness.model.kernels import LITERT, MICRO

Condition = Callable[[Sequence[Tensor]], bool]
"""Of an operator's inputs and then its outputs."""


def _rescales(tensors: Sequence[Tensor]) -> bool:
    return len({(tensor.scale, tensor.zero_point) for tensor in tensors if tensor.scale}) > 1


def _is_int16(tensors: Sequence[Tensor]) -> bool:
    return any(tensor.dtype == "int16" for tensor in tensors)


MISTAKES: dict[tuple[str, str], tuple[Condition, str]] = {
    (MICRO, "RELU6"): (_rescales, "ignores the output's scale"),
    (MICRO, "GREATER"): (_is_int16, "is wrong for int16"),
    (MICRO, "RSQRT"): (_is_int16, "is far off for int16"),
    (LITERT, "PRELU"): (_is_int16, "is wrong for int16"),
    (LITERT, "NEG"): (
        lambda tensors: _rescales(tensors) or any(tensor.zero_point for tensor in tensors),
        "ignores quantization",
    ),
    **{
        (LITERT, name): (lambda t: _is_int16(t) and _rescales(t), "ignores int16 scales")
        for name in COMPARISONS
    },
}


def mistake(kernels: str, model: Model) -> str | None:
    for graph in model.graphs:
        for operator in graph.operators:
            if known := MISTAKES.get((kernels, operator.name)):
                applies, what = known
                used = [i for i in (*operator.inputs, *operator.outputs) if i >= 0]
                if applies([graph.tensors[i] for i in used]):
                    return f"its {operator.name} {what}"
    return None
