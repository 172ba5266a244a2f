"""A board's SSH server: OpenSSH or Dropbear, started afresh for each connection."""

import os
import shlex
import struct
from pathlib import Path

from harness.errors import UsageError
from harness.virtual.spec import Spec

PRIVILEGE_SEPARATION = Path("/run/sshd")
SFTP_SERVERS = ("/usr/lib/openssh/sftp-server", "/usr/libexec/openssh/sftp-server")


def write_key(path: Path, dropbear: bool = False) -> str:
    """Make a key pair. Gives the public half as a line of text."""
    from cryptography.hazmat.primitives import serialization as formats
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

    key = Ed25519PrivateKey.generate()
    if dropbear:
        parts = b"ssh-ed25519", key.private_bytes_raw() + key.public_key().public_bytes_raw()
        data = b"".join(struct.pack(">I", len(part)) + part for part in parts)
    else:
        form = formats.Encoding.PEM, formats.PrivateFormat.OpenSSH, formats.NoEncryption()
        data = key.private_bytes(*form)
    path.touch(0o600)
    path.write_bytes(data)
    public = key.public_key().public_bytes(formats.Encoding.OpenSSH, formats.PublicFormat.OpenSSH)
    return public.decode()


def write_host_key(spec: Spec) -> str:
    return write_key(spec.root / "etc/host_key", spec.has_dropbear)


def configure(spec: Spec, own_account: bool) -> list[str]:
    """Set the server up. Gives the command that serves one connection on its standard input."""
    key = spec.root / "etc/host_key"
    if not own_account:
        _check_host_account(spec)
    if spec.has_dropbear:
        passwords = {None: ["-s"], "": ["-B"]}.get(spec.password, [])
        return [str(spec.server), "-i", "-m", "-r", str(key), *passwords]
    settings = {
        "HostKey": f'"{key}"',
        "AuthorizedKeysFile": f'"{spec.home}/.ssh/authorized_keys"'.replace("%", "%%"),
        "PasswordAuthentication": "no" if spec.password is None else "yes",
        "PermitEmptyPasswords": "yes" if spec.password == "" else "no",
        "PermitRootLogin": "yes",
        "SetEnv": " ".join(f'"{name}={value}"' for name, value in spec.environment().items()),
        **dict.fromkeys(("KbdInteractiveAuthentication", "StrictModes", "PermitUserRC"), "no"),
        **dict.fromkeys(("PrintMotd", "PrintLastLog"), "no"),
    }
    if sftp := next(filter(os.path.exists, SFTP_SERVERS), None):
        settings["Subsystem"] = f"sftp {sftp}"
    if not own_account:
        command_if_any = '${SSH_ORIGINAL_COMMAND+-c "$SSH_ORIGINAL_COMMAND"}'
        settings["ForceCommand"] = f"exec {shlex.quote(str(spec.login_shell))} {command_if_any}"
    config = spec.root / "etc/sshd_config"
    config.write_text("".join(f"{name} {value}\n" for name, value in settings.items()))
    return [str(spec.server), "-i", "-f", str(config), "-E", f"{spec.folder}/sshd.log"]


def _check_host_account(spec: Spec) -> None:
    """Without a namespace, the server logs in to the account that started the farm."""
    lack = "this machine allows no user namespaces"
    if spec.has_dropbear or spec.password is not None:
        raise UsageError(f"{lack}, so a virtual board can have only OpenSSH, and no password")
    if os.geteuid() == 0 and not PRIVILEGE_SEPARATION.exists():
        raise UsageError(f"{lack}, so sshd needs its folder. Run: mkdir {PRIVILEGE_SEPARATION}")
