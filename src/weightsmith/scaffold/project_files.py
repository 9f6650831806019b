"""The files of a new project. Nothing that the user wrote is ever replaced."""

import json
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from weightsmith.errors import WeightsmithError
from weightsmith.scaffold.json_schema import recipe_schema, settings_schema
from weightsmith.scaffold.yaml_text import quoted
from weightsmith.storage.ownership import Owned

_WIRING = """\
from weightsmith import tasks

DOIT_CONFIG = tasks.config(__file__)
task_weightsmith = tasks.creator(globals())
"""
_PURPOSE = "Run `doit` here to build what recipes/ declares. Your own task_* functions can follow."
DODO = f'"""{_PURPOSE}"""\n\n{_WIRING}'
_CONFIG = """\
# yaml-language-server: $schema=config.schema.json
# Settings for all recipes. Override one for a single command: doit project.artifacts_dir=out
project:
  artifacts_dir: artifacts
  code: [.]
"""
_DOIT_CFG = """\
# Lets Weightsmith answer `doit help` and mistyped options, which doit handles before it loads dodo.py.
[GLOBAL]
loader = weightsmith

[LOADER]
weightsmith = weightsmith.tasks.messages:Loader
"""
RECIPE_MODELINE = "# yaml-language-server: $schema=../conf/recipe.schema.json\n"
_IGNORED = ("/artifacts/", "/releases/", "__pycache__/")


def schema_files() -> dict[str, str]:
    """The text of each JSON Schema, by its path in a project."""
    schemas = {"conf/recipe.schema.json": recipe_schema(), "conf/config.schema.json": settings_schema()}
    return {name: json.dumps(schema, indent=1) + "\n" for name, schema in schemas.items()}


def refuse_other_dodo(root: Path) -> None:
    dodo = root / "dodo.py"
    if dodo.exists() and b"weightsmith" not in dodo.read_bytes():
        raise WeightsmithError(
            f"there is a dodo.py here already. Add these lines to it, and try again:\n\n{_WIRING}"
        )


def make_project(root: Path) -> Iterator[str]:
    """Write what is missing, bring the schemas up to date, and yield the names of the files written."""
    refuse_other_dodo(root)
    (root / "recipes").mkdir(exist_ok=True)
    starters = {
        "dodo.py": DODO,
        "doit.cfg": _DOIT_CFG,
        "conf/config.yaml": _CONFIG,
        ".gitignore": "\n".join(_IGNORED) + "\n",
    }
    if (root / "conf/config.yml").exists():
        del starters["conf/config.yaml"]
    for name, text in (starters | schema_files()).items():
        path = root / name
        is_outdated_schema = _is_our_schema(path) and path.read_bytes() != text.encode()
        if is_outdated_schema or not os.path.lexists(path):
            folder = Owned(path.parent, lambda file: _is_our_schema(root / "conf" / file))
            folder.write(path.name, text.encode())
            yield name


def add_import_roots(root: Path, folders: Sequence[str]) -> bool:
    """Put these folders first in `project.code`, unless the user has edited the settings."""
    config = root / "conf/config.yaml"
    start = _CONFIG.removesuffix("[.]\n")
    starter = re.escape(start.encode()) + rb"\[([\w., /-]*)\]\n"
    listed = config.is_file() and re.fullmatch(starter, config.read_bytes())
    if not listed:
        return False
    entries = [each if re.fullmatch(r"[.][.]?", each) else quoted(each) for each in folders]
    entries += listed[1].decode().split(", ")
    text = f"{start}[{', '.join(dict.fromkeys(entries))}]\n"
    Owned(config.parent, lambda name: name == config.name).write(config.name, text.encode())
    return True


def _is_our_schema(path: Path) -> bool:
    return path.suffix == ".json" and path.is_file() and b'"title": "Weightsmith ' in path.read_bytes()
