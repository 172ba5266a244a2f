"""Compile the checks' models before any board is taken."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable
from concurrent import futures
from functools import partial

import pytest

from harness.errors import HarnessError
from harness.plugin.session import entry_of, is_first, kind_of, session, uncaptured

QUIET_SECONDS = 1


def pytest_collection_finish(session: pytest.Session) -> None:
    work = [] if session.config.option.collectonly else _preparations(session.config, session.items)
    pool = futures.ThreadPoolExecutor(os.cpu_count())
    try:
        jobs = [pool.submit(_try, each) for each in work]
        if futures.wait(jobs, QUIET_SECONDS).not_done and is_first(session.config):
            _show_progress(session.config, jobs)
        futures.wait(jobs)
    finally:
        pool.shutdown(cancel_futures=True)


def _preparations(config: pytest.Config, items: list[pytest.Item]) -> list[Callable[[], object]]:
    run = session(config)
    work: dict[object, Callable[[], object]] = {}
    for item in items:
        if not (isinstance(item, pytest.Function) and (kind := kind_of(item))):
            continue
        if (entry := entry_of(item)) and "model" in item.fixturenames:
            work[entry, kind.name] = partial(run.models.prepare, entry, kind)
        if run.selection.boards and run.selection.target != "emulator":
            for mark in item.iter_markers("prepare"):
                work[item, id(mark)] = partial(mark.kwargs["work"], kind, item.callspec.params)
    return list(work.values())


def _try(work: Callable[[], object]) -> None:
    with contextlib.suppress(HarnessError):  # It comes again in the check that it belongs to.
        work()


def _show_progress(config: pytest.Config, jobs: list[futures.Future[None]]) -> None:
    from rich.console import Console
    from rich.progress import track

    with uncaptured(config):
        console = Console(stderr=True)
        console.print("\nPreparing the models. What Vela compiles is kept for later runs.")
        for _ in track(futures.as_completed(jobs), "", len(jobs), console=console, transient=True):
            pass
