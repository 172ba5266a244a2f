"""The connection to a leased board. It ends the moment that the lease does."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

from harness.config.board import Board
from harness.config.farm import Kind
from harness.errors import AccessError, BoardBusy, HarnessError, LinkError
from harness.farm.lease import BEAT, Lease, LeaseLost
from harness.farm.notice import Notice
from harness.farm.patience import RETRY, retried

if TYPE_CHECKING:
    from harness.target.base import Target

T = TypeVar("T")

LETTING_GO = 2 * BEAT
"""A holder whose lease was taken keeps the board's lock until its next heartbeat."""


class Connection:
    def __init__(self, board: Board, kind: Kind, lease: Lease) -> None:
        self.board, self.kind, self.lease = board, kind, lease
        self.target: Target | None = None
        self.notice = Notice(board, kind, lease.ledger.identity)
        lease.on_loss.append(self._abort)

    def open(self, patience: float = 0, through: Board | None = None) -> Target:
        """Connect afresh, giving a silent board `patience` seconds to answer."""
        from harness.target.board import connect

        def attempt() -> Target:
            self.lease.confirm()
            with contextlib.ExitStack() as stack:
                target = connect(through or self.board, self.kind, str(self.lease.request))
                self.notice.heed(stack.enter_context(target))
                stack.pop_all()
            return target

        self.close()
        self.target = retried(lambda: when_free(attempt), patience, _is_silence)
        if self.lease.lost:  # Too early for _abort to have seen this target.
            self.close()
            raise LeaseLost(self.lease.lost)
        return self.target

    def await_shutdown(self, boot_id: str | None, through: Board | None = None) -> None:
        """A board that was told to restart goes on answering for a while."""
        deadline = time.monotonic() + self.kind.timeouts.boot
        with contextlib.suppress(LinkError):
            while boot_id and self.open(0, through).boot_id() == boot_id:
                self.close()
                if time.monotonic() > deadline:
                    break
                time.sleep(RETRY)

    def close(self) -> None:
        target, self.target = self.target, None
        if target:
            with contextlib.suppress(HarnessError):
                target.close()

    def _abort(self, reason: str) -> None:
        if target := self.target:
            target.abort(reason)


def when_free(call: Callable[[], T]) -> T:
    return retried(call, LETTING_GO, lambda error: isinstance(error, BoardBusy))


def _is_silence(error: HarnessError) -> bool:
    return isinstance(error, LinkError) and not isinstance(error, AccessError)
