"""A console that is only logged."""

import contextlib
import threading

from harness.config.board import Serial
from harness.errors import HarnessError
from harness.link.line import Line
from harness.link.transcript import Transcript

RETRY_SECONDS = 1


class Listener:
    """Types nothing. While the port can't be read, the transcript says so."""

    def __init__(self, settings: Serial, transcript: Transcript) -> None:
        self._stop = threading.Event()
        self._settings, self._transcript = settings, transcript
        line = self._open()  # Before this returns, so that nothing is missed.
        self._thread = threading.Thread(target=self._listen, args=[line], daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._stop.set()
        self._thread.join()

    def _open(self) -> Line | None:
        try:
            return Line(self._settings)
        except HarnessError as error:
            self._transcript.set_absence(str(error))
            return None

    def _listen(self, line: Line | None) -> None:
        while not line:
            if self._stop.wait(RETRY_SECONDS):
                return
            line = self._open()
        with contextlib.closing(line):
            while not self._stop.is_set():
                self._transcript.add(line.read() or b"")
                self._transcript.set_absence(f"{line.name} was unplugged" if line.is_gone else "")
