"""harness init"""

import json
import shlex
from importlib import metadata
from pathlib import Path

import click

DISTRIBUTION = "ethos-harness"
STARTER = Path(__file__).with_name("starter")
# Stored under other names, so that neither pytest, tox nor git takes them for our own.
FILES = {
    "device_farm.yaml": "device_farm.yaml",
    "models.yaml": "models.yaml",
    "qualification.yaml": "qualification.yaml",
    "conftest.py": "conftest.txt",
    "tests/test_models.py": "test_models.txt",
    "tox.ini": "tox.txt",
    ".gitignore": "gitignore.txt",
}


@click.command()
@click.argument("folder", default=".", type=Path)
def command(folder: Path) -> None:
    """Start a project in FOLDER: a farm file, a model list, a qualification plan and a test.

    The default is the current folder. No file is overwritten, except the schemas in .schemas/.
    """
    from harness.config.schemas import write_schemas

    contents = {name: (STARTER / stored).read_text() for name, stored in FILES.items()}
    for name, text in (contents | {"requirements.txt": _requirement()}).items():
        if (path := folder / name).exists() or path.is_symlink():
            click.echo(f"kept   {path}")
            continue
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        click.echo(f"wrote  {path}")
    write_schemas(folder / ".schemas")
    go_there = "" if folder == Path() else f"cd {shlex.quote(str(folder))} && "
    click.echo(f"Next: {go_there}harness run")


def _requirement() -> str:
    """This very harness, from where it was installed, for tox and CI."""
    installed = metadata.distribution(DISTRIBUTION)
    origin = json.loads(installed.read_text("direct_url.json") or "{}")
    if vcs := origin.get("vcs_info"):
        source = f" @ {vcs['vcs']}+{origin['url']}@{vcs['commit_id']}"
    else:
        source = f" @ {origin['url']}" if origin else f"=={installed.version}"
    return f"{DISTRIBUTION}[postgres]{source}\n"
