"""Values that must reach no log: passwords, and whatever `${NAME}` takes from the environment."""

import os
import re
from urllib.parse import unquote

from harness.errors import ConfigError

MASK = "***"
REFERENCE = re.compile(r"\$(\$?)\{(\w+)\}")
URL_PASSWORD = re.compile(r"://[^/:@\s]*:(\S+)@|(?:^|[?&\s])password=([^&\s]+)")
SHORT = 6

# One set for the process, because any log line may hold any secret.
_hidden: set[str] = set()


def hide(value: str) -> None:
    """Keep a value out of everything that goes through `redact`."""
    if value.strip():
        _hidden.update((value, repr(value)[1:-1]))


def redact(text: str) -> str:
    for value in sorted(_hidden, key=len, reverse=True):
        if len(value) >= SHORT:
            text = text.replace(value, MASK)
        elif value in text:  # Inside a longer word, a short value is a coincidence.
            text = re.sub(rf"(?<![^\W_]){re.escape(value)}(?![^\W_])", MASK, text)
    return text


def hide_references(text: str) -> None:
    """Hide the values that `text` will take from the environment, and any password in a URL."""
    for escaped, name in REFERENCE.findall(text):
        if not escaped:
            hide(os.environ.get(name, ""))
    for match in URL_PASSWORD.finditer(REFERENCE.sub(lambda m: os.environ.get(m[2], ""), text)):
        hide(match[1] or match[2])
        hide(unquote(match[1] or match[2]))


def expand(text: str) -> str:
    """Fill in each `${NAME}` from the environment. `$${NAME}` gives `${NAME}` itself."""

    def value(match: re.Match[str]) -> str:
        if match[1]:
            return match[0][1:]
        if match[2] not in os.environ:
            raise ConfigError(f"the environment variable {match[2]} is not set")
        return os.environ[match[2]]

    hide_references(text)
    return REFERENCE.sub(value, text)


class Guarded:
    """Text that may hold a secret. Its variables are needed only when it is used."""

    def __init__(self, text: str) -> None:
        self._text = text
        hide_references(text)

    def reveal(self) -> str:
        return expand(self._text)

    def __repr__(self) -> str:
        return MASK


class Secret(Guarded):
    """A password, all of which is hidden."""

    def __init__(self, text: str) -> None:
        super().__init__(text)
        if not REFERENCE.search(text):
            hide(text)
