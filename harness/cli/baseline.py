"""harness baseline"""

from __future__ import annotations

import sys
from pathlib import Path
from typing import TYPE_CHECKING

import click

from harness.cli.options import shared_options
from harness.config.options import Options
from harness.errors import UsageError
from harness.wording import columns, counted

if TYPE_CHECKING:
    from harness.config.baselines import Thresholds
    from harness.results.baselines import Update

HEADINGS = ("Place", "Kind", "Model", "Figure", "Baseline", "This run", "Change", "")


@click.command()
@click.argument("run", required=False, type=Path)
@shared_options("baseline", "artifacts")
@click.option("--yes", "-y", is_flag=True, help="Accept without asking, unless a figure is slower.")
@click.option("--accept-slower", is_flag=True, help="Accept without asking, slower figures too.")
def command(run: Path | None, options: Options, yes: bool, accept_slower: bool) -> int:
    """Show how RUN's figures differ from the baseline file, and put them there if you agree.

    RUN is a run's folder or id. The default is the latest run.

    The figures of a model that gave a wrong output are refused, and the exit code is then 1.
    """
    from harness.config.baselines import FILE_NAME, Baselines, load_baselines
    from harness.results import baselines, folder, summary

    path = options.baseline or Path(FILE_NAME)
    current = load_baselines(path) if path.exists() else Baselines()
    record = folder.finished_run(folder.find(options.artifacts, run))
    updates, refused = baselines.updates(record, current), baselines.refusals(record)
    click.echo(f"The run {record.id}: {summary.totals(record)}.")
    slower = _show(updates, current.thresholds) if updates else 0
    for subject, check in refused.items():
        click.echo(f"Refused {subject}: {check.category} in {check.id}")
    if not updates:
        click.echo(f"{path} is unchanged." if refused else f"{path} already has these figures.")
    elif accept_slower or (yes and not slower) or _agreed(path, slower, may_ask=not yes):
        baselines.write(path, current, updates)
        click.echo(f"Wrote {path}. Commit it.")
    return 1 if refused else 0


def _show(updates: list[Update], thresholds: Thresholds) -> int:
    """Gives the number of figures that are slower."""

    rows = [(update.subject, row) for update in updates for row in update.rows(thresholds)]
    cells = [
        (*subject, row.figure, row.old, row.new, row.change, "SLOWER" if row.slower else "")
        for subject, row in rows
    ]
    click.echo("\n".join(columns([HEADINGS, *cells], words=4)))
    for update in updates:
        if not update.verified:
            click.echo(f"The outputs of {update.subject} had nothing to be compared with.")
    if slower := sum(row.slower for _, row in rows):
        count = counted(slower, "figure")
        click.echo(f"SLOWER than the baseline allows: {count}. Once accepted, that would pass.")
    return slower


def _agreed(path: Path, slower: int, may_ask: bool) -> bool:
    if may_ask and sys.stdin.isatty():
        return click.confirm(f"Write these to {path}{', the slower ones too' if slower else ''}?")
    option = "--accept-slower" if slower else "--yes"
    raise UsageError(f"{path} is unchanged. To accept these figures, add {option}.")
