"""What one pytest run checks: its options, its kinds and its models."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator
from functools import cached_property
from typing import TYPE_CHECKING, Any

import pytest

from harness.config.farm import Kind
from harness.config.models import ModelEntry, find_models
from harness.config.options import OPTIONS, options_from
from harness.config.selection import select
from harness.errors import UsageError

if TYPE_CHECKING:
    from harness.runtime.catalogue import Catalogue


class Session:
    def __init__(self, config: pytest.Config) -> None:
        given = {option.name: config.getoption(f"harness_{option.name}") for option in OPTIONS}
        self.options = options_from(given)
        self.selection = select(self.options)
        self._entries = find_models(self.options.model)
        if self._entries:
            self.selection = self.selection.widened(self.models.accelerators())
            self.models.require_one_usable(self.selection.kinds)

    @cached_property
    def models(self) -> Catalogue:
        from harness.runtime.catalogue import Catalogue

        return Catalogue(self._entries, self.options.tolerance)


SESSION = pytest.StashKey[Session]()


def session(config: pytest.Config) -> Session:
    if SESSION not in config.stash:
        with ending_the_run():
            config.stash[SESSION] = Session(config)
    return config.stash[SESSION]


@contextlib.contextmanager
def ending_the_run() -> Iterator[None]:
    """Have pytest report bad input as its own: one line, and exit code 4."""
    try:
        yield
    except UsageError as error:
        raise pytest.UsageError(str(error)) from None


def asks_for_full(config: pytest.Config) -> bool:
    return bool(re.search(r"(?<!not )\bfull\b", config.option.markexpr))


def is_first(config: pytest.Config) -> bool:
    """Whether this is the process to do what only one xdist worker should."""
    return bool(getattr(config, "workerinput", {}).get("workerid", "gw0") == "gw0")


def uncaptured(config: pytest.Config) -> contextlib.AbstractContextManager[None]:
    capture = config.pluginmanager.get_plugin("capturemanager")
    return capture.global_and_fixture_disabled() if capture else contextlib.nullcontext()


def kind_of(item: pytest.Item) -> Kind | None:
    """The kind that a check runs on, if it has one."""
    kind: Kind | None = _parameters(item).get("harness_kind")
    return kind


def entry_of(item: pytest.Item) -> ModelEntry | None:
    """The model that a check is about, if it has one."""
    entry: ModelEntry | None = _parameters(item).get("harness_entry")
    return entry


def _parameters(item: pytest.Item) -> dict[str, Any]:
    return item.callspec.params if hasattr(item, "callspec") else {}
