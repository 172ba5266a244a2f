"""The `target` and `targets` fixtures."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import threading
import time
from collections.abc import Generator, Iterator
from typing import TYPE_CHECKING

import pytest

from harness.config.farm import Kind
from harness.config.reader import suggestion
from harness.config.secrets import redact
from harness.errors import FarmFault, Unsupported, UsageError
from harness.farm.trial import Trial
from harness.plugin.attempts import TRY
from harness.plugin.jobs import board_of, job_of, kinds_of
from harness.plugin.recording import check_of
from harness.plugin.session import session, uncaptured
from harness.results.check import Attempt
from harness.results.summary import NO_BOARDS

if TYPE_CHECKING:
    from harness.farm.pool import Pool
    from harness.target.base import Target

POOL = pytest.StashKey["Pool"]()
SAYING = threading.Lock()


@pytest.fixture
def target(harness_targets: list[Target]) -> Target:
    """A healthy board of the check's kind, or the emulator."""
    return harness_targets[0]


@pytest.fixture
def targets(harness_targets: list[Target]) -> list[Target]:
    """As many as `@pytest.mark.boards` asks for. The first is `target`."""
    return harness_targets


@pytest.fixture
def harness_targets(request: pytest.FixtureRequest, harness_kind: Kind) -> Iterator[list[Target]]:
    item = request.node
    kinds = tuple(_kind_named(item.config, name) for name in kinds_of(item))
    with contextlib.ExitStack() as stack:
        with item.stash[TRY].limit.paused():
            taken = _boards(item, kinds) or _emulators(item, kinds, stack)
        yield taken


def _kind_named(config: pytest.Config, name: str) -> Kind:
    selection = session(config).selection
    for kind in selection.kinds:
        if kind.name == name:
            return kind
    if name in selection.farm.kinds:
        raise Unsupported(f"it also needs the kind {name}, which this run leaves out")
    raise UsageError(f'boards(): unknown kind "{name}"{suggestion(name, selection.farm.kinds)}')


def _emulators(
    item: pytest.Item, kinds: tuple[Kind, ...], stack: contextlib.ExitStack
) -> list[Target]:
    from harness.target.emulated import EmulatedTarget

    emulators: list[Target] = [stack.enter_context(EmulatedTarget(kind)) for kind in kinds]
    check_of(item).where = emulators[0].where()
    return emulators


def _boards(item: pytest.Item, kinds: tuple[Kind, ...]) -> list[Target]:
    """None at all, if the emulator is to stand in."""
    selection, current, check = session(item.config).selection, item.stash[TRY], check_of(item)
    if selection.target == "emulator":
        return []
    if selection.target == "auto" and not selection.boards:
        check.fallback = NO_BOARDS
        return []
    from harness.farm.pool import Need

    def faulted(board: str, reason: str) -> None:
        check.attempts.append(Attempt(board, reason, start, time.time()))

    pool, start = _pool(item.config), time.time()
    provokes_fault = bool(item.get_closest_marker("provokes_fault"))
    avoid = [attempt.board for attempt in current.earlier]
    try:
        pool.ready(Need(kinds, board_of(item), provokes_fault), faulted, avoid)
    except FarmFault as error:
        if current.earlier:
            raise FarmFault(f"{current.earlier[-1].reason}; then {error}") from None
        if selection.target == "board":
            raise
        check.fallback = str(error)
        return []
    check.where = pool.stations[0].where
    if len(kinds) > 1:
        check.note("Boards: " + ", ".join(station.board.name for station in pool.stations))
    if provokes_fault and not all(pool.can_recover(station.board) for station in pool.stations):
        raise Unsupported(
            'it provokes a fault, and the board has no "power" or "reboot" to recover it, '
            'or the farm file names no "database"'
        )
    current.trial = Trial(check, pool.stations, provokes_fault)
    return current.trial.targets


def _pool(config: pytest.Config) -> Pool:
    if POOL not in config.stash:
        from harness.farm.pool import Pool

        worker = getattr(config, "workerinput", None)
        if worker:
            threading.Thread(target=_end_with, args=[os.getppid()], daemon=True).start()
        run = worker["testrunuid"] if worker else ""
        config.stash[POOL] = Pool(session(config).selection, run, functools.partial(_say, config))
    return config.stash[POOL]


def _end_with(controller: int) -> None:
    """A worker whose run was killed would keep its board for ten seconds more."""
    while os.getppid() == controller:
        time.sleep(0.25)
    os._exit(pytest.ExitCode.INTERRUPTED)


def _say(config: pytest.Config, text: str) -> None:
    with SAYING, uncaptured(config):
        print(f"\n{redact(text)}", file=sys.stderr, flush=True)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(
    item: pytest.Item, nextitem: pytest.Item | None
) -> Generator[None, object, object]:
    result = yield
    lane = job_of(item).lane
    if POOL in item.config.stash and not (lane and nextitem and job_of(nextitem).lane == lane):
        item.config.stash[POOL].hand_back()
    return result


def pytest_sessionfinish(session: pytest.Session) -> None:
    if POOL in session.config.stash:
        session.config.stash[POOL].close()
