"""harness report"""

from pathlib import Path

import click

from harness.cli.options import shared_options
from harness.config.options import Options


@click.command()
@click.argument("run", required=False, type=Path)
@shared_options("farm", "artifacts")
@click.option("--open", "show", is_flag=True, help="Open the report in a browser.")
@click.option(
    "--prune",
    "days",
    type=click.FloatRange(min=0),
    metavar="DAYS",
    help="Build nothing, but remove the runs that are older. The latest and qualifications stay.",
)
def command(run: Path | None, options: Options, show: bool, days: float | None) -> int:
    """Build the report of RUN, a run's folder or id. The default is the latest run.

    A killed run is first completed from the checks that had ended.
    Without Allure there is only overview.html, and the exit code is 1.
    """
    from harness.config.selection import select
    from harness.results import folder, pruning, report

    if days is not None:
        if run:
            raise click.UsageError("--prune works on the --artifacts folder, not on one run")
        removed = list(pruning.prune(options.artifacts, days))
        click.echo("\n".join([*map(str, removed), f"Runs removed: {len(removed)}"]))
        return 0
    path = folder.find(options.artifacts, run)
    if record := folder.qualification_of(path):
        page = record / folder.PAGE
        click.echo(f"A qualification's record is never built again: {page}")
    else:
        for line in report.build(path, select(options)):
            click.echo(line)
        page = path / report.REPORT
    if show:
        click.launch((page if page.exists() else path / report.OVERVIEW).as_uri())
    return 0 if page.exists() else 1
