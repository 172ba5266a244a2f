"""A board's logs, a check's share at a time: their faults, and where one could have been missed."""

import contextlib
import re
from collections.abc import Collection, Mapping

from harness.config.board import Serial
from harness.config.secrets import redact
from harness.link.transcript import Transcript
from harness.target.base import Logs
from harness.target.faults import FaultFinder

NOT_LOGGED = re.compile(r"^\(not logged: (.+)\)$", re.MULTILINE)
"""What stands in a log for a part that is missing."""


class Logbook:
    """The `spare` logs only repeat another, so nothing is missed without them."""

    def __init__(self, board: str, spare: Collection[str] = ()) -> None:
        self._board, self._spare = board, spare
        self._transcripts: dict[str, Transcript] = {}
        self._faults = FaultFinder()
        self._listeners = contextlib.ExitStack()

    def transcript(self, name: str) -> Transcript:
        return self._transcripts.setdefault(name, Transcript())

    def listen(self, name: str, console: Serial) -> None:
        from harness.link.listener import Listener  # A board with only SSH needs no pyserial.

        self._listeners.callback(Listener(console, self.transcript(name)).close)

    def take(self, others: Mapping[str, str], *, whole_lines: bool) -> Logs:
        """What is new in the transcripts, and in the `others` that the caller has read."""
        taken = {name: log.take(whole_lines) for name, log in self._transcripts.items()}
        texts = {name: redact(text) for name, text in {**others, **taken}.items() if text}
        gaps = [
            f"a fault in the {name} log of {self._board} would go unseen: {reason}"
            for name, text in texts.items()
            if name not in self._spare
            for reason in dict.fromkeys(NOT_LOGGED.findall(text))
        ]
        return Logs(texts, self._faults.find(texts), tuple(gaps))

    def close(self) -> None:
        self._listeners.close()
