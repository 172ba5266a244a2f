"""A warm default run, beside a bare pytest run of one empty test."""

import contextlib
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks.figures import Figure, median_ms

UNSET = ("HARNESS_FARM", "PYTHONDONTWRITEBYTECODE")
"""A warm run has its bytecode, as every installed package does."""
DEFAULT_RUN = ("harness", "run", "--no-report")


@contextlib.contextmanager
def empty_folder() -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as name:
        yield Path(name)


def peak_megabytes(folder: Path, *module_and_arguments: str) -> float:
    """Run a command that must pass, with no farm and a history of its own."""
    own = {name: value for name, value in os.environ.items() if name not in UNSET}
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        process = subprocess.Popen(
            [sys.executable, "-m", *module_and_arguments],
            cwd=folder,
            env=own | {"HARNESS_STATE": str(folder / "state")},
            stdout=output,
            stderr=output,
        )
        _, process.returncode, usage = os.wait4(process.pid, 0)
        if process.returncode:
            output.seek(0)
            failure = f"{' '.join(module_and_arguments)} failed, so its time means nothing"
            raise SystemExit(f"{output.read()[-2000:]}\n{failure}")
    return usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e6 / 1024)


def measure() -> Iterator[Figure]:
    peaks = []
    with empty_folder() as folder:
        (folder / "test_empty.py").write_text("def test_nothing():\n    pass\n")
        ours, bare = median_ms(
            lambda: peaks.append(peak_megabytes(folder, *DEFAULT_RUN)),
            lambda: peak_megabytes(folder, "pytest", "test_empty.py"),
            rounds=7,
        )
    yield Figure("warm default run, no HTML", ours, "ms", bare, "bare pytest", at_most=10)
    yield Figure("its largest process", max(peaks[1:]), "MB", limit=400)
