"""Counts, lists and tables, as messages show them."""

from collections.abc import Sequence
from itertools import zip_longest

LISTED = 8


def counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count} {noun}s"


def listing(parts: Sequence[str], between: str = "; ") -> str:
    more = [f"and {len(parts) - LISTED} more"] if len(parts) > LISTED else []
    return between.join([*parts[:LISTED], *more])


def padded(rows: Sequence[Sequence[str]], words: int) -> list[list[str]]:
    """The cells of a table. So many columns of words align left, and the numbers after, right."""
    widths = [max(map(len, column)) for column in zip_longest(*rows, fillvalue="")]
    aligns = [str.ljust if number < words else str.rjust for number in range(len(widths))]
    return [
        [align(cell, width) for align, cell, width in zip(aligns, row, widths, strict=False)]
        for row in rows
    ]


def columns(rows: Sequence[Sequence[str]], words: int) -> list[str]:
    """One line a row, for grep. rich loads slowly, and takes a second over 500 rows."""
    return ["  ".join(cells).rstrip() for cells in padded(rows, words)]
