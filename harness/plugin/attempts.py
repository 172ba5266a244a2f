"""Run a check within its time limit, judge how it ended, and run it again after a farm fault."""

from __future__ import annotations

import traceback
from collections.abc import Generator
from dataclasses import dataclass

import pytest
from _pytest.runner import runtestprotocol  # pytest has no public way to run a check twice.

from harness.config.farm import Timeouts
from harness.errors import HarnessError, Unsupported
from harness.farm.trial import Trial
from harness.plugin.limit import Expired, TimeLimit, Watchdog
from harness.plugin.recording import check_of
from harness.plugin.session import kind_of
from harness.results.check import Attempt

TRIES = 3
NO_FAILURE = (pytest.skip.Exception, pytest.xfail.Exception, Unsupported)


@dataclass
class Try:
    limit: TimeLimit
    earlier: tuple[Attempt, ...] = ()
    """The tries that began on a board, and met a farm fault."""
    trial: Trial | None = None
    """Set once it has boards."""


TRY = pytest.StashKey[Try]()
WATCHDOG = pytest.StashKey[Watchdog]()


def pytest_configure(config: pytest.Config) -> None:
    config.stash[WATCHDOG] = Watchdog()
    config.add_cleanup(config.stash[WATCHDOG].close)


def pytest_runtest_protocol(item: pytest.Item, nextitem: pytest.Item | None) -> bool:
    item.ihook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
    check = check_of(item)
    earlier: tuple[Attempt, ...] = ()
    for number in range(1, TRIES + 1):
        current = item.stash[TRY] = Try(_limit_of(item), earlier)
        reports = runtestprotocol(item, log=False, nextitem=nextitem)
        fault = current.trial and current.trial.farm_fault
        if not fault or number == TRIES or _has_verdict(reports):
            break
        earlier = (*earlier, fault)
        check.attempts.append(fault)
        check.where, check.category, check.figures, check.gaps = None, None, [], []
    del item.stash[TRY]
    _leave_out_waiting(reports, current.limit.paused_for)
    for report in reports:
        item.ihook.pytest_runtest_logreport(report=report)
    item.ihook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)
    return True


def _limit_of(item: pytest.Item) -> TimeLimit:
    limit = item.config.stash[WATCHDOG].limit = TimeLimit(_seconds_for(item))
    return limit


def _seconds_for(item: pytest.Item) -> float:
    kind, marker = kind_of(item), item.get_closest_marker("time_limit")
    if not marker:
        return (kind.timeouts if kind else Timeouts()).check
    match (*marker.args, *marker.kwargs.values()):
        case (int(seconds) | float(seconds),) if 0 < seconds <= 10**8:
            return seconds
    raise pytest.UsageError(f"{item.nodeid}: time_limit() takes a number of seconds above 0")


def _has_verdict(reports: list[pytest.TestReport]) -> bool:
    """A check that failed by itself is never run again."""
    return any(r.failed and getattr(r, "harness_category", "") != "farm fault" for r in reports)


def _leave_out_waiting(reports: list[pytest.TestReport], seconds: float) -> None:
    """Durations order the next run's checks, so the time that a board took to come isn't one."""
    longest = max(reports, key=lambda report: report.duration)
    longest.duration = max(0, longest.duration - seconds)
    reports[0].start += seconds


@pytest.hookimpl(wrapper=True, trylast=True)
def pytest_runtest_setup(item: pytest.Item) -> Generator[None]:
    __tracebackhide__ = True
    return (yield from _judged(item, "setup"))


@pytest.hookimpl(wrapper=True, trylast=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None]:
    __tracebackhide__ = True
    return (yield from _judged(item, "call"))


@pytest.hookimpl(wrapper=True, trylast=True)
def pytest_runtest_teardown(item: pytest.Item) -> Generator[None]:
    __tracebackhide__ = True
    return (yield from _judged(item, "teardown"))


def _judged(item: pytest.Item, phase: str) -> Generator[None]:
    __tracebackhide__ = True
    # Another plugin may have taken over the protocol.
    current = item.stash.get(TRY, None) or item.stash.setdefault(TRY, Try(_limit_of(item)))
    error: BaseException | None = None
    try:
        with current.limit.running():
            yield
    except (Exception, Expired, pytest.fail.Exception, pytest.skip.Exception) as raised:
        if isinstance(raised, pytest.exit.Exception):
            raise
        error = raised
    current.limit.stop()  # In case it was interrupted just as it was being stopped.
    if current.limit.expired:
        error = _expiry(current, error)
    elif current.trial and (error or phase != "setup"):
        skipped = error if isinstance(error, NO_FAILURE) else None
        error = current.trial.judge(None if skipped else error, phase) or skipped
    if error:
        raise error


def _expiry(current: Try, error: BaseException | None) -> HarnessError:
    hang = current.limit.error()
    frames = traceback.extract_tb(error.__traceback__ if error else None)
    if own := [frame for frame in frames if frame.name.startswith("test")]:
        hang.add_note(f"It had got to {own[-1].filename}:{own[-1].lineno}: {own[-1].line}")
    if current.trial:
        current.trial.abandon(str(hang))
    return hang


def pytest_enter_pdb(config: pytest.Config) -> None:
    if limit := config.stash[WATCHDOG].limit:
        limit.stop()
