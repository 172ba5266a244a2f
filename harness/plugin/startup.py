"""Spare a short run two costs that would be a third of it: garbage searches, and recompiling."""

import gc
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder

import pytest

YOUNG_OBJECTS = 50_000
"""How many new objects start a search. Nearly all that pytest makes lasts."""


class PlainImports:
    """pytest rewrites the assertions of a plugin's whole package, and only the suites need that.

    It would compile all of the harness again after an install, and in a read-only one every time.
    """

    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None, _: object = None) -> ModuleSpec | None:
        ours = name.startswith("harness.") and not name.startswith("harness.suites")
        return PathFinder.find_spec(name, path) if ours else None


def pytest_addoption() -> None:
    """The first hook that a plugin gets."""
    sys.meta_path.insert(0, PlainImports())
    gc.freeze()
    gc.set_threshold(YOUNG_OBJECTS)


@pytest.hookimpl(tryfirst=True)
def pytest_unconfigure() -> None:
    """One search, in place of the several that pytest and Python end with."""
    gc.collect()
    gc.freeze()
