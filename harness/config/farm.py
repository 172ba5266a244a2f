"""The farm file: kinds of board, the boards themselves, and the database that they share."""

import os
import re
from pathlib import Path
from typing import Literal

import msgspec

from harness.config.board import Board
from harness.config.options import FARM_FILE
from harness.config.reader import read, suggestion
from harness.config.secrets import Guarded
from harness.config.values import Command, Invalid, Seconds, Section
from harness.npu.accelerators import Accelerator
from harness.npu.faults import Fault

NAME = re.compile(r"\w[\w.+-]*")

Abi = Literal["arm-1.0.0", "arm-4.0.0", "nxp-1", "nxp-2", "mainline"]


class Vela(Section, frozen=True):
    system_config: str | None = None
    memory_mode: str | None = None
    config: Path | None = None
    """A vendor's .ini file, in place of Arm's."""
    flags: tuple[str, ...] = ()
    executable: Path | None = None


class Driver(Section, frozen=True):
    """The build under test. Its commands run on the board, in the folder that holds its files."""

    files: tuple[Path, ...] = ()
    install: Command | None = None
    restore: Command | None = None
    tests: dict[str, Command] = {}

    def __post_init__(self) -> None:
        if self.install and not self.restore:
            raise Invalid('"install" needs a "restore" that undoes it', "install")


class Timeouts(Section, frozen=True):
    boot: Seconds = 120
    inference: Seconds = 60
    silence: Seconds = 5
    check: Seconds = 600
    diagnosis: Seconds = 120


class Versions(Section, frozen=True):
    """The versions that a kind must have, each a range such as ">=1.0, <2", or one version."""

    library: str | None = None
    kernel_driver: str | None = None
    firmware: str | None = None

    def ranges(self) -> dict[str, str]:
        return {part: wanted for part, wanted in msgspec.structs.asdict(self).items() if wanted}

    def __post_init__(self) -> None:
        for key, wanted in self.ranges().items():
            try:
                in_range("0", wanted)
            except ValueError:
                raise Invalid(f'"{wanted}" is no range of versions, like ">=1, <2"', key) from None


def in_range(version: str, wanted: str) -> bool:
    from packaging.specifiers import SpecifierSet

    return version in SpecifierSet(f"=={wanted}" if wanted[0].isdigit() else wanted)


class Delegate(Section, frozen=True):
    """A TFLite external delegate on the board."""

    library: str
    options: dict[str, str] = {}
    python: str = "python3"
    """The board's interpreter that has the TFLite runtime."""
    compiled: bool | None = None
    """Whether it takes Vela's output. By default, those with "ethosu" in their name do."""


class Firmware(Section, frozen=True):
    """A microcontroller's image, and the commands on the host that put it to work."""

    image: Path
    flash: Command | None = None
    reset: Command | None = None
    shares_port: bool = False
    """The flasher needs the console's port to itself."""


class Kind(Section, frozen=True):
    """Boards of one kind are interchangeable."""

    name: str
    accelerator: Accelerator
    vela: Vela = Vela()
    driver: Driver = Driver()
    timeouts: Timeouts = Timeouts()
    versions: Versions = Versions()
    abi: Abi | None = None
    node: str | None = None
    cpu_operators: tuple[str, ...] | None = None
    """Those that its firmware has. A model that needs another is skipped."""
    python: Path | None = None
    """An archive of an interpreter, for an image that has none."""
    delegate: Delegate | None = None
    firmware: Firmware | None = None
    launch: Command | None = None
    faults: tuple[Fault, ...] = ()
    """Defects to give this kind's emulator, to see checks catch them."""


class Farm(Section, frozen=True):
    version: int = 1
    database: Guarded | None = None
    kinds: dict[str, Kind] = {}
    boards: dict[str, Board] = {}

    def __post_init__(self) -> None:
        for key, names in (("kinds", self.kinds), ("boards", self.boards)):
            for name in names:
                if not NAME.fullmatch(name):
                    raise Invalid("a name may have letters, digits and . _ + -", key, name)
        for name, board in self.boards.items():
            if board.kind not in self.kinds:
                hint = suggestion(board.kind, self.kinds)
                raise Invalid(f'unknown kind "{board.kind}"{hint}', "boards", name, "kind")
            if not (board.ssh or board.serial or self.kinds[board.kind].launch):
                raise Invalid('a board needs "ssh" or "serial"', "boards", name)
            if self.kinds[board.kind].firmware and board.ssh:
                raise Invalid('a microcontroller has "serial", not "ssh"', "boards", name, "ssh")


def kind_for(accelerator: Accelerator) -> Kind:
    """A kind with Vela's default memories and no boards."""
    return Kind(accelerator.name.removeprefix("ethos-"), accelerator)


def _simulators(farm: Farm) -> dict[str, Board]:
    """A kind that launches a simulator needs no board listed."""
    listed = {board.kind for board in farm.boards.values()}
    names = [name for name, kind in farm.kinds.items() if kind.launch and name not in listed]
    return {name: Board(name, name) for name in names}


def farm_path(named: Path | None) -> Path | None:
    """The farm file in use, if there is one."""
    if chosen := named or os.environ.get("HARNESS_FARM"):
        return Path(chosen)
    return Path(FARM_FILE) if Path(FARM_FILE).exists() else None


def load_farm(path: Path | None) -> Farm:
    """Read a farm file. With none, or one that has no kinds, the built-in kinds apply."""
    farm = read(path, Farm) if path else Farm()
    if farm.kinds:
        return msgspec.structs.replace(farm, boards=_simulators(farm) | farm.boards)
    built_in = [kind_for(Accelerator.named(name)) for name in ("u55-128", "u65-256", "u85-256")]
    return msgspec.structs.replace(farm, kinds={kind.name: kind for kind in built_in})
