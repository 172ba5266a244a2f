"""The kinds and boards that the options choose from the farm file."""

import re
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from harness.config.board import Board
from harness.config.farm import Farm, Kind, farm_path, kind_for, load_farm
from harness.config.options import Options
from harness.config.reader import suggestion
from harness.errors import ConfigError, UsageError
from harness.npu.accelerators import Accelerator

TARGETS = ("auto", "board", "emulator")


class Selection(NamedTuple):
    options: Options
    path: Path | None
    """The farm file."""
    farm: Farm
    target: str
    """auto, board or emulator."""
    kinds: tuple[Kind, ...]
    """With the files of --driver, if that was given."""
    boards: tuple[Board, ...]

    def database(self) -> str | Path | None:
        """The URL or the SQLite file that the farm file names."""
        if not (self.farm.database and self.path):
            return None
        named = self.farm.database.reveal()
        if "://" in named:
            return named
        # Taken for a file's name, this would make a database that nobody else shares.
        if re.match(r"\w+=|[^/]*[:@]", named):
            forms = "postgresql://user@host/name, or an SQLite file's path"
            raise ConfigError(f"{self.path}: database: write {forms}")
        return (self.path.parent / Path(named).expanduser()).absolute()

    def widened(self, accelerators: set[Accelerator]) -> "Selection":
        """With an emulated kind for each that has none, unless the options chose the kinds."""
        chosen = self.options.kind or self.options.accelerator or self.options.tag
        if chosen or self.target == "board":
            return self
        lacking = sorted(accelerators - {kind.accelerator for kind in self.kinds})
        return self._replace(kinds=(*self.kinds, *(_new_kind(self.farm, a) for a in lacking)))


def select(options: Options) -> Selection:
    path = farm_path(options.farm)
    farm = load_farm(path)
    _check_numbers(options)
    target = _target(options)
    kinds = _kinds(farm, options)
    boards = _boards(farm, {kind.name for kind in kinds}, options)
    # A run on boards leaves out the kinds that have none, unless it names them.
    if options.board or options.tag or (target == "board" and boards and not options.kind):
        kinds = [kind for kind in kinds if any(board.kind == kind.name for board in boards)]
    if options.driver:
        files = tuple(_existing(file) for file in options.driver)
        kinds = [replace(kind, driver=replace(kind.driver, files=files)) for kind in kinds]
    return Selection(options, path, farm, target, tuple(kinds), boards)


def _check_numbers(options: Options) -> None:
    for flag, number in (("--wait", options.wait), ("--tolerance", options.tolerance)):
        if number is not None and not number >= 0:
            raise UsageError(f"{flag} must be 0 or more")
    if options.soak is not None and not options.soak > 0:
        raise UsageError("--soak must be more than 0")


def _target(options: Options) -> str:
    if options.target:
        _check_known("target", [options.target], TARGETS)
    if not (options.driver or options.board or options.each_board):
        return options.target or "auto"
    if options.target == "emulator":
        raise UsageError("--driver, --board and --each-board need a board, not --target emulator")
    return "board"


def _kinds(farm: Farm, options: Options) -> list[Kind]:
    _check_known("kind", options.kind, farm.kinds)
    kinds = [kind for name, kind in farm.kinds.items() if name in (options.kind or farm.kinds)]
    if not options.accelerator:
        return kinds
    accelerator = Accelerator.named(options.accelerator)
    matching = [kind for kind in kinds if kind.accelerator == accelerator]
    if options.kind and not matching:
        raise UsageError(f"the kind {kinds[0].name} has {kinds[0].accelerator}, not {accelerator}")
    return matching or [_new_kind(farm, accelerator)]


def _new_kind(farm: Farm, accelerator: Accelerator) -> Kind:
    kind = kind_for(accelerator)
    return replace(kind, name=accelerator.name) if kind.name in farm.kinds else kind


def _boards(farm: Farm, kinds: set[str], options: Options) -> tuple[Board, ...]:
    _check_known("board", options.board, farm.boards)
    _check_known("tag", options.tag, {tag for board in farm.boards.values() for tag in board.tags})
    boards = tuple(
        board
        for name, board in farm.boards.items()
        if name in (options.board or farm.boards)
        and board.kind in kinds
        and set(options.tag) <= set(board.tags)
    )
    if not boards and (options.board or options.tag):
        raise UsageError("no board matches all of --board, --tag, --kind and --accelerator")
    return boards


def _check_known(what: str, names: Iterable[str], known: Collection[str]) -> None:
    for name in names:
        if name not in known:
            raise UsageError(f'unknown {what} "{name}"{suggestion(name, sorted(known))}')


def _existing(file: Path) -> Path:
    if not file.exists():
        raise UsageError(f"--driver {file}: no such file or folder")
    return file.absolute()
