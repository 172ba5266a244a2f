"""One leased board: made healthy, given the build under test, and left as it was found."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Self

from msgspec.structs import replace

from harness.config.board import Board
from harness.config.farm import Driver, Kind
from harness.errors import BoardBusy, FarmFault, HarnessError, LinkError, NpuFault
from harness.farm.connection import Connection, when_free
from harness.farm.lease import Lease, Say
from harness.farm.notice import LIFE
from harness.farm.record import Record, Undo
from harness.farm.recovery import NOT_THE_BOARD, BoardDown, Recovery, installed, unnamed
from harness.farm.switches import Switches
from harness.npu.where import Where

if TYPE_CHECKING:
    from harness.target.base import Target

AT_ONCE = 16
"""How many boards one process works on side by side."""


class BadBuild(HarnessError):
    """The driver build under test breaks a board that was healthy."""


class Station:
    where: Where
    """As of the last time that it was made ready."""

    def __init__(self, board: Board, kind: Kind, lease: Lease, say: Say) -> None:
        self.board, self.kind, self.lease = board, kind, lease
        self.connection = Connection(board, kind, lease)
        self.switches = Switches(board, lease)
        self.record = Record(board, kind, lease)
        self.in_doubt = False
        """The board may be wedged or dirty, so it must be brought up before it is handed on."""
        self._recovery = Recovery(self.connection, self.switches, self.record, say)
        self._say = say
        self._begun = self._booting = self._has_build = False

    @property
    def target(self) -> Target:
        assert self.connection.target, "ready() comes first"
        return self.connection.target

    def _begin(self) -> None:
        if not self._begun:
            self._begun = True
            self._booting = self.switches.before()  # It may have switched the board on.

    def ready(self) -> None:
        """Make the board healthy, with the build in use. Raises FarmFault or BadBuild if not."""
        if self._has_build and self.connection.target and not self.lease.lost:
            with contextlib.suppress(HarnessError):
                self.target.check_health()
                return
        self.bring_up()
        if self.kind.driver.files or self.kind.driver.install:
            self._put_build(self.kind.driver)
        self._has_build = True

    def bring_up(self) -> None:
        """Make the board healthy, with its stock driver."""
        self._has_build = False
        self._begin()
        booting, self._booting, self.in_doubt = self._booting, False, False
        self.where = self._recovery.bring_up(booting)

    def clean(self) -> None:
        """Make sure that nobody's build is left, without touching a board that isn't dirty."""
        self._begin()
        if self.record.undo():
            self.bring_up()
            self.connection.close()

    def lock_if_up(self) -> None:
        """Take the board's own lock, for work that needs no agent. Raises only if it is taken."""
        if self.board.ssh and self.board.name not in self.lease.enclosed:
            try:
                self.connection.open(0, replace(self.board, serial=None, consoles={}))
            except FarmFault:
                raise
            except HarnessError:
                pass

    def post_notice(self, seconds: float = LIFE) -> None:
        """Keep out hosts with another database. Raises only if one of them has the board."""
        alone = self.board.name not in self.lease.enclosed
        try:
            when_free(lambda: self.connection.notice.post(str(self.lease.request), seconds, alone))
        except BoardBusy:
            raise
        except HarnessError as error:
            self._say(f"Only this database shows that {self.board.name} is yours: {error}")

    @contextlib.contextmanager
    def under_notice(self) -> Iterator[None]:
        if self.board.name in self.lease.enclosed:
            yield
            return
        self.post_notice()
        with self.connection.notice.renewed(str(self.lease.request)) as stopped:
            self.lease.on_loss.append(lambda _: stopped.set())
            yield

    def _put_build(self, driver: Driver) -> None:
        self.target.deploy(driver)
        self.target.take_logs()
        self.in_doubt = True
        try:
            if driver.install and driver.restore:
                self.record.dirty(Undo(list(driver.restore.words), installed(self.where)))
                self.target.install(driver)
            self.target.check_health()
            self.where = self.target.where()
            if faults := self.target.take_logs().faults:
                raise NpuFault("\n".join(["the board logged a fault:", *faults]))
        except NOT_THE_BOARD:
            raise
        except HarnessError as error:
            if isinstance(error, LinkError) and (cause := self.outside_cause()):
                raise FarmFault(cause) from None
            raise BadBuild(self._blame(error, bool(driver.install))) from None
        self.in_doubt = bool(driver.install)

    def _blame(self, fault: HarnessError, was_installed: bool) -> str:
        """A fault that goes away with the stock driver is the build's."""
        blame = f"the driver build fails on {self.board.name}: {unnamed(fault, self.board)}"
        try:
            self.bring_up()
        except BoardDown as error:
            if not was_installed:
                raise
            # Trying it on the next board could wreck that one too.
            return f"{blame}\nThe board was healthy before the install, but {error}"
        self.connection.close()
        return f"{blame}\nWith its stock driver, the board is healthy."

    def outside_cause(self) -> str:
        """Why the board fell silent, if that can be shown to be no fault of what ran on it."""
        name, boot_id = self.board.name, self.target.boot_id()
        dropped = f"{name}: the link dropped, while the board stayed up"
        self.in_doubt = True
        self.connection.close()
        try:
            if self.switches.is_off():
                return f"{name}: someone else cut its power"
            if boot_id and self.connection.open(self.kind.timeouts.boot).boot_id() == boot_id:
                return dropped
        except BoardBusy as error:
            if str(self.lease.request) in str(error):  # Our own agent is still running there.
                return dropped
        except HarnessError:
            pass
        finally:
            self.connection.close()
        return self.lease.lost

    def note_fault(self, what: str) -> None:
        with contextlib.suppress(FarmFault):
            self.record.fault(unnamed(what, self.board))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        """What can't be put right now stays on record, and the next holder sees to it."""
        with contextlib.closing(self.connection), self._reported():
            if self.in_doubt:
                self.bring_up()
        with self._reported():
            if self._begun:
                self.switches.after()

    @contextlib.contextmanager
    def _reported(self) -> Iterator[None]:
        try:
            yield
        except HarnessError as error:
            if not self.lease.lost:
                self._say(str(error))
