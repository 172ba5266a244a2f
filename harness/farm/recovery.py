"""Bring a board up with its stock driver, by the gentlest means that works."""

from __future__ import annotations

import time
from collections.abc import Iterator
from typing import TYPE_CHECKING

from msgspec.structs import replace

from harness.config.board import Board
from harness.config.farm import Driver, Kind
from harness.config.values import Command
from harness.errors import AccessError, DeployError, FarmFault, HarnessError, LinkError, UsageError
from harness.farm.connection import Connection
from harness.farm.lease import Say
from harness.farm.patience import RETRY, retried
from harness.farm.record import Record, Undo
from harness.farm.switches import Switches
from harness.npu.where import Where
from harness.target.host import CommandFailed

if TYPE_CHECKING:
    from harness.target.base import Target

NOT_THE_BOARD = (AccessError, FarmFault, UsageError)
"""Errors that no recovery can cure."""
INSTALLED = ("kernel_driver", "firmware")


class BoardDown(FarmFault):
    """Nothing that we may do brings the board up."""


def can_recover(board: Board, kind: Kind, shared: bool) -> bool:
    """Whether it can be brought back once it no longer answers."""
    restarts_anew = kind.launch or (kind.firmware and kind.firmware.reset)
    return bool(restarts_anew or (shared and (board.power or board.reboot)))


def installed(where: Where) -> dict[str, str]:
    """The versions that an install can change."""
    return {part: version for part, version in where.versions.items() if part in INSTALLED}


def unnamed(error: object, board: Board) -> str:
    return str(error).removeprefix(f"{board.name}: ")


class Recovery:
    def __init__(
        self, connection: Connection, switches: Switches, record: Record, say: Say
    ) -> None:
        self._connection, self._switches, self._record = connection, switches, record
        self._board, self._boot = connection.board, connection.kind.timeouts.boot
        self._shared = connection.lease.ledger.shared
        self._say = say

    def bring_up(self, booting: bool) -> Where:
        """Leaves the connection open to a healthy board, or raises."""
        name, fault, tried, reached = self._board.name, "", [], False
        for remedy, patience in self._remedies(booting):
            try:
                where = self._verify(patience)
            except NOT_THE_BOARD:
                raise
            except HarnessError as error:
                fault = fault or unnamed(error, self._board)
                tried.append(remedy)
                reached = reached or bool(self._connection.target)
                continue
            if remedy:
                self._record.fault(f"{fault} (cured by a {remedy})")
                self._say(f"{name} needed a {remedy}: {fault}")
            return where
        self._connection.close()
        why = f"{fault} (tried: {', '.join(tried[1:])})"
        out = self._record.failed(why, reached, "power cycle" in tried)
        raise BoardDown(f"{name} is {'now quarantined' if out else 'down'}: {why}")

    def _remedies(self, booting: bool) -> Iterator[tuple[str, float]]:
        """Apply each in turn, and give its name and how long the board may then take to answer."""
        yield "", self._boot if booting else 0
        yield "reconnect", RETRY
        for name, remedy in (("reboot", self._reboot), ("power cycle", self._power_cycle)):
            try:
                if remedy():
                    self._say(f"{self._board.name}: waiting for it after a {name}")
                    yield name, self._boot
            except CommandFailed as error:
                self._say(str(error))

    def _reboot(self) -> bool:
        connection, board = self._connection, self._board
        # With a private database, only the board's own lock shows that nobody else is on it.
        if board.reboot and (connection.target or self._shared):
            boot_id = connection.target.boot_id() if connection.target else None
            connection.close()
            self._switches.reboot(self._boot)
            connection.await_shutdown(boot_id)
            return True
        if not (connection.target or (board.ssh and board.serial)):
            return False
        through = None if connection.target else replace(board, ssh=None)
        try:
            target = connection.target or connection.open(0, through)
            target.reboot()
        except FarmFault:
            raise
        except HarnessError as error:
            self._say(f"{board.name} can't be told to reboot: {unnamed(error, board)}")
            return False
        connection.await_shutdown(target.boot_id(), through)
        return True

    def _power_cycle(self) -> bool:
        if not self._board.power:
            return False
        if not self._shared:
            self._say(f'{self._board.name}: no power cycle, as the farm file names no "database"')
            return False
        self._connection.close()
        self._switches.power("cycle")
        return True

    def _verify(self, patience: float) -> Where:
        start, undo = time.monotonic(), self._record.undo()
        target = self._connection.open(patience)
        if undo or target.dirty:
            _restore(target, undo)
        left = patience - (time.monotonic() - start)  # A driver may come up later than the link.
        retried(target.check_health, left, lambda e: not isinstance(e, (LinkError, *NOT_THE_BOARD)))
        where = target.where()
        if undo and installed(where) != undo.versions:
            raise DeployError(f"after the restore it has {installed(where)}, not {undo.versions}")
        self._record.passed()
        return where


def _restore(target: Target, undo: Undo | None) -> None:
    begun = target.dirty is not False
    try:
        target.restore(Driver(restore=undo and Command(tuple(undo.command))))
    except DeployError:
        if begun:  # Otherwise its holder died between marking it and installing.
            raise
