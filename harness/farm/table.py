"""`harness farm status`, for people."""

from datetime import datetime
from typing import Any

from harness.farm.status import span
from harness.wording import columns, listing


def lines(farm: dict[str, Any]) -> list[str]:
    """From the data that --json prints."""

    def away(stamp: str) -> str:
        delta = datetime.fromisoformat(farm["now"]) - datetime.fromisoformat(stamp)
        return span(abs(delta.total_seconds()))

    def holder(board: dict[str, Any]) -> str:
        until = f", {away(board['until'])} left" if board["until"] else ""
        return _with(board["holder"] or "", board["purpose"]) + until

    def fault(board: dict[str, Any]) -> str:
        last = board["last_fault"] and f"{away(board['last_fault_at'])} ago: {board['last_fault']}"
        reason = board["reason"] if board["reason"] != board["last_fault"] else None
        return "; ".join(filter(None, (reason, last)))

    boards = [
        (
            board["name"],
            board["kind"],
            board["state"] + ", dirty" * board["dirty"],
            holder(board),
            f"{away(board['since'])} ago" if board["since"] else "",
            fault(board),
        )
        for board in farm["boards"]
    ]
    waiters = [
        (
            str(waiter["place"]),
            _with(waiter["owner"], waiter["purpose"]),
            str(waiter["priority"]),
            f"{away(waiter['since'])} ago",
            f"{waiter['count']} of {listing(waiter['boards'], ', ')}",
        )
        for waiter in farm["queue"]
    ]
    top = _aligned(("Board", "Kind", "State", "Holder", "Since", "Reason or last fault"), boards)
    queue = _aligned(("Place", "Waiter", "Priority", "Since", "Wants"), waiters)
    return [*top, "", *(queue if waiters else ["Nobody is waiting."])]


def _with(who: str, purpose: str | None) -> str:
    return f"{who} ({purpose})" if purpose else who


def _aligned(heading: tuple[str, ...], rows: list[Any]) -> list[str]:
    return columns([heading, *([cell or "-" for cell in row] for row in rows)], len(heading))
