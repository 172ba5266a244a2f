"""Frames on a console, which also carries the kernel's or the firmware's own text.

A frame is a header, a payload and their CRC-32, stuffed with COBS, between two zeros. Every byte is
then XORed with 0xC0. That makes the delimiter a byte that no UTF-8 text has, and hides any text in
a payload, so that what still reads as text was really printed by the board.
"""

from __future__ import annotations

import struct
import zlib

HEADER = struct.Struct("<BHH")
"""The kind, the stream position of the payload, and the next position that the sender expects."""
CHECK = struct.Struct("<I")
MAX_PAYLOAD = 2048

DATA, AGAIN, RESET, FRESH = 1, 2, 3, 4
FROM_HOST = 0x10
"""Added to the kind, so that a terminal's echo isn't taken for an answer."""

DELIMITER = b"\xc0"
DISGUISE = bytes(byte ^ DELIMITER[0] for byte in range(256))
LONGEST_RUN = 254


def encode(kind: int, position: int = 0, expected: int = 0, payload: bytes = b"") -> bytes:
    content = HEADER.pack(kind, position & 0xFFFF, expected & 0xFFFF) + payload
    stuffed = _stuff(content + CHECK.pack(zlib.crc32(content)))
    return DELIMITER + stuffed.translate(DISGUISE) + DELIMITER


def decode(piece: bytes) -> tuple[int, int, int, bytes] | None:
    """The arguments of `encode`, if what stood between two delimiters is a sound frame."""
    data = _unstuff(piece.translate(DISGUISE))
    content, check = data[: -CHECK.size], data[-CHECK.size :]
    if len(content) < HEADER.size or check != CHECK.pack(zlib.crc32(content)):
        return None
    kind, position, expected = HEADER.unpack_from(content)
    return kind, position, expected, content[HEADER.size :]


def _stuff(data: bytes) -> bytes:
    stuffed = bytearray()
    for run in data.split(b"\0"):
        for start in range(0, len(run) + 1, LONGEST_RUN):
            block = run[start : start + LONGEST_RUN]
            stuffed.append(len(block) + 1)
            stuffed += block
    return bytes(stuffed)


def _unstuff(stuffed: bytes) -> bytes:
    data, at = bytearray(), 0
    while at < len(stuffed):
        length = stuffed[at]
        if not length or at + length > len(stuffed):
            return b""
        data += stuffed[at + 1 : at + length]
        at += length
        if length <= LONGEST_RUN and at < len(stuffed):
            data.append(0)
    return bytes(data)
