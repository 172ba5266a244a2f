"""The Python code that a qualification's checks rest on, beyond their suites.

Only a run can tell which of a project's modules they import, so each run lists those it loads.
"""

import inspect
import os
import site
import sys
import sysconfig
from pathlib import Path

import msgspec

import harness
from harness.config.folders import SUITES
from harness.qualify.record import Input
from harness.results.storage import load, save
from harness.target.digests import read_digest

LIST = "imports.json"
VERSION = 1
PACKAGE_FOLDERS = [*site.getsitepackages(), site.getusersitepackages()]
NOT_THE_PROJECTS = tuple(
    f"{folder}{os.sep}"
    for folder in (*PACKAGE_FOLDERS, sysconfig.get_path("stdlib"), *harness.__path__, SUITES)
)


class Listing(msgspec.Struct):
    version: int = VERSION
    sha256: dict[str, str] = {}
    """By path, as each module was when it was first imported."""


class ImportWatch:
    """Keeps the list in a slot's folder. Call `note` before each result is stored."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / LIST
        self._listing = load(self._path, Listing, VERSION) if self._path.exists() else Listing()
        self._seen: set[str] = set()

    def note(self) -> None:
        modules = sys.modules.copy()
        files = filter(None, (_own_file(modules[name]) for name in modules.keys() - self._seen))
        self._seen.update(modules)
        known = self._listing.sha256
        if new := {file: read_digest(Path(file)) for file in files if file not in known}:
            known.update(new)
            save(self._path, self._listing)


def imported(record_folder: Path) -> list[Input]:
    """What an attempt's runs have imported. Any may be private, so the record gets no copy."""
    listings = [load(path, Listing, VERSION) for path in record_folder.glob(f"runs/*/*/{LIST}")]
    pairs = {pair for listing in listings for pair in listing.sha256.items()}
    return [Input("", source, digest) for source, digest in sorted(pairs)]


def edited(modules: list[Input]) -> set[str]:
    """The paths of those that are no longer as they were."""
    return {
        module.source
        for module in modules
        if not Path(module.source).is_file() or read_digest(Path(module.source)) != module.sha256
    }


def installed_packages() -> list[str]:
    """An installer lists each package's files and their hashes, so those lists stand for them."""
    lists = (path for folder in PACKAGE_FOLDERS for path in Path(folder).glob("*.dist-info/RECORD"))
    return sorted(map(read_digest, lists))


def _own_file(module: object) -> str | None:
    # Plain getattr would wake a module that loads lazily.
    name = inspect.getattr_static(module, "__file__", None)
    if not isinstance(name, str) or name.startswith(NOT_THE_PROJECTS):
        return None
    return os.path.abspath(name) if os.path.isfile(name) else None
