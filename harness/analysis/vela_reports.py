"""Reading what Vela prints and writes in a compilation's folder."""

from __future__ import annotations

import csv
import io
import re
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

REFUSALS = (
    r"^Warning \(supported operators\) operator: (\S+), ofm: '((?s:.*?))'\n((?:.+\n)+)",
    r"^Warning \(supported operators\) operator:(\S+) ofm:(.*)\n((?:(?!CPU perf).+\n)+)",  # Vela 4
    # The Python core, which older releases use for U55 and U65, words them in three ways.
    r"^Warning: Unsupported TensorFlow Lite semantics for (\S+) '(.*)'\. Plac.*\n((?: .+\n)+)",
    r"^Warning: (\S+) '(.*)' is not supported on the NPU\. Plac.*\n((?: .+\n)+)",
    r"^Info: (\S+) '(.*)' is a (CPU only op)$",
)
"""Each finds an operator's type, its output's name, and the lines that say why."""
TENSOR_NAME = re.compile(r'(?ms)^((?:-?\d+,){3}"\w*",)"(.*?)"(?=(?:,[\d.e+-]+){4,}$)')
"""In a row of the perf table: the four fields before the name, then the name, before numbers."""

Row = dict[str, str]

csv.field_size_limit(2**31 - 1)  # A tensor's name has no limit.


class Refusal(NamedTuple):
    type: str
    reasons: tuple[str, ...]


class Refusals:
    """Why Vela left operators on the CPU."""

    def __init__(self, folder: Path) -> None:
        self._by_output: dict[str, list[Refusal]] = defaultdict(list)
        self._by_type: dict[str, list[Refusal]] = defaultdict(list)
        stdout = _text(folder / "stdout.txt")
        found = (each for pattern in REFUSALS for each in re.findall(pattern, stdout, re.MULTILINE))
        for type, output, why in dict.fromkeys(found):
            reasons = (line.strip(" -").removeprefix("Reason: ") for line in why.splitlines())
            refusal = Refusal(type, tuple(reasons))
            self._by_output[output].append(refusal)
            self._by_type[type].append(refusal)

    def reasons(self, type: str, output: str) -> list[str]:
        """Vela names an operator by its output, which may have no name, or its fused activation."""
        named = self._by_output[output] + self._by_output[f"{output}_act"]
        best = (
            [refusal for refusal in named if refusal.type == type] or named or self._by_type[type]
        )
        reasons = dict.fromkeys(line for refusal in best for line in refusal.reasons)
        return list(reasons) or ["Vela gave no reason"]


class Database:
    """The debug database: CSV tables in XML. Names aren't escaped, so no XML parser will do."""

    def __init__(self, folder: Path) -> None:
        self._xml = _text(path) if (path := folder / "debug.xml").exists() else ""

    def table(self, name: str, columns: set[str] | None = None) -> list[Row]:
        start = re.search(rf"<table name=.{name}.>\s*<!\[CDATA\[\s*", self._xml)
        if not start:
            return []
        end = self._xml.index("</table>", start.end())
        text = self._xml[start.end() : end].removesuffix("]]>\n")
        if name == "perf":
            text = TENSOR_NAME.sub(lambda found: found[1] + _quoted(found[2]), text)
        rows = csv.reader(io.StringIO(text))
        kept = [(i, title) for i, title in enumerate(next(rows)) if not columns or title in columns]
        whole_rows = (row for row in rows if len(row) > 1)
        return [{title: row[i] for i, title in kept if i < len(row)} for row in whole_rows]


def summary(folder: Path) -> Row:
    return next(csv.DictReader(_text(folder / "summary.csv").splitlines()))


def layer_rows(folder: Path) -> list[Row]:
    """The per-layer report of Vela's C++ core. The Python core's has other columns."""
    if not (report := folder / "layers.csv").exists():
        return []
    return [row for row in csv.DictReader(io.StringIO(_text(report))) if "Original Operator" in row]


def _quoted(field: str) -> str:
    return '"' + field.replace('"', '""') + '"'


def _text(path: Path) -> str:
    return path.read_text("utf-8", errors="replace")
