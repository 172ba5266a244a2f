"""Every file that a verdict depends on, and which driver build it is about."""

from __future__ import annotations

import glob
import hashlib
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

import harness
from harness.config import baselines, models
from harness.config.farm import Kind
from harness.model import vela_version
from harness.qualify.brief import Brief
from harness.qualify.imports import installed_packages
from harness.qualify.record import PREFIX, SUMS, Input, sums
from harness.results import history
from harness.results.folder import RUN_ID
from harness.results.redaction import clean_file
from harness.target.contents import driver_files
from harness.target.digests import read_digest

PYTEST_FILES = (
    "conftest.py",
    "pytest.ini",
    ".pytest.ini",
    "pytest.toml",
    ".pytest.toml",
    "pyproject.toml",
    "setup.cfg",
    "tox.ini",
)
PRIVATE_ROLES = ("models", "farm")
PRIVATE_SUFFIXES = (".tflite", ".npy")
"""Records get passed around, so they hold only the hash of a model, its data or a farm file."""
STOCK = "the driver installed on"


def list_inputs(brief: Brief) -> list[Input]:
    found: dict[Path, Input] = {}
    taken: set[str] = set()
    for role, name, file in _named_files(brief):
        if (file := file.absolute()) not in found:
            copy = f"inputs/{role}/{name}"
            copy = f"inputs/{role}/{len(found)}/{name}" if copy in taken else copy
            taken.add(copy)
            private = role in PRIVATE_ROLES or file.suffix.lower() in PRIVATE_SUFFIXES
            found[file] = Input("" if private else copy, str(file), read_digest(file))
    return list(found.values())


def fingerprint(brief: Brief, inputs: list[Input]) -> str:
    """An attempt is resumed only while this is the same. Settings may come from variables."""
    kinds = brief.selection.kinds
    tools = harness.__version__, [vela_version(kind.vela) for kind in kinds], installed_packages()
    settings = brief.plan, kinds, [brief.emulated(kind.name) for kind in kinds]
    return hashlib.sha256(ascii((tools, settings, inputs)).encode()).hexdigest()


def copy_shared(inputs: list[Input], folder: Path) -> None:
    for item in (item for item in inputs if item.copy):
        data = Path(item.source).read_bytes()
        (folder / item.copy).parent.mkdir(parents=True, exist_ok=True)
        is_driver = item.copy.startswith("inputs/driver/")
        (folder / item.copy).write_bytes(data if is_driver else clean_file(data))


def list_private(inputs: list[Input], folder: Path, project: Path) -> None:
    """The sums of what has no copy in the record, to be verified in the plan's folder."""
    private = {os.path.relpath(i.source, project): i.sha256 for i in inputs if not i.copy}
    if private:
        (folder / "inputs" / SUMS).write_bytes(sums(private))


def build_of(brief: Brief, kind: Kind) -> str:
    """What attempts are counted against: neither new names, packing nor notes make a new build."""
    if brief.emulated(kind.name):
        return f"none: {kind.name} on the emulator, for {history.series()}"
    if not (files := _driver(kind).values()):
        stock = f"{STOCK} {kind.accelerator.name}"
        virtual = any(b.virtual for b in brief.selection.boards if b.kind == kind.name)
        return f"{stock}, virtual, for {history.series()}" if virtual else stock
    digests = {read_digest(file) for file in list(filter(_is_code, files)) or files}
    return hashlib.sha256("".join(sorted(digests)).encode()).hexdigest()


def _is_code(path: Path) -> bool:
    with path.open("rb") as file:
        return path.suffix in (".py", ".sh", ".hex") or b"\0" in file.read(4096)


def _driver(kind: Kind) -> dict[str, Path]:
    """Exactly what a board is given."""
    return driver_files([*kind.driver.files, *([kind.firmware.image] if kind.firmware else [])])


def _named_files(brief: Brief) -> Iterator[tuple[str, str, Path]]:
    for kind in (kind for kind in brief.selection.kinds if not brief.emulated(kind.name)):
        yield from (("driver", name, file) for name, file in _driver(kind).items())
    for role, roots in _roots(brief):
        for root in filter(None, roots):
            for file in files_in(root):
                yield role, file.relative_to(root.parent).as_posix(), file


def _roots(brief: Brief) -> Iterator[tuple[str, Iterable[Path | None]]]:
    options = brief.selection.options
    yield "farm", [brief.selection.path]
    yield "settings", [brief.path, options.baseline or Path(baselines.FILE_NAME)]
    yield "settings", [Path(models.FILE_NAME), *filter(models.is_list, options.model)]
    yield "settings", [kind.vela.config for kind in brief.selection.kinds]
    for path in filter(None, (entry.path for entry in models.find_models(options.model))):
        vectors = sorted(path.parent.glob(f"{glob.escape(path.stem)}.*put[0-9]*.npy"))
        yield "models", [path, *vectors]
    project = brief.path.parent.resolve()
    for suite in brief.suites.values():
        folders = [project, *(p for p in suite.parents if p.is_relative_to(project))]
        yield "suites", [suite, *(folder / name for folder in folders for name in PYTEST_FILES)]


def files_in(root: Path) -> list[Path]:
    """But for hidden files, and what runs leave behind."""
    if not root.is_dir():
        return [root] if root.exists() else []
    return sorted(
        file
        for file in root.rglob("*")
        if file.is_file() and not any(map(_is_litter, file.relative_to(root).parts))
    )


def _is_litter(name: str) -> bool:
    is_run = RUN_ID.fullmatch(name.removeprefix(PREFIX))
    return bool(is_run) or name.startswith(".") or name in ("__pycache__", "reproducers")
