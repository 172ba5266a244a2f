"""A board's host key is remembered on first sight, and from then on must not change."""

import base64
import hmac
import os
import shlex
from pathlib import Path

from harness.config.board import Board, Ssh
from harness.config.folders import state_folder
from harness.errors import AccessError, UsageError

USERS_FILE = ".ssh/known_hosts"


class KnownKeys:
    """The keys of one host, each as "type base64". The user's own file is read, never written."""

    def __init__(self, ssh: Ssh, name: str) -> None:
        self._file = ssh.known_hosts or state_folder("ssh") / "known_hosts"
        self._name = name
        self._ours = _keys_in(self._file, name)
        self._source = self._file if self._ours or ssh.known_hosts else Path.home() / USERS_FILE
        self.keys = self._ours or _keys_in(self._source, name)

    def check(self, key: str, board: str | None) -> None:
        """`board` is None for a jump host, whose key `harness farm trust` leaves alone."""
        if self.keys and key not in self.keys:
            cure = f"If you reflashed the board, run: harness farm trust {board}"
            if not board:
                forget = ["ssh-keygen", "-R", self._name, "-f", str(self._source)]
                cure = f"If that is expected, run: {shlex.join(forget)}"
            raise AccessError(f"the host key of {self._name} changed. {cure}")
        if not self._ours:
            self.replace(key)

    def replace(self, key: str) -> None:
        from filelock import FileLock

        fresh = self._file.with_name(f"{self._file.name}.new")
        try:
            self._file.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(f"{self._file}.lock"):
                others = [line for line in _lines(self._file) if not _is_for(line, self._name)]
                fresh.write_text("\n".join([*others, f"{self._name} {key}\n"]))
                os.replace(fresh, self._file)
        except OSError as error:
            raise AccessError(f"can't keep the host key in {self._file}: {error}") from None


def trust(board: Board) -> str:
    """Accept the key that the board has now, and give its fingerprint."""
    from harness.link.ssh import fetch_host_key

    if not board.ssh:
        raise UsageError(f'{board.name} has no "ssh", and so no host key')
    return fetch_host_key(board.name, board.ssh)


def _lines(file: Path) -> list[str]:
    try:
        return file.read_text(errors="replace").splitlines()
    except (FileNotFoundError, NotADirectoryError):
        return []
    except OSError as error:
        raise AccessError(f"can't read the host keys in {file}: {error.strerror}") from None


def _keys_in(file: Path, name: str) -> list[str]:
    return [" ".join(line.split()[1:3]) for line in _lines(file) if _is_for(line, name)]


def _is_for(line: str, name: str) -> bool:
    """A line lists its hosts, or after "|1|" has a salt and the hash of one."""
    hosts = line.split()[0] if line.strip() else ""
    if not hosts.startswith("|1|"):
        return name in hosts.split(",")
    try:
        salt, digest = map(base64.b64decode, hosts[3:].split("|"))
    except ValueError:
        return False
    return hmac.digest(salt, name.encode(), "sha1") == digest
