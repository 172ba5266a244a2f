"""What a model will do on a kind of board, before it runs."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Literal

from msgspec import Struct, structs

from harness.analysis import placement, vela_reports
from harness.analysis.placement import Estimates, Placed
from harness.config.farm import Kind
from harness.config.models import Budget
from harness.errors import ModelError, Unsupported
from harness.model import Model, run_vela, vela_version


class Compilation(Struct):
    vela: str
    """Its version."""
    system_config: str
    memory_mode: str
    flags: list[str]


class Facts(Struct):
    all_on_npu: bool
    unsupported_share: float
    """Of the operators, from 0 to 1."""
    cpu_only_types: list[str]
    """Those that the NPU lacks altogether. Others fall back for their types, shapes or options."""
    custom_operators: list[str]
    flex_operators: list[str]
    """TensorFlow's own, which need its Flex delegate."""


class Analysis(Struct, kw_only=True):
    model: str
    kind: str
    accelerator: str
    compilation: Compilation | None = None
    """None for a model that came compiled, or can't be."""
    error: str | None = None
    """Why it can't be compiled."""
    operators: list[Placed]
    facts: Facts
    estimates: Estimates | None = None

    @property
    def on_cpu(self) -> list[Placed]:
        return [operator for operator in self.operators if operator.placement == "cpu"]


class Change(Struct):
    """One metric, of which less is better."""

    metric: str
    baseline: float
    value: float
    change: Literal["same", "improved", "degraded"]
    percent: float
    """As MLIA has it: positive for an improvement, and 0 where the baseline is."""


def analyze(model: Model, kind: Kind) -> Analysis:
    """Any readable model has an analysis, even one that Vela refuses."""
    operators = placement.as_given(model)
    compilation = estimates = error = None
    try:
        folder = None if model.accelerator else run_vela(model, kind.accelerator, kind.vela)
    except ModelError as refusal:
        folder, error = None, str(refusal)
    if folder:
        row = vela_reports.summary(folder)
        operators, estimates = placement.placed(model, folder), placement.estimates(row)
        compilation = Compilation(
            vela_version(kind.vela), row["system_config"], row["memory_mode"], [*kind.vela.flags]
        )
    return Analysis(
        model=str(model),
        kind=kind.name,
        accelerator=(model.accelerator or kind.accelerator).name,
        compilation=compilation,
        error=error,
        operators=operators,
        facts=_facts(model, operators),
        estimates=estimates,
    )


def _facts(model: Model, operators: list[Placed]) -> Facts:
    on_cpu = [operator for operator in operators if operator.placement == "cpu"]
    everywhere = (operator for graph in model.graphs for operator in graph.operators)
    custom = sorted({op.name for op in everywhere if op.custom and not op.on_npu})
    return Facts(
        all_on_npu=not on_cpu,
        unsupported_share=len(on_cpu) / max(len(operators), 1),
        cpu_only_types=sorted({operator.type for operator in on_cpu if operator.cpu_only}),
        custom_operators=[name for name in custom if not name.startswith("Flex")],
        flex_operators=[name for name in custom if name.startswith("Flex")],
    )


def change(metric: str, baseline: float, value: float) -> Change:
    percent = 100 - value / baseline * 100 if baseline else 0
    if value == baseline:
        return Change(metric, baseline, value, "same", percent)
    return Change(metric, baseline, value, "improved" if value < baseline else "degraded", percent)


def changes(analysis: Analysis, baseline: Analysis) -> list[Change]:
    before, after = _metrics(baseline), _metrics(analysis)
    return [change(metric, before[metric], after[metric]) for metric in after]


def _metrics(analysis: Analysis) -> dict[str, float]:
    if not analysis.estimates:
        raise ModelError(analysis.error or _no_estimates(analysis))
    return {"cpu_operators": len(analysis.on_cpu), **structs.asdict(analysis.estimates)}


def overruns(analysis: Analysis, budget: Budget) -> Iterator[str]:
    """Each way in which a model is past its budget."""
    if analysis.error:
        yield analysis.error
        return
    for operator in analysis.on_cpu if budget.all_on_npu else ():
        yield f"On the CPU: {operator}"
    for metric, words in (("sram_bytes", "bytes of SRAM"), ("cycles", "cycles")):
        if (limit := getattr(budget, metric)) is None:
            continue
        if not analysis.estimates:
            raise Unsupported(_no_estimates(analysis))
        if (used := getattr(analysis.estimates, metric)) > limit:
            yield f"Vela estimates {used:,} {words}, and the budget is {limit:,}"


def _no_estimates(analysis: Analysis) -> str:
    return f"{analysis.model}: it came compiled, so Vela has no estimates for it"
