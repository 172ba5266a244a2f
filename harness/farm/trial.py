"""One try of a check on its boards, and whose fault it is if something goes wrong."""

from __future__ import annotations

import re
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

from harness.errors import FarmFault, HarnessError, LinkError, NpuFault
from harness.results.check import Attempt, Check

if TYPE_CHECKING:
    from harness.farm.station import Station

CRASH = re.compile(r"oops|panic|\bBUG\b|hard ?fault", re.IGNORECASE)
"""What even a check that provokes NPU faults must not cause."""


class Trial:
    def __init__(self, check: Check, stations: Sequence[Station], provokes_fault: bool) -> None:
        self._check = check
        self._provokes_fault = provokes_fault
        self._start = time.time()
        self._boards = [(station, station.target) for station in stations]
        self.targets = [target for _, target in self._boards]
        self.farm_fault: Attempt | None = None
        """Set once an outside cause has been shown for this try's failure."""
        self.cut_short = False
        """A board is gone, so errors in tidying up tell nothing new."""
        for station, target in self._boards:
            for line in target.take_logs().faults:
                check.note(f"Before this check, {target.name} logged: {line}")
                station.note_fault(line)

    def judge(self, error: BaseException | None, phase: str) -> BaseException | None:
        """The error that a phase really ends with, given the one that it raised."""
        if self.cut_short:
            return None if isinstance(error, LinkError | FarmFault) else error
        silent = isinstance(error, LinkError | FarmFault)
        ailments = self._ailments() if silent or phase == "call" else []
        faults = self._logged_faults()
        excuse = self._excuse(ailments, excusable=not faults)
        died = [ailment for _, ailment in ailments if isinstance(ailment, LinkError | FarmFault)]
        self.cut_short = bool(died)
        if faults:
            return _both(error, NpuFault("the board logged a fault:\n" + "\n".join(faults)))
        if excuse and silent and phase != "teardown":
            self.farm_fault = excuse
            return FarmFault(excuse.reason)
        if excuse or (ailments and self._provokes_fault and not died):
            self._check.note(f"After the check: {excuse.reason if excuse else ailments[0][1]}")
            return None if silent else error
        if died:
            death = LinkError(f"the board died under this check: {died[0]}")
            return _both(None if silent else error, death)
        if ailments:
            return _both(error, NpuFault(f"the check left the NPU unhealthy: {ailments[0][1]}"))
        return error

    def abandon(self, reason: str) -> None:
        """A call was interrupted, so nothing more can be said on these links."""
        self._logged_faults()
        self.cut_short = True
        for station, target in self._boards:
            target.abort(reason)
            station.in_doubt = True
            station.connection.close()

    def _ailments(self) -> list[tuple[Station, HarnessError]]:
        found = []
        for station, target in self._boards:
            try:
                target.check_health()
            except HarnessError as error:
                station.in_doubt = True
                found.append((station, error))
        return found

    def _logged_faults(self) -> list[str]:
        faults: list[str] = []
        for target in self.targets:
            logs = target.take_logs()
            for source, text in logs.texts.items():
                self._check.attach(f"{target.name} {source}.log", text)
            faults += logs.faults
            self._check.gaps += [gap for gap in logs.gaps if gap not in self._check.gaps]
        return [line for line in faults if CRASH.search(line) or not self._provokes_fault]

    def _excuse(
        self, ailments: list[tuple[Station, HarnessError]], excusable: bool
    ) -> Attempt | None:
        """An outside cause, if every board that ails has one."""
        causes: list[Attempt | None] = []
        for station, ailment in ailments:
            cause = ""
            if isinstance(ailment, FarmFault):
                cause = str(ailment)
            elif isinstance(ailment, LinkError) and excusable:
                cause = station.outside_cause()
            station.note_fault(cause or f"{ailment} (under {self._check.id})")
            attempt = Attempt(station.board.name, cause, self._start, time.time())
            causes.append(attempt if cause else None)
        return causes[0] if causes and all(causes) else None


def _both(error: BaseException | None, finding: HarnessError) -> BaseException:
    """A check's own failure stands, with our finding beside it."""
    if error is None or isinstance(error, FarmFault):
        return finding
    error.add_note(str(finding))
    return error
