"""The kernel's log, from the moment that the board was taken."""

from __future__ import annotations

import os

LONGEST_RECORD = 8192
MOST_BYTES = 1 << 20
CURE = ". Log in as root, or set kernel.dmesg_restrict to 0"


class KernelLog:
    def __init__(self) -> None:
        self._source: int | None = None
        self._absence = ""
        self._rest = b""

    def open(self, root: str) -> None:
        try:
            self._source = os.open(os.path.join(root, "dev/kmsg"), os.O_RDONLY | os.O_NONBLOCK)
            os.lseek(self._source, 0, os.SEEK_END)
        except OSError as error:
            self._source = None
            cure = CURE if isinstance(error, PermissionError) else ""
            self._absence = f"(not logged: can't read /dev/kmsg: {error.strerror}{cure})\n"

    def take(self) -> str:
        """The new lines, as dmesg shows them."""
        if self._source is None:
            return self._absence
        data = bytearray(self._rest)
        while len(data) < MOST_BYTES:
            try:
                record = os.read(self._source, LONGEST_RECORD)
            except BrokenPipeError:
                record = b"(not logged: the kernel overwrote some lines before they were read)\n"
            except BlockingIOError:
                break
            if not record:
                break
            data += record
        *lines, self._rest = bytes(data).split(b"\n")
        # A line that starts with a space gives the device behind the record above it.
        return "".join(_shown(line.decode(errors="replace")) for line in lines if line[:1] != b" ")


def _shown(record: str) -> str:
    """A record is "priority,sequence,microseconds,flags;text"."""
    head, _, text = record.partition(";")
    fields = head.split(",")
    if len(fields) < 4 or not fields[2].isdigit():
        return f"{record}\n"
    return f"[{int(fields[2]) / 1e6:12.6f}] {text}\n"
