"""The record of one run, as run.json holds it."""

from __future__ import annotations

from collections import Counter

from harness.errors import FarmFault, UsageError
from harness.results.check import Category, Check, Fact

VERSION = 1


class Run(Fact):
    version: int
    id: str
    start: float
    stop: float = 0
    exit_code: int | None = None
    """None for a run that is under way, or was killed."""
    series: str = ""
    """It is compared with earlier runs of the same series."""
    shared: bool = False
    """Its history is in the farm's database, not in this machine's."""
    arguments: list[str] = []
    environment: dict[str, str] = {}
    """The host, and the versions of the tools on it."""
    checks: list[Check] = []
    not_run: list[Check] = []
    """Collected, but the run ended first."""
    deselected: list[Check] = []

    def counts(self) -> Counter[str]:
        return Counter(check.status or "" for check in self.checks)

    def trouble(self) -> int:
        """The exit code that the checks call for."""
        if any(check.status == "failed" for check in self.checks):
            return 1
        causes = {check.category for check in self.checks if check.status == "broken"}
        if Category.FARM_FAULT in causes:
            return FarmFault.exit_code
        return UsageError.exit_code if causes else 0
